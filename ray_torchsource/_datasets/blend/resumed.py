"""A blend that goes on, with other weights or sources, from where another one stood."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from ray_torchsource._datasets.blend.orders import Cursor, Indices, LazyBlend, Span


class ResumedBlend:
    """Its draws count from that point, so a span that began before it has a negative start.

    Without weights, no sample may come twice before all have come once. So it first draws what each source
    has left of the current round, and only then follows their lengths.
    """

    def __init__(
        self, lengths: Sequence[int], weights: Sequence[Fraction] | None, seed: int, cursors: Sequence[Cursor]
    ) -> None:
        had = [cursor.turns - len(cursor.owed) for cursor in cursors]
        rounds = max(-(-count // length) for count, length in zip(had, lengths, strict=True))
        # A new source joins the current round, and does not make up for the earlier ones.
        left = [
            0 if weights else (rounds * n - count) % n or n * (count < rounds * n)
            for count, n in zip(had, lengths, strict=True)
        ]
        self._turning = sum(left)
        self._first = LazyBlend(lengths, list(map(Fraction, left)), seed, cursors) if self._turning else None
        cursors = self._first.cursors_at(self._turning, Span(0, self._turning)) if self._first else cursors
        self._then = LazyBlend(lengths, weights, seed, cursors)

    def locate(self, positions: Indices, span: Span) -> tuple[Indices, Indices]:
        # Positions before that point were another blend's, and are gone. They show the first sample.
        positions = np.maximum(positions, -span.start)
        sources, samples = np.empty_like(positions), np.empty_like(positions)
        is_early = positions + span.start < self._turning
        for early, chosen in (True, is_early), (False, ~is_early):
            if chosen.any():
                blend, part = self._part(span, early=early)
                sources[chosen], samples[chosen] = blend.locate(positions[chosen], part)
        return sources, samples

    def cursors_at(self, position: int, span: Span) -> list[Cursor]:
        blend, part = self._part(span, early=position + span.start < self._turning)
        return blend.cursors_at(position, part)

    def _part(self, span: Span, *, early: bool) -> tuple[LazyBlend, Span]:
        """One of the two blends, and the span in its draws, with windows that end where it does."""
        if early and self._first:
            return self._first, Span(
                span.start, min(span.size, self._turning - span.start), (-span.start,) * 2
            )
        start = span.start - self._turning
        return self._then, Span(start, span.size, (-start, -start))
