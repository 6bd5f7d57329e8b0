"""In the job's process: from segments of chunks in any order, to whole samples in the dataset's order."""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ray_torchsource._jobs.engine import SegmentRef, is_urgent
from ray_torchsource._jobs.expanding.pieces import Marks, Piece, WaitingRoom
from ray_torchsource._jobs.expanding.runs import chunks_at, positions_at, with_failures, within
from ray_torchsource._jobs.segments import Cursor, Expansion, Failed, Rows, Run, Segment
from ray_torchsource._jobs.settings import Job
from ray_torchsource._jobs.staging import Outline
from ray_torchsource._store.entries import NO_BATCH
from ray_torchsource._store.folder import Folder
from ray_torchsource._store.keys import CHUNK


class Gathered(NamedTuple):
    """Consecutive whole samples, and their rows. The pieces may also hold rows of the bad ones."""

    samples: Segment
    pieces: list[Piece]


class _ScoredRun(NamedTuple):
    run: Run
    pieces: list[Piece]


@dataclass
class _Arriving:
    """A segment of chunks, which the scorer may pass on in several parts."""

    pieces: list[list[Piece]]  # For each of its runs.
    failed: list[Failed] = field(default_factory=list)
    length: int = 0


@dataclass
class _Shard:
    """How far the samples of a map-style dataset, or of a stream's shard, have been gathered.

    Args:
        position: Of the first sample that has not been passed on.
        chunk: How many of its chunks are in `begun`.
        begun: Their pieces.
        waiting: The runs that have come before their turn, by their starts.
    """

    position: int = 0
    chunk: int = 0
    begun: list[Piece] = field(default_factory=list)
    waiting: dict[Cursor, _ScoredRun] = field(default_factory=dict)


