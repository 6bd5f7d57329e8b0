"""Settings for a process while it scores."""

import ctypes
import mmap
import platform

# Of input, in a default batch on a CPU: eight to ten photos. A thread is no faster on more, whose activations
# outgrow the caches.
BATCH_BYTES_PER_THREAD = 3 * 2**19

_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_SLACK_BYTES = 128 * 2**20
_most_resident: float | None = None  # While freed memory is kept: 0 until a batch has shown what it needs.
_has_trimmed = False  # After the last batch.


def keep_freed_memory(keep: bool = True) -> None:
    """By default glibc hands each large activation back to the system when it is freed, and the next
    layer takes a page fault for every 4 KiB of it.
    """
    global _most_resident
    if platform.libc_ver()[0] == "glibc":
        _most_resident = 0 if keep else None
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0 if keep else 65536)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1 if keep else 2**26)
        # Other threads have heaps of 64 MiB. Without this much padding, each is unmapped once it is empty.
        libc.mallopt(_M_TOP_PAD, 2**26 if keep else 2**17)
        # Any setting ends glibc's own raising of this one, so it gets the value where that would end.
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        if not keep:
            libc.malloc_trim(0)


def resident_bytes() -> int:
    """The memory that this process has in use, on Linux."""
    with open("/proc/self/statm", "rb") as file:
        return int(file.read().split()[1]) * mmap.PAGESIZE


def bound_kept_memory() -> None:
    """Call it after each batch. Before 2.38, glibc often cannot use an aligned block again for one of the
    same size, and so the heap of a model that keeps its outputs grows with every batch.
    """
    global _most_resident, _has_trimmed
    most = _most_resident  # Another thread's job may end meanwhile.
    if most is None:
        return
    resident = resident_bytes()
    if not most or _has_trimmed:
        # It never falls, or replicas that are not yet back at their full need would be trimmed over and over.
        _most_resident = max(most, resident + max(_SLACK_BYTES, resident / 4))
        _has_trimmed = False
    elif resident > most:
        ctypes.CDLL(None).malloc_trim(0)
        _has_trimmed = True
