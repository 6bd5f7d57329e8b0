"""In a worker: filling segments with the chunks of one sample after another."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ray_torchsource._core.errors import ProcessDied
from ray_torchsource._core.seeding import RandomStream, in_turn
from ray_torchsource._core.timing import Stopwatch
from ray_torchsource._jobs import sizing
from ray_torchsource._jobs.expanding.runs import within, without_failed
from ray_torchsource._jobs.preparing import Preparer
from ray_torchsource._jobs.segments import Cursor, Expansion, Failed, Recheck, Rows, Run, Segment
from ray_torchsource._jobs.work import SHARD_STRIDE
from ray_torchsource._reading.basket import sample_bytes
from ray_torchsource._reading.crashes import CrashLog
from ray_torchsource._reading.samples import BadSample, Failure
from ray_torchsource._store.entries import Entries

_MOST_BYTES = 16 * 2**20  # A segment is sized by its first chunk. From here on, by all of them.
_MOST_SAMPLES = 4096  # For samples that give few chunks or none.
_LONGEST_SECONDS = 8


@dataclass
class Filling:
    """The chunks of one segment, before they are collated."""

    runs: list[Run] = field(default_factory=list)
    chunks: list[Any] = field(default_factory=list)
    nbytes: int = 0
    samples: int = 0
    recheck: Recheck | None = None
    began: float = field(default_factory=time.monotonic)
    room: int = 1  # Its chunks are looked at again once there are so many.

    @property
    def in_runs(self) -> int:
        """How many of its chunks are in a run already."""
        return self.runs[-1].rows.stop if self.runs else 0


class Expander:
    """Expands the samples of one worker.

    Args:
        preparer: The pass's.
        watch: Where the time is booked.
        crashes: Where the sample in hand is noted, as it begins and after each pause.
        attempt: As for `Expansion`.
        by_the_clock: Pass on a slow segment early. A task of Ray's must not: when it is run again, it has to
            cut where it did before.
    """

    def __init__(
        self,
        preparer: Preparer,
        watch: Stopwatch,
        crashes: CrashLog,
        attempt: int = 0,
        *,
        by_the_clock: bool = True,
    ) -> None:
        self._preparer = preparer
        self._watch = watch
        self._crashes = crashes
        self._by_the_clock = by_the_clock
        self._attempt = attempt
        self._draws = RandomStream(0)
        self._filling = Filling()
        self.seconds = 0.0  # That the expansions have taken.

    def filled(self, shard: int, fetched: Iterable[tuple[int, list[Any]]]) -> Iterator[Filling]:
        """`fetched` gives some consecutive samples at a time, with the position of the first."""
        for start, samples in fetched:
            with self._watch.phase("conversion"):
                group = self._preparer.before_expansion(shard, start, samples)
            pauses = self._expand(group)
            del samples, group
            while self._until_a_pause(pauses):
                yield self._take()
            if self._filling.samples >= _MOST_SAMPLES or self._filling.recheck is not None or self._is_late():
                yield self._take()
        if self._filling.runs:
            yield self._take()

    def collate(self, filling: Filling) -> Segment:
        if filling.chunks:
            entries = Entries.joined([run.samples.rows.entries for run in filling.runs if run.samples.rows])
            owners, _ = entries.owners(0, len(filling.chunks))
            entries = replace(entries, counts=None).take(owners)
            segment = self._preparer.from_chunks(entries, filling.chunks, filling.nbytes, self._watch)
        else:
            segment = Segment(0, range(1))  # On Ray, a block needs a row.
        segment.recheck = filling.recheck
        segment.expansion = Expansion(filling.runs, len(segment), self._attempt)
        return segment

    def _take(self) -> Filling:
        filling = self._filling
        self._filling = Filling()
        return filling

    def _is_late(self) -> bool:
        return self._by_the_clock and time.monotonic() - self._filling.began > _LONGEST_SECONDS

    def _until_a_pause(self, pauses: Iterator[bool]) -> bool:
        """Returns whether a segment is full. The user's draws are apart from all that happens meanwhile."""
        began = time.perf_counter()
        with in_turn(), self._draws, self._watch.phase("getitem"):
            is_full = next(pauses, False)
        self._crashes.leave()
        self.seconds += time.perf_counter() - began
        return is_full

    def _expand(self, group: Segment) -> Iterator[bool]:
        """Adds the chunks and the runs of these samples, and pauses whenever the segment is full."""
        self._filling.recheck = group.recheck
        start = Cursor(group.span.start, 0)  # Of what is in no run yet.
        if group.rows:
            samples = group.rows.samples
            seeds = self._preparer.chunker.seeds(group.rows.entries)
            counts = np.zeros(len(samples), np.int64)
            group.rows = Rows(replace(group.rows.entries, counts=counts), group.rows.positions)
            for row, position in enumerate(group.rows.positions.tolist()):
                number = self._crash_number(group, row)
                held = 0  # Its chunks in this segment.
                for made, chunk in enumerate(self._chunks(samples[row], seeds[row], number)):
                    failure = chunk if isinstance(chunk, Failure) else None
                    if failure is None and self._is_full():
                        counts[row] = held
                        start = self._add_runs(group, start, Cursor(position, made))
                        held = 0
                        yield True
                        failure = self._note(number)
                    if failure is not None:
                        group.failed.append(_failed(group.rows, row, failure, made))
                        del self._filling.chunks[len(self._filling.chunks) - held :]
                        break
                    self._filling.chunks.append(chunk)
                    self._filling.nbytes += sample_bytes(chunk)
                    held += 1
                counts[row] = held
                if start.chunk:  # The end of a sample that began in an earlier segment is a run of its own.
                    start = self._add_runs(group, start, Cursor(position + 1, 0))
        self._add_runs(group, start, Cursor(group.span.stop, 0))

    def _crash_number(self, group: Segment, row: int) -> int:
        """Negative, unlike that of its fetch. So the sample is still fetched, and fails under its key."""
        assert group.rows is not None
        return -1 - group.shard * SHARD_STRIDE - int(group.rows.entries.indices[row])

    def _chunks(self, sample: Any, seed: int, crash_number: int) -> Iterable[Any]:
        failure = self._note(crash_number)
        return self._preparer.chunker.chunks(sample, seed) if failure is None else [failure]

    def _note(self, crash_number: int) -> Failure | None:
        """Notes the sample in hand. Returns a failure if going on with it would end the process."""
        try:
            self._crashes.enter(crash_number)
        except ProcessDied as error:
            return Failure(error, in_conversion=True)
        return None

    def _is_full(self) -> bool:
        filling = self._filling
        rows = len(filling.chunks)
        if not rows or (rows < filling.room and filling.nbytes < _MOST_BYTES):
            return False
        if rows > 1 and rows >= filling.room:
            return True
        filling.room = sizing.expanded_rows(self._preparer.batching, filling.nbytes / rows)
        return rows >= filling.room

    def _add_runs(self, group: Segment, start: Cursor, stop: Cursor) -> Cursor:
        """Adds the whole samples up to `stop` as one run, and any beginning of a sample as another."""
        if start.position < stop.position:
            self._add_run(group, start, Cursor(stop.position, 0), range(start.position, stop.position))
            start = Cursor(stop.position, 0)
        if start != stop:
            self._add_run(group, start, stop, range(stop.position, stop.position + 1))
        return stop

    def _add_run(self, group: Segment, start: Cursor, stop: Cursor, span: range) -> None:
        samples = without_failed(within(group, span))
        first = self._filling.in_runs
        rows = samples.rows.entries.rows if samples.rows else 0
        self._filling.runs.append(Run(samples, start, stop, range(first, first + rows)))
        self._filling.samples += len(span)


def _failed(rows: Rows, row: int, failure: Failure, chunk: int) -> Failed:
    assert rows.entries.keys is not None
    bad = BadSample.of(int(rows.entries.indices[row]), failure)
    key = rows.entries.keys[row].as_py()
    return Failed(key, int(rows.positions[row]), bad.at, "expanded", bad.reason, bad.trace, chunk=chunk)
