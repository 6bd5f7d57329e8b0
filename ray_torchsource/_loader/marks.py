"""Resuming a stream through its own `state_dict`, where that gives just what a replay would.

A mark is a reader's state before one of its batches, with a checksum of that batch. A resumed reader loads
it and reads the batch again. If that differs, as where a shuffle buffer was lost, it replays instead.
"""

import base64
import copy
import io
import pickle
import zlib
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from ray_torchsource._core.fingerprint import checksum
from ray_torchsource._core.seeding import GENERATORS
from ray_torchsource._loader.source import say_once

# Pieces are made ahead of the loop, for the device and for Lightning's Trainer.
_KEPT = 5


class Mark(NamedTuple):
    """`number` counts the reader's batches before this one. `start` is its `ShardStart`."""

    number: int
    start: tuple[Any, ...]
    state: Any
    draws: dict[str, Any]  # The generators that the stream has drawn from.
    checksum: int = 0
    collating: Any = None  # The same for a worker's `collate_fn`.


class Marked(list[Any]):
    """A batch's samples, with what its reader has to tell."""

    mark: Mark | None = None
    bad: tuple[Any, ...] = ()


def has_state(stream: object) -> bool:
    return all(callable(getattr(type(stream), name, None)) for name in ("state_dict", "load_state_dict"))


def batch_checksum(samples: list[Any]) -> int:
    return checksum([len(samples), samples[0], samples[-1]])


class Tap:
    """Learns which object a shard iterates over, and can put a copy with a state loaded in its place."""

    def __init__(self, mark: Mark | None) -> None:
        self._mark = mark
        self.stream: Any = None

    def __call__(self, stream: Any) -> Any:
        if self._mark is not None:  # The user's own would begin its next epoch there too.
            stream = copy.deepcopy(stream)
            stream.load_state_dict(copy.deepcopy(self._mark.state))
        self.stream = stream
        return stream


class Drawn:
    """The states of the global generators that have changed since this was made."""

    def __init__(self) -> None:
        self._first = {name: generator.mark() for name, generator in GENERATORS.items()}

    def states(self) -> dict[str, Any]:
        return {name: now for name, first in self._first.items() if (now := GENERATORS[name].mark()) != first}

    @staticmethod
    def restore(states: Mapping[str, Any] | None) -> None:
        for name, state in (states or {}).items():
            GENERATORS[name].restore(state)


class Marks:
    """The latest pickled marks of each (rank, worker), each with the step that its batch was."""

    def __init__(self) -> None:
        self._latest: dict[tuple[int, int], deque[tuple[int, bytes]]] = defaultdict(
            lambda: deque(maxlen=_KEPT)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Marks, ()

    def note(self, rank: int, step: int, mark: tuple[int, bytes] | None) -> None:
        if mark is not None:
            self._latest[rank, mark[0]].append((step, mark[1]))

    def at(self, position: int) -> Iterable[tuple[int, int, int, bytes]]:
        """For each reader, the last mark from before the step after `position`."""
        for (rank, worker), marks in self._latest.items():
            if fitting := [mark for mark in marks if mark[0] <= position + 1]:
                yield rank, worker, *fitting[-1]

    def as_text(self, position: int) -> str:
        """Of plain values and tensors only, since loading a state must run no code."""
        marks = [(*place, tuple(pickle.loads(mark))) for *place, mark in self.at(position)]
        torch.save(marks, file := io.BytesIO())
        if torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(file.getvalue())):
            say_once(
                "The stream's state_dict holds more than plain values and tensors, so it resumes by replay."
            )
            return ""
        return base64.b64encode(zlib.compress(file.getvalue())).decode() if marks else ""

    @classmethod
    def from_text(cls, text: str) -> "Marks":
        marks = cls()
        file = io.BytesIO(zlib.decompress(base64.b64decode(text))) if text else None
        for rank, worker, step, fields in torch.load(file, weights_only=True) if file else ():
            marks.note(rank, step, (worker, pickle.dumps(Mark(*fields))))
        return marks
