"""A dataset's rows by their position in an epoch, so that a loader can begin anywhere."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from ray_torchsource._core.permutation import mix, permute
from ray_torchsource._datasets.parquet.dataset import WINDOW_BYTES, WINDOW_ROWS, ParquetDataset, order
from ray_torchsource._datasets.parquet.files import reading


class Positions:
    """Fast for positions that follow each other. Resumed runs depend on this order, so it never changes.

    Shuffled, the row groups are laid end to end in a random order, each with its rows in a random order.
    That sequence is cut into windows, and each window is shuffled.
    """

    def __init__(self, dataset: ParquetDataset) -> None:
        self.users, self._store, self._length = dataset, dataset._store, len(dataset)
        self._enter(0, 0, 1)

    def __len__(self) -> int:
        return self._length

    def window_for(self, readers: int) -> int:
        """No more than a reader's share, or each would read the others' row groups too."""
        fitting = WINDOW_BYTES * self._length // max(1, self._store.nbytes)
        return max(1, min(WINDOW_ROWS, fitting, -(-self._length // readers)))

    def _enter(self, seed: int, epoch: int, window: int) -> None:
        self._key = self._order_key(seed, epoch)
        self._window, self._groups = window, order(len(self._store.rows), self._key)
        self._starts = np.concatenate([[0], np.cumsum(self._store.rows[self._groups])]).astype(np.int64)
        self._forget()

    def _order_key(self, seed: int, epoch: int) -> int | None:
        return mix(self.users._seed, epoch, seed) if self.users._shuffle else None

    def _forget(self) -> None:
        self._process = os.getpid()
        self._read: Callable[[int], tuple[str, pa.Table]] | None = None
        self._group: tuple[int, str, pa.Table] | None = None
        self._stretch: tuple[range, str, pa.Table] = range(0), "", None
        self._run: tuple[range, list[Any]] = range(0), []

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("users", "_store", "_length")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._enter(0, 0, 1)

    def __getitem__(self, position: int) -> Any:
        row = self.stored_row(position)
        return row if self.users.transform is None else self.users.transform(row)

    def stored_row(self, position: int) -> Any:
        """Before the dataset's transform."""
        span, rows = self._run
        if position not in span or rows[position - span.start] is None:
            span, rows = self._run = self._decoded(position)
        # Handed out once, since its user may write to it.
        row, rows[position - span.start] = rows[position - span.start], None
        return row

    def _decoded(self, position: int) -> tuple[range, list[Any]]:
        if self._process != os.getpid():
            self._forget()
        if position not in self._stretch[0]:
            self._stretch = range(0), "", None
            self._stretch = (
                self._in_order(position) if self._key is None else self._shuffled(position, self._key)
            )
        (span, path, table), decoder = self._stretch, self.users._decoder
        rest = table.slice(position - span.start)
        with reading(path):
            try:
                rows, _ = decoder.decode(rest.slice(0, decoder.run_length(table)))
            except ValueError:  # The fault may be a later row's.
                rows, _ = decoder.decode(rest.slice(0, 1))
        return range(position, position + len(rows)), rows

    def _place_of(self, position: int) -> int:
        return int(np.searchsorted(self._starts, position, side="right")) - 1

    def _table(self, place: int) -> tuple[str, pa.Table]:
        if self._group is None or self._group[0] != place:
            self._read, self._group = self._read or self._store.reader(), None
            path, table = self._read(self._groups[place])
            self._group = place, path, table.combine_chunks()
        return self._group[1:]

    def _in_order(self, position: int) -> tuple[range, str, pa.Table]:
        place = self._place_of(position)
        return range(*self._starts[place : place + 2]), *self._table(place)

    def _shuffled(self, position: int, key: int) -> tuple[range, str, pa.Table]:
        number = position // self._window
        span, read = range(number * self._window, self._length)[: self._window], list[tuple[str, pa.Table]]()
        for place in range(self._place_of(span[0]), self._place_of(span[-1]) + 1):
            start, stop = self._starts[place : place + 2].tolist()
            if start < stop:
                path, table = self._table(place)
                rows = np.arange(max(start, span.start), min(stop, span.stop)) - start
                read.append((path, table.take(permute(rows, stop - start, mix(key, 1, place)))))
        mixed = permute(np.arange(len(span)), len(span), mix(key, 2, number))
        paths, tables = zip(*read, strict=True)
        return span, " or ".join(sorted(set(paths))[:8]), pa.concat_tables(tables).take(mixed)
