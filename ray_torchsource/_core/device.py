"""Choosing this process's device, and copying batches to it while it computes.

`torch.accelerator` says which kind of GPU this build of torch drives: CUDA (or ROCm), XPU or MPS. The rest
goes through that kind's own module, such as `torch.xpu`.
"""

import os
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, Generic, TypeVar

import torch

from ray_torchsource._core.launchers import local_index
from ray_torchsource._core.tree import is_dense, map_leaves, map_values, to_device

T = TypeVar("T")
GPU_TYPES = ("cuda", "xpu", "mps")
_WITH_STREAMS = ("cuda", "xpu")  # MPS has a single stream, and torch's DataLoader pins no memory for it.
_LAUNCHERS_DEVICE = "ACCELERATE_TORCH_DEVICE"
_we_started_the_gpu = False


def gpu_type() -> str | None:
    """The kind of GPU that this process can use, if any."""
    found = torch.accelerator.current_accelerator(check_available=True)
    if found is None or found.type not in GPU_TYPES:
        return None
    return found.type


def has_streams(device: torch.device) -> bool:
    """Whether copies between the device and pinned memory can run beside its kernels."""
    return device.type in _WITH_STREAMS


def can_pin_memory() -> bool:
    return gpu_type() in _WITH_STREAMS


def resolve_device(device: str | torch.device | None) -> torch.device:
    """Turns "auto" into this process's GPU, or the CPU where there is none. None is the CPU."""
    if device is None:
        return torch.device("cpu")
    if device == "auto":
        kind = gpu_type()
        # Ray Train names each worker's device there. A worker that holds no GPU still sees all of them.
        if kind is None or os.environ.get(_LAUNCHERS_DEVICE) == "cpu":
            return torch.device("cpu")
        return _own_gpu(kind)
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"device must be 'auto', None or a torch device such as 'cpu' or 'cuda:0', but got {device!r}."
        ) from error
    if resolved.type not in GPU_TYPES:
        return resolved
    if resolved.type != gpu_type():
        raise ValueError(
            f"device={device!r} needs {resolved.type.upper()}, which this process does not have. "
            "Pass device='auto' to use a GPU only where there is one."
        )
    return _own_gpu(resolved.type) if resolved.index is None else resolved


def _own_gpu(kind: str) -> torch.device:
    """The one that this process has chosen, or else the one that its launcher gave it."""
    global _we_started_the_gpu
    module = torch.get_device_module(kind)
    if module.device_count() <= 1:
        return torch.device(kind, 0)
    was_started = module.is_initialized()
    current = module.current_device()
    given = _launchers_index(kind)
    _we_started_the_gpu |= module.is_initialized() and not was_started
    # Device 0 is also what a process has before it chooses. It has chosen if it started the driver or has
    # memory there, unless it has memory on the launcher's device too.
    chose_zero = (was_started and not _we_started_the_gpu) or module.memory_reserved(0)
    chose = current or (chose_zero and not module.memory_reserved(given))
    return torch.device(kind, current if chose else given)


def _launchers_index(kind: str) -> int:
    # Ray Train's LOCAL_RANK need not be its device's index.
    if (named := os.environ.get(_LAUNCHERS_DEVICE, "")).startswith(f"{kind}:"):
        return torch.device(named).index
    # A launcher that shows each process a few GPUs still counts LOCAL_RANK up.
    return local_index() % torch.get_device_module(kind).device_count()


def release_cached_memory(device: torch.device) -> None:
    """cuBLAS and cuDNN also allocate outside torch's cache, and cannot use the free memory that it keeps."""
    if device.type in GPU_TYPES:
        torch.get_device_module(device).empty_cache()


def prefetch_to_device(batches: Iterable[T], device: torch.device) -> Iterator[T]:
    """Yields each batch on `device`. With streams it reads one ahead, and copies it on a side stream."""
    if not has_streams(device):
        for batch in batches:
            yield to_device(batch, device)
        return
    for upload in one_ahead(_uploads(batches, device)):
        yield upload.result()


@cache
def side_stream(device: torch.device) -> torch.Stream:
    """One for the process, since torch's allocator keeps freed memory apart for each stream."""
    return torch.get_device_module(device).Stream(device)


def current_stream(device: torch.device) -> torch.Stream:
    return torch.get_device_module(device).current_stream(device)


def on_side_stream(device: torch.device) -> AbstractContextManager[object]:
    return torch.get_device_module(device).stream(side_stream(device))


def _uploads(batches: Iterable[T], device: torch.device) -> "Iterator[_Upload[T]]":
    for batch in batches:
        yield (upload := _Upload(batch, device))
        upload.release_source()


def one_ahead(items: Iterable[T]) -> Iterator[T]:
    """Yields each item once the next has been made. An error comes after every item made before it."""
    held: list[T] = []
    source = iter(items)
    while True:
        try:
            held.append(next(source))
        except StopIteration:
            break
        except Exception:
            yield from held
            raise
        if len(held) == 2:
            yield held.pop(0)
    yield from held


class _Upload(Generic[T]):
    """A batch whose tensors are on their way to a GPU."""

    def __init__(self, batch: T, device: torch.device) -> None:
        self._device = device
        self._copies: list[torch.Tensor] = []
        self._reads_source = False
        with on_side_stream(device):
            self._batch: T = map_leaves(self._start, batch)
        self._done = side_stream(device).record_event()

    def _start(self, leaf: Any) -> Any:
        if isinstance(leaf, MutableMapping):  # A tokenizer's output, whose own `to` would not pin.
            return map_values(lambda value: map_leaves(self._start, value), leaf)
        if not (is_dense(leaf) and leaf.is_cpu):
            return leaf
        # Torch's pinned allocator reuses a buffer only after the copies from it have ended.
        self._reads_source |= (is_pinned := leaf.is_pinned())
        staged = leaf if is_pinned else torch.empty_like(leaf, pin_memory=True).copy_(leaf)
        self._copies.append(staged.to(self._device, non_blocking=True))
        return self._copies[-1]

    def release_source(self) -> None:
        """The owner of a pinned tensor may fill it again for the next batch."""
        if self._reads_source:
            self._done.synchronize()

    def result(self) -> T:
        consumer = current_stream(self._device)
        consumer.wait_event(self._done)
        for copy in self._copies:
            # Otherwise the side stream could reuse this memory while the consumer's kernels still read it.
            copy.record_stream(consumer)
        # An object with its own `to` hides its tensors from record_stream, so it moves on this stream.
        return to_device(self._batch, self._device)
