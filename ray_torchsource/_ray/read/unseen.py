"""The part of an epoch that a training run has yet to see."""

from collections.abc import Callable, Collection, Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from ray.data import DataContext

from ray_torchsource._ray.compat import passes_done
from ray_torchsource._ray.read.filling import Filled
from ray_torchsource._ray.row_numbers import SEEN_SETTING, Ranges, with_numbers


class UnseenRows:
    """The positions of one epoch's order, without those whose row numbers are in `seen`.

    With a length of 10 and `seen=[[0, 3], [5, 8]]`, epoch 0 has the positions 3, 4, 8 and 9 left.
    Tasks share these out by their offsets, here 0 to 3.
    """

    def __init__(self, length: int, epoch: int, seen: Ranges) -> None:
        self._first_number = epoch * length
        bounds = np.array(seen, np.int64).reshape(-1, 2) - self._first_number
        starts, stops = bounds.clip(0, length).T
        self._seen_before = np.append(0, np.cumsum(stops - starts))
        self._unseen_before = starts - self._seen_before[:-1]
        self.count = length - int(self._seen_before[-1])

    @classmethod
    def asked_for(cls, context: DataContext | None, length: int | None) -> "UnseenRows | None":
        """Those of the pass that `context` is about to run. None unless a trainer follows this read."""
        if context is None or length is None:
            return None
        seen = context.get_config(SEEN_SETTING, None)
        return None if seen is None else cls(length, passes_done(context), seen)

    def positions(self, offsets: NDArray[np.int64]) -> NDArray[np.int64]:
        ranges_passed = np.searchsorted(self._unseen_before, offsets, side="right")
        return offsets + self._seen_before[ranges_passed]

    def numbered(
        self,
        blocks: Iterator[Filled],
        share: range,
        indices_at: Callable[[NDArray[np.int64]], NDArray[np.int64]],
        skipped: Collection[int],
    ) -> Iterator[Filled]:
        """A task's blocks, with their row numbers.

        Args:
            blocks: They hold the samples of `share` in order, but for bad ones.
            share: The task's offsets.
            indices_at: Gives the dataset's indices at some positions.
            skipped: The indices of the bad samples. It grows as the blocks are made.
        """
        start = share.start
        for filled in blocks:
            assert isinstance(filled.block, pa.Table)
            fetched, _ = filled.extent
            stop = share.start + fetched
            positions = self.positions(np.arange(start, stop))
            if len(positions) != filled.block.num_rows:
                positions = positions[~np.isin(indices_at(positions), list(skipped))]
            yield filled._replace(block=with_numbers(filled.block, self._first_number + positions))
            start = stop