class Gatherer:
    """Follows each shard from run to run. Each must begin where the last has ended, so no chunk is lost."""

    def __init__(self, job: Job, folder: Folder) -> None:
        self._job = job
        self._folder = folder
        self._room = WaitingRoom(folder.place)
        self._arriving: dict[object, _Arriving] = {}
        self._shards: dict[int, _Shard] = defaultdict(_Shard)
        self._attempt = 0
        self._batches = 0
        self._failures = 0

    def gathered(
        self, refs: Generator[SegmentRef, None, None], fetch: Callable[[SegmentRef], Iterable[Segment]]
    ) -> Generator[SegmentRef, None, None]:
        """The value of each reference that it yields is a `Gathered`."""
        with closing(refs):
            for ref in refs:
                for segment in fetch(ref):
                    yield from map(self._as_reference, self._add(segment))
        if self._arriving or any(shard.chunk or shard.waiting for shard in self._shards.values()):
            raise _out_of_step()

    def _as_reference(self, gathered: Gathered) -> SegmentRef:
        self._failures += len(gathered.samples.failed)
        urgent = is_urgent(gathered.samples, self._failures, self._job, self._folder)
        return SegmentRef(gathered, len(gathered.samples), sum(p.nbytes for p in gathered.pieces), urgent)

    def _add(self, segment: Segment) -> Iterator[Gathered]:
        expansion = segment.expansion
        assert expansion is not None
        number = expansion.runs[0].samples.shard
        shard = self._shards[number]
        # Its times, its weights and any recheck go ahead, as a segment without samples.
        here = range(shard.position, shard.position)
        yield Gathered(replace(segment, shard=number, span=here, rows=None, failed=[], expansion=None), [])

        if expansion.attempt > self._attempt:
            self._begin_attempt(expansion.attempt)
        if (arrived := self._arrived(segment, expansion)) is None:
            return
        if self._job.is_ray_dataset and expansion.runs[0].start == (0, 0):
            shard.position = 0  # Its blocks come in order, and each counts from 0.
        for run, pieces in zip(expansion.runs, arrived.pieces, strict=True):
            self._wait(shard, _ScoredRun(with_failures(run, arrived.failed), pieces))
            yield from self._in_turn(shard)

    def _begin_attempt(self, attempt: int) -> None:
        """The workers were started again, and begin anew each sample whose end they had not delivered."""
        self._attempt = attempt
        for shard in self._shards.values():
            ended = {start.position for start, scored in shard.waiting.items() if not scored.run.stop.chunk}
            for start in [start for start in shard.waiting if start.position not in ended]:
                self._room.leave(shard.waiting.pop(start).pieces)
            self._forget_the_beginning(shard)

    def _forget_the_beginning(self, shard: _Shard) -> list[Piece]:
        pieces = shard.begun
        self._room.leave(pieces)
        shard.begun = []
        shard.chunk = 0
        return pieces

    def _arrived(self, segment: Segment, expansion: Expansion) -> _Arriving | None:
        """The whole segment, if this is its last part."""
        arriving = self._arriving.pop(expansion.name, None) or _Arriving([[] for _ in expansion.runs])
        if segment.rows:
            for pieces, new in zip(arriving.pieces, self._pieces(segment.rows, expansion.runs), strict=True):
                self._room.enter(new)
                pieces += new
        arriving.failed += segment.failed
        arriving.length += len(segment)
        if arriving.length == expansion.length:
            return arriving
        self._arriving[expansion.name] = arriving
        return None

    def _pieces(self, rows: Rows, runs: list[Run]) -> Iterator[list[Piece]]:
        """For each run, one piece of its rows among these, or none."""
        if CHUNK in rows.table.column_names:
            raise ValueError(
                f"The model has an output named {CHUNK!r}, as the chunks' numbers are. "
                "Rename it in postprocess."
            )
        own = rows.entries.batches
        batch_rows = np.bincount(own)[own]
        batches = np.where(own == NO_BATCH, NO_BATCH, own + self._batches)
        self._batches += int(own.max())
        outline = Outline.of(rows)
        for run in runs:
            some = slice(*np.searchsorted(rows.positions, [run.rows.start, run.rows.stop]).tolist())
            at = rows.positions[some]
            if len(at):
                marks = Marks(positions_at(run, at), chunks_at(run, at), batches[some], batch_rows[some])
                yield [Piece.of(marks, rows.table[some], outline)]
            else:
                yield []

    def _wait(self, shard: _Shard, scored: _ScoredRun) -> None:
        run = scored.run
        if run.samples.span.stop <= shard.position:  # It is of a bad sample, or a stream has given it again.
            self._room.leave(scored.pieces)
        elif run.start.position < shard.position:
            shard.waiting[Cursor(shard.position, 0)] = scored._replace(run=_from(run, shard.position))
        elif shard.waiting.setdefault(run.start, scored) is not scored:
            raise _out_of_step()

    def _in_turn(self, shard: _Shard) -> Iterator[Gathered]:
        """The samples that are whole now, with none missing before them."""
        while (scored := shard.waiting.pop(Cursor(shard.position, shard.chunk), None)) is not None:
            run = scored.run
            samples = run.samples
            shard.begun += scored.pieces
            if run.stop.chunk and not samples.failed:
                shard.chunk = run.stop.chunk
                continue
            pieces = self._forget_the_beginning(shard)
            shard.position = samples.span.stop
            if run.stop.chunk:  # It is bad, so its other chunks are of no use.
                for start in [start for start in shard.waiting if start.position < shard.position]:
                    self._room.leave(shard.waiting.pop(start).pieces)
            if samples.rows and samples.rows.entries.counts is not None:
                samples.rows.entries.counts[0] += run.start.chunk
            yield Gathered(samples, pieces if samples.rows else [])


def _from(run: Run, position: int) -> Run:
    """A run of whole samples, without those before this position."""
    samples = within(run.samples, range(position, run.samples.span.stop))
    return replace(run, samples=samples, start=Cursor(position, 0))


def _out_of_step() -> RuntimeError:
    return RuntimeError(
        "A task of this job was run again after a fault, and expand gave other chunks than before. No row is "
        "wrong, and the same call goes on from here."
    )
