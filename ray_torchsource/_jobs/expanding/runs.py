"""From the rows and failures of a segment of chunks to the samples that they were made from."""

from dataclasses import replace

import numpy as np

from ray_torchsource._jobs.segments import Expansion, Failed, Rows, Run, Segment


def positions_at(run: Run, rows: np.ndarray) -> np.ndarray:
    """For chunks at these positions of their segment, their samples' positions in the pass."""
    assert run.samples.rows is not None
    owners = np.searchsorted(run.samples.rows.entries.row_starts(), rows - run.rows.start, side="right")
    return run.samples.rows.positions[owners - 1]


def chunks_at(run: Run, rows: np.ndarray) -> np.ndarray:
    """For chunks at these positions of their segment, their numbers."""
    assert run.samples.rows is not None
    _, chunks = run.samples.rows.entries.owners(0, len(run.rows))
    return run.start.chunk + chunks[rows - run.rows.start]


def with_failures(run: Run, failed: list[Failed]) -> Run:
    """The run, once its segment's chunks with these failures have made their samples bad."""
    own = sorted((f for f in failed if f.position in run.rows), key=lambda failure: failure.position)
    if not own:
        return run
    rows = np.array([failure.position for failure in own])
    positions, firsts = np.unique(positions_at(run, rows), return_index=True)
    chunks = chunks_at(run, rows)
    of_samples = [
        own[first]._replace(position=position, chunk=int(chunks[first]))
        for position, first in zip(positions.tolist(), firsts.tolist(), strict=True)
    ]
    samples = replace(run.samples, failed=[*run.samples.failed, *of_samples])
    return replace(run, samples=without_failed(samples))


def within(group: Segment, span: range) -> Segment:
    """Only the samples at these positions."""

    def cut(rows: Rows | None) -> Rows | None:
        return rows.where((rows.positions >= span.start) & (rows.positions < span.stop)) if rows else None

    failed = [failure for failure in group.failed if failure.position in span]
    return Segment(
        group.shard, span, cut(group.rows), cut(group.skipped), failed, has_changes=group.has_changes
    )


def without_failed(samples: Segment) -> Segment:
    """The segment without the rows of its bad samples."""
    if not (samples.rows and samples.failed):
        return samples
    is_bad = np.isin(samples.rows.positions, [failure.position for failure in samples.failed])
    return replace(samples, rows=samples.rows.where(~is_bad))


class BadSamples:
    """Spares the model the later segments of a long sample, once one of its chunks has failed."""

    def __init__(self) -> None:
        self._failures: dict[tuple[int, int, int], Failed] = {}

    def note(self, scored: Segment) -> None:
        if scored.expansion is None or not scored.failed:
            return
        last = scored.expansion.runs[-1]
        for failure in scored.failed:
            if last.stop.chunk and failure.position in last.rows:
                self._failures[_last_sample(scored.expansion)] = failure

    def left_out_of(self, segment: Segment) -> Segment:
        """The segment without its rows, if they are all chunks of a bad sample."""
        if segment.expansion is None or len(segment.expansion.runs) > 1 or not segment.rows:
            return segment
        failure = self._failures.get(_last_sample(segment.expansion))
        return (
            segment if failure is None else replace(segment, rows=None, failed=[failure._replace(position=0)])
        )


def _last_sample(expansion: Expansion) -> tuple[int, int, int]:
    last = expansion.runs[-1]
    return last.samples.shard, last.start.position, expansion.attempt
