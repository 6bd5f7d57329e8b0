"""Who may write to a folder. It needs no rename, no overwriting and no clock, so it works on any store.

Each writer has a random id, and leaves empty files:

    .lock-<writer>-<role>      a claim, such as that of a job to the whole folder
    .lock-<writer>-beat<n>     a sign of life, which gives way to the next every two seconds

A writer makes its claim and then lists the folder. Of two rivals at least one sees the other, and withdraws.
A writer whose beats have stopped is evicted: its claims are deleted, and then its staged files. It may only
have been paused, but a commit stages a file, checks the claim and then publishes that file, so one of the
last two steps fails.
"""

import contextlib
import os
import random
import secrets
import socket
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from pyarrow import fs

from ray_torchsource._core.storage import STAGED
from ray_torchsource._store.place import Place

LOCK = ".lock"
JOB = "job"  # The role of a job that has the folder to itself.
BEAT_SECONDS = 2.0
_BEAT = "beat"
_BEATS_TO_EXPIRE = 10
_MOST_SECONDS_BETWEEN_CLOCKS = 15 * 60  # S3 answers no client whose clock is further off.
_FIRST_PAUSE_SECONDS = 0.02
Listing = dict[str, fs.FileInfo]
Roles = Container[str]

_process_of: dict[str, int] = {}  # The id of the process, for each writer that was made here.
_pauses = random.SystemRandom()  # The user's generator stays as it is, and ranks may have seeded it alike.
# A worker that was forked while a thread is inside a storage client could inherit that client's locks.
STORAGE = threading.RLock()
_BEATING = threading.RLock()  # As `STORAGE`, which a long upload holds.
if hasattr(os, "register_at_fork"):
    for _lock in _BEATING, STORAGE:  # They are taken in reverse.
        os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class FolderError(ValueError):
    """The folder cannot take this job."""


class _EveryRole:
    def __contains__(self, role: object) -> bool:
        return True


EVERY_ROLE = _EveryRole()


@dataclass
class _Files:
    """One writer's files in a listing: the role of each claim, and the time of each file, by name."""

    roles: dict[str, str] = field(default_factory=dict)
    times: dict[str, float | None] = field(default_factory=dict)

    @property
    def latest(self) -> float | None:
        """In seconds by the store's clock. None where it keeps no times."""
        return max(filter(None, self.times.values()), default=None)

    def roles_among(self, roles: Roles) -> list[str]:
        return [role for role in self.roles.values() if role in roles]

    def has_beaten_since(self, earlier: "_Files") -> bool:
        return not self.times.items() <= earlier.times.items()


def _writers(listing: Listing) -> dict[str, _Files]:
    """A claim without a role is from an earlier release, whose jobs all had the folder to themselves."""
    found: dict[str, _Files] = defaultdict(_Files)
    for name, info in listing.items():
        if name == LOCK or name.startswith(f"{LOCK}-"):
            writer, _, role = name.removeprefix(LOCK).removeprefix("-").partition("-")
            found[writer].times[name] = info.mtime_ns and info.mtime_ns / 1e9
            if not role.startswith(_BEAT):
                found[writer].roles[name] = role or JOB
    return found


def is_held(place: Place) -> bool:
    """Whether a job is writing to the folder now. It takes no lock, and writes nothing."""
    in_doubt = {}
    for writer, files in _writers(place.listing()).items():
        is_running = _is_running_here(writer)
        if is_running is False:
            continue
        age = None if files.latest is None else time.time() - files.latest
        if is_running or (age is not None and age <= _BEATS_TO_EXPIRE * BEAT_SECONDS):
            return True
        if age is None or age <= _MOST_SECONDS_BETWEEN_CLOCKS:
            in_doubt[writer] = files
    if not in_doubt:
        return False
    time.sleep(2 * BEAT_SECONDS)  # Our clock may be ahead of the store's, so look for a beat.
    later = _writers(place.listing())
    return any(later[writer].has_beaten_since(files) for writer, files in in_doubt.items())


