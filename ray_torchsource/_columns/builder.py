"""Builds blocks of typed columns from chunks of samples."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ray_torchsource._columns.column import Column, Commit, Part
from ray_torchsource._columns.encode import MAX_TUPLE
from ray_torchsource._columns.layout import Indices, Layout
from ray_torchsource._columns.tensors import KEEP_IMAGES, as_array, dense_to_arrow
from ray_torchsource._columns.types import PickledType, tuple_fields
from ray_torchsource._core.tree import is_dense

Columns = dict[str, Part]


class BlockBuilder:
    """Samples go in, in chunks; `finish` gives the block's columns and starts the next block.

    A call that raises adds nothing. Only the columns in `select` are converted, and come in its order.
    """

    def __init__(
        self,
        *,
        column_names: Sequence[str] | None = None,
        unpack: bool = True,
        index_column: str | None = None,
        select: Sequence[str] | None = None,
        layout: Layout | None = None,
    ) -> None:
        self._column_names = column_names
        self._unpack = unpack
        self._index_column = index_column
        self._select = select
        self._layout: Layout | None = None
        self._columns: dict[int, Column] = {}
        self._expected_rows = 0
        self._may_widen = layout is None  # Until a block has shown its columns to others.
        self.rows = 0
        if layout is not None:
            self._adopt(layout)

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self._columns.values())

    @property
    def layout(self) -> Layout | None:
        if self._layout is None:
            return None
        types = list(self._layout.types)
        for position, column in self._columns.items():
            types[position] = column.type
        return dataclasses.replace(self._layout, types=tuple(types))

    def reserve(self, rows: int) -> None:
        """A hint that blocks will hold about this many rows. One that holds more is copied once more."""
        self._expected_rows = rows

    def add(self, samples: Sequence[Any], indices: Indices) -> None:
        """Copies a chunk of samples. Raises SampleError for one with a new key, another dtype or rank."""
        if not len(samples):
            return
        layout = self._layout or self._start(next((s for s in samples if s is not None), None))
        if self._may_widen and (wider := layout.with_keys_of(samples, self._index_column)) is not layout:
            layout = self._widen(wider)
        fields = layout.split(samples, indices, self._unpack)
        # Past the hint, each new buffer doubles the block's room.
        room = self._expected_rows - self.rows if self._expected_rows > self.rows else self.rows
        before = KEEP_IMAGES.set(not self._unpack)
        try:
            commits = [
                column.prepare(fields[position], indices, room)
                if position < len(fields)
                else _prepare_indices(column, indices)
                for position, column in self._columns.items()
            ]
        finally:
            KEEP_IMAGES.reset(before)
        self._commit(commits, len(samples))

    def add_stacked(self, fields: Sequence[torch.Tensor], indices: Indices) -> None:
        """As `add` of the tuples `(field[i] for field in fields)`. The block may share the fields' memory."""
        if not len(indices):
            return
        first = tuple(field[0] for field in fields)
        layout = self._layout or self._start(first)
        if self._unpack:
            layout.check(first, indices[0])
        if len(fields) > MAX_TUPLE or self._is_pickled() or not all(map(is_dense, fields)):
            self.add(list(zip(*fields, strict=True)), indices)
            return
        count = len(fields) if self._unpack else 1
        commits = [
            column.prepare_part(
                as_array(fields[position]) if self._unpack else _as_tuples(fields), indices[0]
            )
            if position < count
            else _prepare_indices(column, indices)
            for position, column in self._columns.items()
        ]
        self._commit(commits, len(indices))

    def finish(self) -> Columns:
        self._expected_rows = self._expected_rows or self.rows
        self.rows, self._may_widen = 0, False
        return {column.name: column.finish() for column in self._columns.values()}

    def _start(self, sample: Any) -> Layout:
        return self._adopt(Layout.of(sample, self._unpack, self._column_names, self._index_column))

    def _adopt(self, layout: Layout) -> Layout:
        names = layout.names if self._select is None else self._select
        if missing := [name for name in names if name not in layout.names]:
            raise ValueError(
                f"The columns {missing} were selected, but the samples have {list(layout.names)}."
            )
        positions = map(layout.names.index, names)
        self._columns = {at: Column(layout.names[at], layout.types[at]) for at in positions}
        self._layout = layout
        return layout

    def _widen(self, layout: Layout) -> Layout:
        filled = {column.name: column for column in self._columns.values()}
        self._adopt(layout)
        for position, column in self._columns.items():
            self._columns[position] = filled.get(column.name, column)
            if self.rows and column.name not in filled:
                column.prepare([None] * self.rows, range(self.rows), self.rows)()
        return layout

    def _is_pickled(self) -> bool:
        return any(isinstance(column.type, PickledType) for column in self._columns.values())

    def _commit(self, commits: list[Commit], rows: int) -> None:
        for commit in commits:
            commit()
        self.rows += rows


def _as_tuples(fields: Sequence[torch.Tensor]) -> pa.Array:
    return pa.StructArray.from_arrays(
        [dense_to_arrow(as_array(f)) for f in fields], tuple_fields(len(fields))
    )


def _prepare_indices(column: Column, indices: Indices) -> Commit:
    if isinstance(indices, range):
        return column.prepare_part(
            np.arange(indices.start, indices.stop, indices.step, dtype=np.int64), indices[0]
        )
    return column.prepare_part(np.array(indices, np.int64), indices[0])
