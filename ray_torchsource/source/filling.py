"""Filling blocks from runs of samples, and weeding out the bad ones."""

import time
import zlib
from collections.abc import Callable, Iterator
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from ray_torchsource import _blocks
from ray_torchsource._columns import BlockBuilder, is_structured
from ray_torchsource._reading.fetching import Failure, Run
from ray_torchsource.source.ledger import Ledger

_SUSPECT = {NoneType, Failure}


class Stack(NamedTuple):
    """A run whose fields are stacked already."""

    indices: NDArray[np.int64]
    fields: list[torch.Tensor]


class Filled(NamedTuple):
    block: pa.Table
    extent: tuple[int, int]  # The samples fetched so far, and a checksum of the indices skipped.
    seconds: dict[str, float]


class Filler:
    def __init__(
        self,
        builder: BlockBuilder,
        ledger: Ledger,
        runs: Iterator[Run | Stack],
        fetch_again: Callable[[int], Any] | None = None,
    ) -> None:
        self._builder, self._ledger, self._runs, self._fetch_again = builder, ledger, runs, fetch_again
        self._structured = ledger.plan.structured
        self._early_nones: list[int] = []  # Seen before any sample showed whether None is a value.
        self._skipped = 0
        self.fetched = 0

    def fill(self, max_rows: int, max_bytes: int, room: int) -> Filled | None:
        """The next block, or None at the end. `room` is the most rows that it can come to."""
        builder, first_index = self._builder, None
        if self._ledger.plan.layout is not None:  # Otherwise `room` rests on no measured row.
            builder.reserve(room)
        started, cpu_started, converting, cpu_converting = time.perf_counter(), time.process_time(), 0.0, 0.0
        for run in self._runs:
            self.fetched += len(run.indices)
            first_index = int(run.indices[0]) if first_index is None else first_index
            if isinstance(run, Run) and (
                self._structured is None or not _SUSPECT.isdisjoint(map(type, run[1]))
            ):
                run = self._screen(run)
            wall, cpu = time.perf_counter(), time.thread_time()
            self._add(run)
            converting += time.perf_counter() - wall
            cpu_converting += time.thread_time() - cpu
            if builder.rows >= max_rows or builder.nbytes >= max_bytes:
                break
        else:
            self._add(self._release_nones())
        if not builder.rows:
            return None
        fetched, cpu_fetched = time.perf_counter(), time.process_time()
        block = _blocks.to_block(builder.finish())
        assert builder.layout is not None
        self._ledger.settle_columns(builder.layout, first_index or 0)
        seconds = {
            "getitem": fetched - started - converting,
            "getitem_cpu": max(0.0, cpu_fetched - cpu_started - cpu_converting),
            "conversion": converting + time.perf_counter() - fetched,
        }
        return Filled(block, (self.fetched, self._skipped), seconds)

    def close(self) -> None:
        getattr(self._runs, "close", lambda: None)()

    def _add(self, run: Run | Stack) -> None:
        if isinstance(run, Stack):
            self._builder.add_stacked(run.fields, run.indices)
        elif run.samples:
            self._builder.add(run.samples, run.indices)

    def _screen(self, run: Run) -> Run:
        """Retries, skips or raises for each bad sample, and returns the rest."""
        good = Run([], [])
        for index, sample in zip(*run, strict=True):
            sample = self._retried(index, sample)
            if sample is None and self._structured is None:
                self._early_nones.append(index)
            elif self._is_bad(sample):
                self._skip(index, sample)
            else:
                if self._structured is None:
                    self._structured = is_structured(sample)
                    good = self._release_nones()
                good.indices.append(index)
                good.samples.append(sample)
        return good

    def _is_bad(self, sample: Any) -> bool:
        return isinstance(sample, Failure) or (sample is None and bool(self._structured))

    def _retried(self, index: int, sample: Any) -> Any:
        for _ in range(self._ledger.options.retries):
            if self._fetch_again is None or not self._is_bad(sample):
                break
            sample = self._fetch_again(index)
        return sample

    def _release_nones(self) -> Run:
        indices, self._early_nones = self._early_nones, []
        if not self._structured:
            return Run(indices, [None] * len(indices))
        for index in indices:
            self._skip(index, None)
        return Run([], [])

    def _skip(self, index: int, sample: Failure | None) -> None:
        self._ledger.fail(index, sample)
        self._skipped = zlib.crc32(index.to_bytes(8), self._skipped)