class Lease:
    """One writer's claims on a folder. `leased` makes one.

    Attributes:
        place: The folder. The files that are staged through it are known as this writer's.
    """

    def __init__(self, place: Place) -> None:
        self.writer = secrets.token_hex(6)
        self.place = replace(place, writer=self.writer)
        self._roles: list[str] = []
        self._beats = 0

    def claim(self, role: str, *, rivals: Roles, waits_for: Roles = ()) -> str | None:
        """Claims `role`, once no other writer has one of the `rivals`. Dead ones are evicted.

        It waits for a live writer whose role is among `waits_for`. For any other it gives up, and returns
        that role.
        """
        for _ in _tries():
            before, blocking = self._outlast(rivals, waits_for)
            if blocking is not None or self._try_to_claim(role, rivals, before):
                break
        return blocking

    def wait_for(self, role: str, rivals: Roles, is_needed: Callable[[], bool]) -> bool:
        """As `claim`, but it waits for any rival, as long as the role `is_needed`. True if it has claimed."""
        for _ in _tries():
            if not is_needed():
                break
            listing = self.place.listing()
            if self._others(listing, rivals):
                self._outlast(rivals, rivals)
            elif self._try_to_claim(role, rivals, listing):
                return True
        return False

    def is_in_use(self, roles: Roles) -> bool:
        """Whether another writer is alive that has one of these roles. Dead ones are evicted."""
        return self._outlast(roles, ())[1] is not None

    def _try_to_claim(self, role: str, rivals: Roles, before: Listing) -> bool:
        """`before` is a listing without rivals."""
        self.announce(role)
        after = self.place.listing()
        if self._others(after, rivals):
            self.release(role)
            return False
        self._clear_abandoned(before, after)
        return True

    def announce(self, role: str) -> None:
        """Claims a role that has no rivals."""
        self._roles.append(role)
        self.place.touch(self._name(role))

    def release(self, *roles: str) -> None:
        """Gives up these claims, or all."""
        for role in roles or self._roles[::-1]:
            self.place.delete(self._name(role))
            self._roles.remove(role)

    def check(self) -> None:
        """Raises if this writer has been evicted."""
        for role in self._roles[:1]:
            if self.place.filesystem.get_file_info(f"{self.place.path}/{self._name(role)}").is_file:
                return
        raise FolderError(f"This job was silent for too long, and another has taken over {self.place.path}.")

    def publish(self, staged: str, name: str) -> None:
        """Makes a staged file appear, unless this writer has been evicted, however late."""
        self.check()
        try:
            self.place.publish(staged, name)
        except OSError:
            self.check()
            raise

    def clear_staged(self) -> None:
        """Deletes the staged files of this writer, and of those that have gone."""
        before = self.place.listing()
        if any(name.startswith(STAGED) for name in before):
            self.check()
            others = self.place.listing()
            self._clear_abandoned(before, {name: others[name] for name in others if self.writer not in name})

    def beat(self) -> None:
        with _BEATING:
            self.place.touch(self._name(f"{_BEAT}{self._beats + 1}"))
            self._beats += 1
            if self._beats > 1:
                self.place.delete(self._name(f"{_BEAT}{self._beats - 1}"))

    def close(self) -> None:
        if self._beats:
            self.place.delete(self._name(f"{_BEAT}{self._beats}"))
        self.release()

    def _name(self, role: str) -> str:
        return f"{LOCK}-{self.writer}-{role}"

    def _others(self, listing: Listing, roles: Roles) -> dict[str, _Files]:
        """The other writers that have one of these roles."""
        writers = _writers(listing)
        writers.pop(self.writer, None)
        return {writer: files for writer, files in writers.items() if files.roles_among(roles)}

    def _outlast(self, rivals: Roles, waits_for: Roles) -> tuple[Listing, str | None]:
        """Watches the rivals. Returns a listing that has none, or the role of one that is alive."""
        watched: dict[str, tuple[_Files, float]] = {}  # Each one's files, and since when they have been so.
        tries = _tries()
        while True:
            next(tries)
            asked = time.monotonic()
            listing = self.place.listing()
            if not (others := self._others(listing, rivals)):
                return listing, None
            now = _writers(listing)[self.writer].latest  # By the store's own clock.
            for writer, files in others.items():
                earlier, since = watched.setdefault(writer, (files, time.monotonic()))
                is_alive = _is_running_here(writer)
                if is_alive and not self.place.is_local:  # In a store, a paused job loses its folder.
                    is_alive = None
                if is_alive is None and files.has_beaten_since(earlier):
                    watched[writer] = files, time.monotonic()
                    is_alive = True
                silence = max(asked - since, now - files.latest if now and files.latest else 0)
                if is_alive:
                    for role in files.roles_among(rivals):
                        if role not in waits_for:
                            return listing, role
                elif is_alive is False or silence > _BEATS_TO_EXPIRE * BEAT_SECONDS:
                    self._evict(writer, files)

    def _evict(self, writer: str, files: _Files) -> None:
        for name in sorted(files.times):  # So its turn to write, if it has one, ends last.
            self.place.delete(name)
        with contextlib.suppress(OSError):
            _sign_of_life(writer).unlink()

    def _clear_abandoned(self, before: Iterable[str], after: Listing) -> None:
        """Deletes what writers had left `before`, if they have no claim `after`."""
        present = {writer for writer, files in _writers(after).items() if files.roles} - {""}
        for name in before:
            is_others_beat = name.startswith(LOCK) and f"-{_BEAT}" in name and self.writer not in name
            if (is_others_beat or name.startswith(STAGED)) and not any(writer in name for writer in present):
                self.place.delete(name)


