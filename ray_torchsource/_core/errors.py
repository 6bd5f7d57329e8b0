"""The exception that users catch, and the kinds of others' that we tell apart."""

import re
from collections.abc import Iterator
from typing import Any

# Only the allocators of CUDA and XPU raise an OutOfMemoryError. For the others, only the text tells.
_OUT_OF_MEMORY = (
    "out of memory",  # MPS, and CUDA's runtime.
    "can't allocate",  # The CPU.
    "ALLOC_FAILED",  # cuBLAS, cuFFT, cuSOLVER, cuSPARSE, cuDNN 8, and their kin on ROCm.
    "ALLOCATION_FAILED",  # cuDNN 9.
    "OUT_OF_DEVICE_MEMORY",  # XPU's runtime.
    "Invalid buffer size:",  # MPS, for one tensor that is larger than a buffer can be.
)
# The first is torch's, for a new tensor. The second is the driver's, for one that the process has inherited.
_BAD_FORK = re.compile(
    r"Cannot re-initialize \w+ in forked subprocess|(CUDA|HIP) error: initialization error"
)


class SampleError(RuntimeError):
    """A sample could not be read or scored, or does not fit beside the others.

    Args:
        message: What went wrong, and the fix.
        index: The sample's index in a map-style dataset, or its position in a stream's shard.
    """

    __module__ = "ray_torchsource"  # As a traceback shows it.

    def __init__(self, message: str, index: int | None = None) -> None:
        super().__init__(message)
        self.index = index


def is_out_of_memory(error: Exception) -> bool:
    said = isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)
    return said or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"


def breaks_the_device(error: Exception) -> bool:
    """Whether every later call would fail as well, as it does after an assertion inside a CUDA kernel."""
    is_devices = type(error).__name__ == "AcceleratorError" or "CUDA error" in str(error)
    return is_devices and isinstance(error, RuntimeError) and not is_out_of_memory(error)


def is_from_a_bad_fork(error: BaseException | None) -> bool:
    """Whether a GPU was used in a fork of a process that had started its driver. No retry there can help."""
    raised = (cause for cause in causes_of(error) if isinstance(cause, RuntimeError | InWorker))
    return any(_BAD_FORK.search(str(cause)) for cause in raised)


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """The error, the one that led to it, and so on."""
    seen = set()
    while error is not None and id(error) not in seen:
        yield error
        seen.add(id(error))
        error = error.__cause__ or error.__context__


class MissingOnNode(FileNotFoundError):
    """A worker's node lacks a file that the driver has. No sample is at fault, so none may be skipped."""


class UnstorableError(SampleError):
    """One sample holds a value that no column can. Unlike a dtype that changes, it spoils no other."""


class ProcessDied(RuntimeError):
    def __init__(self) -> None:
        super().__init__("fetching it ends the process every time, by a crash or by running out of memory")

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessDied, ()


class InWorker(Exception):
    """The traceback of an error in another process."""
