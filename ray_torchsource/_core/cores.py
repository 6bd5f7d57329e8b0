"""How many cores this process may use, and how much more memory."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_MEMBERSHIPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
_MEMORY = Path("/proc/meminfo")
# For each version of cgroups: the file with the limit, and the entry of memory.stat that counts against it.
_MEMORY_LIMITS = {"memory.max": "anon", "memory.limit_in_bytes": "total_rss"}


def cores() -> int:
    """Those that it may run on, within its quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(count, cpu_quota() or count)


def cpu_quota() -> int | None:
    """In whole cores, the tightest quota of this process's cgroup and of those above it, if any has one."""
    quotas = []
    for folder in _cgroup_folders("cpu"):
        with suppress(OSError, ValueError):  # Version 2, where no quota is "max".
            quota, period = (folder / "cpu.max").read_text().split()
            quotas.append(int(quota) / int(period))
        with suppress(OSError, ValueError):  # Version 1, where it is -1.
            quota = (folder / "cpu.cfs_quota_us").read_text()
            period = (folder / "cpu.cfs_period_us").read_text()
            quotas.append(int(quota) / int(period))
    return min((max(1, round(share)) for share in quotas if share > 0), default=None)


def spare_memory() -> int | None:
    """In bytes, within the limits of this process's cgroups. None where the system does not tell."""
    try:
        spare = 1024 * _entry(_MEMORY, "MemAvailable:")
    except (OSError, ValueError):
        return None
    for folder in _cgroup_folders("memory"):
        for limit, used in _MEMORY_LIMITS.items():
            with suppress(OSError, ValueError):  # No limit is "max".
                spare = min(spare, int((folder / limit).read_text()) - _entry(folder / "memory.stat", used))
    return max(spare, 0)


def _entry(path: Path, name: str) -> int:
    words = path.read_text().split()
    return int(words[words.index(name) + 1])


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Some may not exist, since a container often has its own group mounted as the root."""
    try:
        memberships = _MEMBERSHIPS.read_text(errors="replace").splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers:
            root = _CGROUPS
        elif controller in controllers.split(","):
            root = _CGROUPS / controller
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for above in (group, *group.parents):
            yield root / above
