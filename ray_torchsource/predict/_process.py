"""Settings for a process that does nothing but score."""

import ctypes
import platform

import torch

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def dedicate(cpus: float) -> None:
    """Gives torch a thread per CPU, and keeps freed memory for the next batch."""
    torch.set_num_threads(max(1, int(cpus)))
    if platform.libc_ver()[0] == "glibc":
        # By default glibc hands each large activation back to the system when it is freed, and the next
        # layer takes a page fault for every 4 KiB of it.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
