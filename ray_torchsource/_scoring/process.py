"""Settings for a process that does nothing but score."""

import contextlib
import ctypes
import gc
import platform
from collections.abc import Iterator

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """The garbage collector would scan a library's modules again and again as they load."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def set_threads(cpus: float) -> None:
    import torch

    torch.set_num_threads(max(1, int(cpus)))


def keep_freed_memory() -> None:
    """By default glibc hands each large activation back to the system when it is freed, and the next
    layer takes a page fault for every 4 KiB of it.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
