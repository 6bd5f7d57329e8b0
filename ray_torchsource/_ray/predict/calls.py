"""How many rows go into a default batch, and into one call of a GPU actor, for `BatchPredictor`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import ray.data

from ray_torchsource._ray import compat
from ray_torchsource._scoring.process import BATCH_BYTES_PER_THREAD

# A call has a fixed cost, so it holds several batches where there are enough for every GPU.
GPU_BATCHES_PER_CALL = 4
# Several calls for each GPU wait in the object store. This is also the most in a default batch.
GPU_CALL_BYTES = 64 * 2**20


class BatchLimit(NamedTuple):
    """A default batch has at most `nbytes`, unless that leaves it fewer than `least_rows`."""

    nbytes: int
    least_rows: int

    def rows_of(self, table: pa.Table) -> int:
        return max(self.least_rows, rows_within(self.nbytes, table))


ON_GPU = BatchLimit(GPU_CALL_BYTES, 1)


def on_cpus(count: float) -> BatchLimit:
    """For a worker that has so many."""
    return BatchLimit(BATCH_BYTES_PER_THREAD * max(1, int(count)), 4)


def rows_within(nbytes: float, table: pa.Table) -> int:
    """How many of a table's rows have so many bytes. At least one."""
    return max(1, int(nbytes * table.num_rows / max(1, table.nbytes)))


@dataclass(frozen=True)
class GpuCalls:
    """Large blocks are cut, and small ones are joined.

    Args:
        unit: A call holds a multiple of these rows: a batch, or as many as fill a preprocessing batch.
        is_chosen: The user has set that size, so it stands whatever its bytes.
        actors: How many share the blocks.
    """

    unit: int
    is_chosen: bool
    actors: int

    @property
    def enough(self) -> compat.Enough:
        return compat.Enough(self.unit, math.inf if self.is_chosen else GPU_CALL_BYTES / 2)

    @property
    def most_rows(self) -> int:
        """Of a block that was cut, and the small ones that were waiting before it."""
        return (GPU_BATCHES_PER_CALL + 1) * self.unit

    def cut(self, data: ray.data.Dataset) -> ray.data.Dataset:
        """Adds the stage that cuts. It runs inside the tasks of the stage before it, where Ray can fuse."""

        def slices(block: pa.Table) -> Iterator[pa.Table]:
            rows = self._rows_of_a_call(block)
            for start in range(0, block.num_rows, rows):
                yield block.slice(start, rows)

        slices.__name__ = compat.AS_CUT
        return compat.map_tables(data, slices, batch_size=None)

    def _rows_of_a_call(self, block: pa.Table) -> int:
        fitting = rows_within(GPU_CALL_BYTES, block)
        if fitting < self.unit and not self.is_chosen:
            return fitting
        share = block.num_rows // (self.actors * compat.CALLS_PER_GPU_ACTOR)
        units = min(fitting, share) // self.unit
        return self.unit * max(1, min(units, GPU_BATCHES_PER_CALL))