def _tries() -> Iterator[None]:
    """Yields without end, after random pauses that grow, so that rivals fall out of step."""
    longest = _FIRST_PAUSE_SECONDS
    while True:
        yield
        time.sleep(_pauses.uniform(0, longest))
        longest = min(2 * longest, BEAT_SECONDS)


@contextlib.contextmanager
def leased(place: Place) -> Iterator[Lease]:
    """A lease that has no claim yet, and that beats until it ends."""
    lease = Lease(place)
    ended = threading.Event()

    def keep_beating() -> None:
        while not ended.wait(BEAT_SECONDS):
            with contextlib.suppress(OSError):
                lease.beat()

    beating = threading.Thread(target=keep_beating, name="rts-lease", daemon=True)
    with _running_here(lease.writer), contextlib.closing(lease):
        beating.start()
        try:
            yield lease
        finally:
            ended.set()
            beating.join()


def _sign_of_life(writer: str) -> Path:
    """A file on the writer's own machine. It is not in the folder, since a lock on a mount is local to it."""
    return Path(tempfile.gettempdir(), f"ray-torchsource-{socket.gethostname()}-{writer}.lock")


@contextlib.contextmanager
def _running_here(writer: str) -> Iterator[None]:
    """Shows the other processes of this machine that the writer lives, so they need not wait for a beat.

    It is a POSIX lock, since forked workers, which outlive a killed job for a moment, do not inherit one.
    """
    with contextlib.ExitStack() as stack:
        _process_of[writer] = os.getpid()
        stack.callback(_process_of.pop, writer)
        if hasattr(os, "lockf"):
            with contextlib.suppress(OSError), contextlib.ExitStack() as locking:  # Then the beats tell.
                path = _sign_of_life(writer)
                file = locking.enter_context(path.open("xb"))
                locking.callback(path.unlink, missing_ok=True)
                os.lockf(file.fileno(), os.F_TLOCK, 0)
                stack.push(locking.pop_all())
        yield


def _is_running_here(writer: str) -> bool | None:
    """None where only its beats can tell, as for a writer on another machine."""
    if not writer:  # An earlier release's lock of the system, which ended with its job.
        return False
    if _process_of.get(writer) == os.getpid():  # A process loses its lock when it closes any handle of it.
        return True
    with contextlib.suppress(OSError), _sign_of_life(writer).open("rb") as file:
        try:
            os.lockf(file.fileno(), os.F_TEST, 0)
        except (BlockingIOError, PermissionError):
            return True
        return False
    return None
