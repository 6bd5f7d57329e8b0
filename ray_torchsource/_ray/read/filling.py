"""Filling blocks from chunks of samples, and weeding out the bad ones."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from ray_torchsource._columns.builder import BlockBuilder
from ray_torchsource._columns.layout import is_structured
from ray_torchsource._core.collecting import not_collecting
from ray_torchsource._core.errors import SampleError
from ray_torchsource._core.timing import Stopwatch
from ray_torchsource._ray.blocks.ray_types import to_block
from ray_torchsource._ray.read.ledger import Ledger
from ray_torchsource._ray.read.plan import undecodable
from ray_torchsource._ray.read.sizing import long_chunk_rows
from ray_torchsource._reading.basket import Basket, Samples
from ray_torchsource._reading.samples import Chunk, Failure

_SUSPECT = {NoneType, Failure}


class Stack(NamedTuple):
    """A chunk whose fields are stacked already."""

    indices: NDArray[np.int64]
    fields: list[torch.Tensor]


class Filled(NamedTuple):
    block: pa.Table | Samples
    extent: tuple[int, int]  # The samples fetched so far, and a checksum of the indices skipped.
    seconds: dict[str, float]


class Filler:
    """Copies one task's chunks into blocks. Bad samples go to the ledger, or along with the rest to a job."""

    def __init__(
        self, builder: BlockBuilder | Basket, ledger: Ledger, chunks: Iterator[Chunk | Stack]
    ) -> None:
        self._builder = builder
        self._ledger = ledger
        self._chunks = chunks
        self._structured = ledger.plan.structured
        self._early_nones: list[int] = []  # Seen before any sample showed whether None is a value.
        self._skipped = 0
        self._first_index: int | None = None  # Of the block that is being filled.
        self.fetched = 0

    def fill(self, is_full: Callable[[Any], bool], room: int, watch: Stopwatch) -> Filled | None:
        """The next block, or None at the end. `room` is the most rows that it can come to."""
        builder, plan, self._first_index = self._builder, self._ledger.plan, None
        # Without a layout, `room` rests on no measured row.
        if isinstance(builder, BlockBuilder) and plan.layout is not None:
            builder.reserve(room)
        # The collector would go through each long chunk several times, and find nothing.
        around_a_chunk = not_collecting if long_chunk_rows(plan, self._ledger.options) else nullcontext
        with watch.phase("getitem"):
            while True:
                with around_a_chunk():
                    has_more = self._add_next(watch)
                if not has_more or (builder.rows and is_full(builder)):
                    break
        if not builder.rows:
            return None
        with watch.phase("conversion"):
            block = self._finished(self._first_index or 0)
        seconds = watch.take()
        return Filled(block, (self.fetched, self._skipped), seconds)

    def close(self) -> None:
        getattr(self._chunks, "close", lambda: None)()

    def _add_next(self, watch: Stopwatch) -> bool:
        """Says whether there was another chunk."""
        if (chunk := next(self._chunks, None)) is None:
            self._add(self._release_nones())
            return False
        self.fetched += len(chunk.indices)
        if self._first_index is None:
            self._first_index = int(chunk.indices[0])
        if isinstance(chunk, Chunk) and isinstance(self._builder, BlockBuilder):
            chunk = self._screen(chunk)
        with watch.phase("conversion"):
            self._add(chunk)
        return True

    def _finished(self, first_index: int) -> pa.Table | Samples:
        if isinstance(self._builder, Basket):
            return self._builder.finish()
        block = to_block(self._builder.finish())
        assert self._builder.layout is not None
        self._ledger.settle_columns(self._builder.layout, first_index)
        return block

    def _add(self, chunk: Chunk | Stack) -> None:
        if isinstance(chunk, Stack):
            self._builder.add_stacked(chunk.fields, chunk.indices)
            return
        # The chunk itself stays whole: a stream's reader takes a short chunk for the stream's end.
        indices, samples = list(chunk.indices), list(chunk.samples)
        while samples:
            try:
                return self._builder.add(samples, indices)
            except SampleError as error:
                if error.index is None or not undecodable(error):
                    raise
                at = indices.index(error.index)
                del samples[at]
                self._skip(indices.pop(at), Failure(error.__cause__, in_conversion=True))  # type: ignore[arg-type]

    def _screen(self, chunk: Chunk) -> Chunk:
        """Skips or raises for each bad sample, and returns the rest."""
        if self._structured is not None and _SUSPECT.isdisjoint(map(type, chunk.samples)):
            return chunk
        good = Chunk([], [])
        for index, sample in zip(*chunk, strict=True):
            if sample is None and self._structured is None:
                self._early_nones.append(index)
            elif isinstance(sample, Failure) or (sample is None and self._structured):
                self._skip(index, sample)
            else:
                if self._structured is None:
                    self._structured = is_structured(sample)
                    good = self._release_nones()
                good.indices.append(index)
                good.samples.append(sample)
        return good

    def _release_nones(self) -> Chunk:
        indices, self._early_nones = self._early_nones, []
        if not self._structured:
            return Chunk(indices, [None] * len(indices))
        for index in indices:
            self._skip(index, None)
        return Chunk([], [])

    def _skip(self, index: int, sample: Failure | None) -> None:
        self._ledger.fail(index, sample)
        self._skipped = zlib.crc32(index.to_bytes(8), self._skipped)
