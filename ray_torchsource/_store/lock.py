"""One job at a time on a folder. A job that was killed holds it no longer."""

import contextlib
import errno
import fcntl
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from ray_torchsource._store.place import Place

LOCK = ".lock"
BEAT_SECONDS = 2.0
_BEATS_TO_EXPIRE = 10
_MOST_SECONDS_BETWEEN_CLOCKS = 15 * 60  # S3 answers no client whose clock is further off.
_held_here: set[str] = set()
# A worker that was forked while a thread is inside a storage client could inherit that client's locks.
STORAGE = threading.RLock()
os.register_at_fork(before=STORAGE.acquire, after_in_parent=STORAGE.release, after_in_child=STORAGE.release)


class FolderError(ValueError):
    """The folder cannot take this job."""


def _in_use(place: Place) -> FolderError:
    return FolderError(
        f"Another job is writing to {place.path}. Wait until it has ended, or name another folder."
    )


def is_held(place: Place) -> bool:
    """Whether a job is writing to the folder now. It takes no lock, and writes nothing."""
    return (place.is_local and _is_held_by_the_system(place)) or _has_a_live_lease(place)


def _is_held_by_the_system(place: Place) -> bool:
    path = os.path.join(os.path.realpath(place.path), LOCK)
    with STORAGE:
        if path in _held_here:  # A process loses its lock when it closes any handle of the file.
            return True
        # Without the file, or where the file system has no locks, nobody holds one.
        with contextlib.suppress(OSError), open(path, "rb") as file:
            try:
                os.lockf(file.fileno(), os.F_TEST, 0)
            except (BlockingIOError, PermissionError):
                return True
    return False


def _has_a_live_lease(place: Place) -> bool:
    leases = _leases(place)
    if not leases:
        return False
    age = time.time() - max(leases.values()) / 1e9
    if age <= _BEATS_TO_EXPIRE * BEAT_SECONDS:
        return True
    if age > _MOST_SECONDS_BETWEEN_CLOCKS:
        return False
    time.sleep(2 * BEAT_SECONDS)  # Our clock may be ahead of the store's, so look for a beat.
    return any(latest != leases.get(name) for name, latest in _leases(place).items())


def _leases(place: Place) -> dict[str, int]:
    """When each was last renewed, in nanoseconds by the store's clock."""
    return {name: info.mtime_ns for name, info in place.listing().items() if name.startswith(f"{LOCK}-")}


def locked(place: Place) -> contextlib.AbstractContextManager[Callable[[], None]]:
    """Gives a function that raises if the lock has been lost."""
    return _by_the_system(place) if place.is_local else _by_a_lease(place)


@contextlib.contextmanager
def _by_the_system(place: Place) -> Iterator[Callable[[], None]]:
    """A POSIX lock, since forked workers, which outlive a killed job for a moment, do not inherit one."""
    path = os.path.join(os.path.realpath(place.path), LOCK)
    with STORAGE:
        if path in _held_here:  # The system would grant it to this process again.
            raise _in_use(place)
        _held_here.add(path)
    try:
        with open(path, "ab") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # The job before may have deleted this file since we opened it.
                is_ours = os.path.samestat(os.fstat(file.fileno()), os.stat(path))
            except (BlockingIOError, PermissionError, FileNotFoundError):
                is_ours = False
            except OSError as error:
                if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                    raise
                is_ours = None  # Some network file systems have no locks.
            if is_ours is False:
                raise _in_use(place)
            try:
                with contextlib.nullcontext(lambda: None) if is_ours else _by_a_lease(place) as check:
                    yield check
            finally:
                place.delete(LOCK)
    finally:
        _held_here.discard(path)


@contextlib.contextmanager
def _by_a_lease(place: Place) -> Iterator[Callable[[], None]]:
    """Each job keeps rewriting its own file, and then looks for others'. Only the store's clock counts."""
    own, ended, lost = f"{LOCK}-{uuid.uuid4().hex}", threading.Event(), threading.Event()

    def check() -> None:
        if lost.is_set() or not place.filesystem.get_file_info(f"{place.path}/{own}").is_file:
            lost.set()
            raise FolderError(f"This job was silent for too long, and another has taken over {place.path}.")

    def beat() -> None:
        while not (ended.wait(BEAT_SECONDS) or lost.is_set()):
            with STORAGE, contextlib.suppress(OSError, FolderError):
                check()
                place.touch(own)

    place.touch(own)
    (beating := threading.Thread(target=beat, name="rts-lease", daemon=True)).start()
    try:
        _outlast_others(place, own)
        yield check
    finally:
        ended.set()
        beating.join()
        place.delete(own)


def _outlast_others(place: Place, own: str) -> None:
    first_seen: dict[str, int] = {}
    while True:
        times = _leases(place)
        if (now := times.pop(own, None)) is None:
            raise _in_use(place)
        if not times:
            return
        for name, latest in times.items():
            if latest != first_seen.setdefault(name, latest):
                raise _in_use(place)
            if now - latest > _BEATS_TO_EXPIRE * BEAT_SECONDS * 1e9:
                place.delete(name)
        time.sleep(BEAT_SECONDS / 4)
