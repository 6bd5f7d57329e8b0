"""One column of the block that is being built."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import torch

from ray_torchsource._columns.decode import decode
from ray_torchsource._columns.dense import MEMORY, DenseBuffer, as_arrays
from ray_torchsource._columns.encode import MAX_DEPTH, TooDeep, encode
from ray_torchsource._columns.layout import Indices
from ray_torchsource._columns.pickling import pickle_values, warn_of_pickling
from ray_torchsource._columns.tensors import dense_to_arrow, dense_type, is_image_class
from ray_torchsource._columns.types import PickledType, TensorType, is_list, is_marked, type_name
from ray_torchsource._columns.unify import Irregular, Mismatch, conform, unify
from ray_torchsource._core.errors import SampleError, UnstorableError
from ray_torchsource._core.tree import leaves

Part: TypeAlias = np.ndarray | pa.Array
Commit = Callable[[], None]

_IRREGULAR = (
    "holds values that Arrow cannot. Return tensors, numbers, text, lists of one type, or dicts that all "
    "have the same keys"
)
_CHANGED = (
    "has an inner field whose type was another, or unknown, in the first rows. Give that field one type "
    "from the start, or make it a column of its own"
)


class Column:
    """Adding takes two steps, so that a sample that one column refuses reaches none of the others."""

    def __init__(self, name: str, type_: pa.DataType) -> None:
        self.name = name
        self.type = type_
        self.nbytes = 0
        self._parts: list[Part] = []
        self._buffer: DenseBuffer | None = None
        self._first_type = type_

    def prepare(self, values: Sequence[Any], indices: Indices, room: int) -> Commit:
        """Checks and copies `values`. `room` is how many more rows the block is likely to get."""
        if self._buffer is not None and self._buffer.write_tensors(values):
            return partial(self._commit_dense, self._buffer, len(values), self.type)
        try:
            return self._prepare_dense(values, room) or self._prepare_arrow(self._encode(values))
        except Exception:
            return self._prepare_one_by_one(values, indices)

    def prepare_part(self, part: Part, first_index: int) -> Commit:
        """As `prepare`, for rows that are a column already. They are not copied."""
        try:
            if isinstance(part, np.ndarray):
                type_ = dense_type(part.dtype, part.shape[1:])
                if isinstance(type_, TensorType):
                    return partial(self._commit, [part], part.nbytes, unify(self.type, type_), None)
                part = pa.array(part)
            return self._prepare_arrow(part)
        except Mismatch as mismatch:
            raise self._error(mismatch, first_index) from None

    def finish(self) -> Part:
        column = self._join()
        if pa.types.is_null(self._first_type):
            self._first_type = self.type
        if is_marked(self.type) and type_name(self.type) != type_name(self._first_type):
            # Ray cannot join two nested types that differ inside, but it can join either to a pickled one.
            warn_of_pickling(self.name, _CHANGED)
            return pickle_values(decode(column))
        return column

    def _join(self) -> Part:
        self._seal()
        parts, self._parts, self.nbytes = self._parts, [], 0
        if not parts:
            return pa.nulls(0, self.type)
        if all(isinstance(part, np.ndarray) for part in parts) and not self.type.is_ragged:
            return parts[0] if len(parts) == 1 else np.concatenate(parts)
        arrays = [conform(dense_to_arrow(p) if isinstance(p, np.ndarray) else p, self.type) for p in parts]
        return arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays)

    def _prepare_dense(self, values: Sequence[Any], room: int) -> Commit | None:
        if not (pa.types.is_null(self.type) or isinstance(self.type, TensorType)):
            return None
        if getattr(self.type, "is_ragged", False):
            return None
        # Plain tensors are stacked by torch, so only the first has to be looked at here.
        arrays = as_arrays(values[:1] if type(values[0]) is torch.Tensor else values)
        if arrays is None:
            return None
        dtype, shape = arrays[0].dtype, arrays[0].shape
        buffer, type_ = self._buffer, self.type
        if buffer is None or (buffer.dtype, buffer.shape) != (dtype, shape) or buffer.room < len(values):
            type_ = unify(self.type, dense_type(dtype, shape))
            if not isinstance(type_, TensorType) or type_.is_ragged:
                return None
            buffer = DenseBuffer(MEMORY.empty((max(room, len(values)), *shape), dtype))
        if not buffer.write_tensors(values):
            if (arrays := arrays if len(arrays) == len(values) else as_arrays(values)) is None:
                return None
            buffer.write_arrays(arrays)
        return partial(self._commit_dense, buffer, len(values), type_)

    def _encode(self, values: Sequence[Any]) -> pa.Array:
        try:
            return pickle_values(values) if isinstance(self.type, PickledType) else encode(values)
        except Irregular:
            if len(values) > 1:
                raise
            return pickle_values(values)

    def _prepare_arrow(self, array: pa.Array) -> Commit:
        type_ = unify(self.type, array.type)
        earlier = None
        if type_ != self.type and not isinstance(type_, TensorType):
            earlier = [conform(part, type_) for part in self._parts]
        return partial(self._commit, [conform(array, type_)], _size(array) + array.null_count, type_, earlier)

    def _prepare_one_by_one(self, values: Sequence[Any], indices: Indices) -> Commit:
        """The slow way, which finds the sample at fault, or that the column has to be pickled."""
        trial = Column(self.name, self.type)
        trial._parts = list(self._parts)
        for value, index in zip(values, indices, strict=True):
            try:
                try:
                    array = trial._encode([value])
                except Mismatch:  # Within one value, as in [1, "a"].
                    array = pickle_values([value])
                trial._prepare_arrow(array)()
            except Exception as error:
                raise self._error(error, index, value) from (
                    None if isinstance(error, Mismatch | TooDeep) else error
                )
        count = len(self._parts)
        return partial(self._commit, trial._parts[count:], trial.nbytes, trial.type, trial._parts[:count])

    def _commit_dense(self, buffer: DenseBuffer, rows: int, type_: pa.DataType) -> None:
        if buffer is not self._buffer:
            self._seal()
            self._buffer, self.type = buffer, type_
        buffer.rows += rows
        self.nbytes += rows * buffer.row_bytes

    def _commit(self, parts: list[Part], nbytes: int, type_: pa.DataType, earlier: list[Part] | None) -> None:
        if isinstance(type_, PickledType) and not isinstance(self.type, PickledType):
            warn_of_pickling(self.name, _IRREGULAR)
        if earlier is not None:
            self._parts = earlier
        self._seal()
        self._parts += parts
        self.nbytes += nbytes
        self.type = type_

    def _seal(self) -> None:
        if self._buffer is not None:
            self._parts.append(self._buffer.filled())
            self._buffer = None

    def _error(self, cause: Exception, index: int, value: object = None) -> SampleError:
        if isinstance(cause, Mismatch):
            problem = (
                f"has {cause.found} in column {self.name!r}{cause.path}, but other samples have "
                f"{cause.expected}. A column has one dtype and one rank: make the dataset return the same "
                "for every sample."
            )
            if images := [leaf for leaf in leaves(value) if is_image_class(type(leaf))]:
                problem += f' This image has the mode {images[0].mode}: call .convert("RGB") on each.'
        elif isinstance(cause, TooDeep):
            problem = (
                f"nests more than {MAX_DEPTH} levels deep in column {self.name!r}, or contains itself. "
                "Flatten the value, or return it as JSON text."
            )
        else:
            problem = (
                f"has a value in column {self.name!r} that could not be stored ({type(cause).__name__}: "
                f"{cause}). Return tensors, numbers, text, or objects that can be pickled."
            )
        kind = SampleError if isinstance(cause, Mismatch) else UnstorableError
        return kind(f"sample {index} {problem}", int(index))


def encode_column(name: str, values: Sequence[Any], indices: Indices | None = None) -> Part:
    """A whole column at once. A SampleError names a row by `indices`, or else by its position."""
    column = Column(name, pa.null())
    if len(values):
        column.prepare(values, range(len(values)) if indices is None else indices, len(values))()
    return column.finish()


def _size(array: pa.Array) -> int:
    """Bytes of the values alone, so that it does not matter how they were cut into runs."""
    type_, present = array.type, len(array) - array.null_count
    if not present:
        return 0
    if isinstance(type_, TensorType):
        return (
            len(array.storage.flatten()[0].flatten())
            * type_.dtype.itemsize
            // (1 + (type_.dtype.kind == "c"))
        )
    if isinstance(type_, PickledType):
        return _size(array.storage)
    if is_list(type_):
        return 4 * present + _size(array.flatten())
    if pa.types.is_struct(type_):
        return present + sum(map(_size, array.flatten()))
    if hasattr(array, "total_values_length"):
        return 4 * present + array.total_values_length
    if pa.types.is_string(type_) or pa.types.is_large_string(type_):
        return _size(array.view(pa.binary() if pa.types.is_string(type_) else pa.large_binary()))
    return present * max(1, type_.bit_width // 8)
