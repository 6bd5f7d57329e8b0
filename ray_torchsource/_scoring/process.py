"""Settings for a process while it scores."""

import contextlib
import ctypes
import gc
import platform
from collections.abc import Iterator

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """The garbage collector would scan a library's modules again and again as they load."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def keep_freed_memory(keep: bool = True) -> None:
    """By default glibc hands each large activation back to the system when it is freed, and the next
    layer takes a page fault for every 4 KiB of it.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0 if keep else 65536)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1 if keep else 2**26)
        # Any setting ends glibc's own raising of this one, so it gets the value where that would end.
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        if not keep:
            libc.malloc_trim(0)
