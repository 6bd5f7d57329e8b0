"""Where each reader of a stream stood, so that it can go on from there.

A reader leaves a `Check` with each batch, by which a resumed reader knows that it has come to the same
samples. A stream with a `state_dict` also leaves a `Mark`, and so need not be read again from its start.
"""

import copy
import pickle
import random
import struct
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from ray_torchsource._core.seeding import GENERATORS, DrawWatch
from ray_torchsource._loader.log import say_once
from ray_torchsource._loader.text import as_text, from_text

# Pieces are made ahead of the loop, for the device and for frameworks that look ahead.
_KEPT = 32
# How a state holds Python's generator: its position, and then the words of its Mersenne Twister.
_PYTHON_TWISTER = struct.Struct("=i624I")

# The number of the reader's batches before one, and a digest of that one.
Check = tuple[int, Any]
# What travels with a batch: its worker, its `Check`, and its pickled `Mark` or None.
Note = tuple[int, Check, bytes | None]
# A rank, a worker, a step, and the check or the mark of that step's batch.
_Entry = tuple[int, int, int, Any]


class Mark(NamedTuple):
    """A stream's state before a batch. A resumed reader loads it, and must then get that batch again."""

    number: int
    start: tuple[Any, ...]  # The first fields of the reader's `Start`.
    state: Any
    draws: dict[str, Any]  # The generators that the stream has drawn from.
    checksum: Any = 0
    collating: Any = None  # The same for a worker's `collate_fn`.


class Resume(NamedTuple):
    """What a state says of one reader. Each part may be missing."""

    fields: tuple[int, ...] | None = None  # Of its `Start`.
    check: Check | None = None
    mark: bytes | None = None
    carried: Any = None
    is_own: bool = True  # False if `carried` is from another rank, whose stream may be another.


class Tap:
    """Learns which object a reader iterates over, and can put a copy with a state loaded in its place."""

    def __init__(self, mark: Mark | None, beside: Any) -> None:
        self._mark = mark
        self.stream: Any = None
        self.beside = beside  # It holds parts of the stream, and is copied with it.

    def __call__(self, stream: Any) -> Any:
        if self._mark is not None:  # The user's own would begin its next epoch there too.
            stream, self.beside = copy.deepcopy((stream, self.beside))
            stream.load_state_dict(copy.deepcopy(self._mark.state))
            self.beside.note_loaded()
        self.stream = stream
        return stream


class Drawn(DrawWatch):
    """The states of the global generators that have changed since this was made."""

    def states(self) -> dict[str, Any]:
        """In the form that a loader's state holds."""
        changed = self.drawn()
        if "random" in changed:
            _, (*words, position), spare_normal = changed["random"]
            changed["random"] = _PYTHON_TWISTER.pack(position, *words), spare_normal
        return changed

    @staticmethod
    def restore(states: Mapping[str, Any] | None) -> None:
        for name, state in (states or {}).items():
            if name == "random":
                position, *words = _PYTHON_TWISTER.unpack(state[0])
                state = random.Random.VERSION, (*words, position), state[1]
            GENERATORS[name].restore(state)


class Marks:
    """The latest checks and pickled marks of each (rank, worker), each with the step that its batch was."""

    def __init__(self, checks: Iterable[_Entry] = (), marks: Iterable[_Entry] = ()) -> None:
        self._checks = _by_reader(checks)
        self._marks = _by_reader(marks)

    def note(self, rank: int, step: int, note: Note | None) -> None:
        if note is not None:
            worker, check, mark = note
            self._checks[rank, worker].append((step, check))
            if mark is not None:
                self._marks[rank, worker].append((step, mark))

    def up_to(self, position: int) -> "Marks":
        """For each reader, the check of its last batch, and the last mark from before its next."""
        return Marks(_last(self._checks, position), _last(self._marks, position + 1))

    def of(self, rank: int, worker: int) -> tuple[Check | None, bytes | None]:
        check, mark = (found.get((rank, worker)) for found in (self._checks, self._marks))
        return check[-1][1] if check else None, mark[-1][1] if mark else None

    def as_fields(self, position: int) -> dict[str, str]:
        """Of plain values and tensors only, since loading a state must run no code."""
        marks = [(*place, tuple(pickle.loads(mark))) for *place, mark in _last(self._marks, position + 1)]
        fields = {"checks": as_text(list(_last(self._checks, position))) or ""}
        if marks and (text := as_text(marks)):
            fields["marks"] = text
        elif marks:
            say_once(
                "The stream's state_dict holds more than plain values and tensors, so it resumes by replay."
            )
        return fields

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "Marks":
        checks = from_text(fields["checks"]) if fields.get("checks") else ()
        marks = from_text(fields["marks"]) if fields.get("marks") else ()
        return cls(
            checks, [(rank, worker, step, pickle.dumps(Mark(*mark))) for rank, worker, step, mark in marks]
        )


def _by_reader(entries: Iterable[_Entry]) -> dict[tuple[int, int], deque[tuple[int, Any]]]:
    noted: dict[tuple[int, int], deque[tuple[int, Any]]] = defaultdict(partial(deque, maxlen=_KEPT))
    for rank, worker, step, value in entries:
        noted[rank, worker].append((step, value))
    return noted


def _last(noted: Mapping[tuple[int, int], Any], step: int) -> Iterator[_Entry]:
    for (rank, worker), entries in noted.items():
        if fitting := [entry for entry in entries if entry[0] <= step]:
            yield rank, worker, fitting[-1][0], fitting[-1][1]
