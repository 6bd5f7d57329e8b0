"""Rows: how a run of them is decoded, and how a batch of them is collated."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import default_collate

from ray_torchsource._columns.decode import decode
from ray_torchsource._columns.stored import from_stored
from ray_torchsource._columns.types import map_children
from ray_torchsource._core.torch_compat.workers import register_collate
from ray_torchsource._datasets.parquet.codecs import COMPRESSED, IMAGE, check_codec, decode_column
from ray_torchsource._datasets.parquet.store import Store

# The most rows, and the most stored bytes, that are decoded at once.
_RUN = 1024, 2**20
# A compressed cell can grow a hundredfold, and rows that stay in the CPU's cache are faster.
_COMPRESSED_RUN = 64, 2**17


class Row(dict[str, Any]):
    """A dict that torch's default collate knows, so that a decimal or a null in it is no error."""

    __slots__ = ()


class RowDecoder:
    """Turns tables into rows, a column at a time."""

    def __init__(self, store: Store) -> None:
        self._columns, self._with_nans, self._unstored = store.columns, store.with_nans, store.unstored
        self._is_a_jobs = store.is_a_jobs
        self._fields = {name: store.fields[name] for name in store.columns if name in store.fields}
        for field in self._fields.values():
            check_codec(field)
        codecs = {field.codec for field in self._fields.values()}
        self.has_images = IMAGE in codecs
        self._compressed = [name for name, field in self._fields.items() if field.codec in COMPRESSED]

    def run_length(self, table: pa.Table) -> int:
        """How many rows of `table` to decode at once."""
        rows, size = _COMPRESSED_RUN if self._compressed else _RUN
        return max(1, min(rows, size * len(table) // max(1, self._stored_bytes(table))))

    def _stored_bytes(self, table: pa.Table) -> int:
        return table.nbytes - 8 * len(table) * len(self._unstored)

    def decode(self, table: pa.Table) -> tuple[list[Row], int]:
        """Returns the rows, and about how many bytes they hold."""
        columns = {name: self.decode_column(name, table[name]) for name in self._columns}
        grown = sum(cell.nbytes for name in self._compressed for cell in columns[name] if cell is not None)
        cells = zip(*columns.values(), strict=True)
        return list(map(Row, map(zip, repeat(self._columns), cells))), self._stored_bytes(table) + grown

    def decode_column(self, name: str, column: pa.ChunkedArray) -> list[Any]:
        """The values of one of the rows' fields."""
        array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        if name in self._with_nans:
            array = _with_nans(array)
        if self._is_a_jobs:
            array = from_stored(array)
        try:
            field = self._fields.get(name)
            return decode(array, typed=True) if field is None else decode_column(field, array)
        except MemoryError:
            raise
        except Exception as error:  # NumPy, zipfile, zlib and OpenCV each have errors of their own.
            raise ValueError(f"column {name!r}: {type(error).__name__}: {error}") from error


def _with_nans(array: pa.Array) -> pa.Array:
    if not pa.types.is_floating(array.type):
        return map_children(array, _with_nans)
    return pa.array(array.to_numpy(zero_copy_only=False)) if array.null_count else array


def _collate(values: Sequence[Any], *, collate_fn_map: object = None) -> Any:
    """Numbers, and arrays of one shape, become tensors. All else stays a list with one value per row."""
    first = values[0]
    if any(value is None for value in values):
        return list(values)
    if isinstance(first, dict):
        return {name: _collate([value[name] for value in values]) for name in first}
    if isinstance(first, np.ndarray | np.generic) and first.dtype.kind not in "biufc":
        return list(values)
    if isinstance(first, np.generic):
        return torch.from_numpy(np.array(values))
    if isinstance(first, np.ndarray | torch.Tensor):
        alike = all(getattr(value, "shape", None) == first.shape for value in values)
        return default_collate(list(values)) if alike else list(values)
    return default_collate(list(values)) if isinstance(first, int | float) else list(values)


register_collate(Row, _collate)
