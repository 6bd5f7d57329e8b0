"""Categorical columns, which Arrow stores as codes into a dictionary of categories."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ray_torchsource._columns.decode import decode
from ray_torchsource._ray.blocks.ray_types import object_array, to_plain

# pandas' code for a row that has no value.
NULL_CODE = -1


def is_categorical(column: pa.Array | pa.ChunkedArray | pa.Field) -> bool:
    return pa.types.is_dictionary(column.type)


def is_pandas_type(type_: pa.DataType) -> bool:
    """Whether only pandas can read these values, as with the intervals that `pd.cut` makes."""
    return isinstance(type_, pa.ExtensionType) and type_.extension_name.startswith("pandas.")


def codes_of(array: pa.DictionaryArray) -> np.ndarray:
    """Each row's position in the dictionary, or NULL_CODE."""
    return array.indices.cast(pa.int64()).fill_null(NULL_CODE).to_numpy()


def from_codes(
    codes: np.ndarray, dictionary: pa.Array, *, ordered: bool, index_type: pa.DataType
) -> pa.Array:
    """A categorical array. Its codes have `index_type`, unless that is too narrow for the dictionary."""
    if len(dictionary) > np.iinfo(index_type.to_pandas_dtype()).max:
        index_type = pa.int32()
    indices = pa.array(codes, mask=codes == NULL_CODE).cast(index_type)
    return pa.DictionaryArray.from_arrays(indices, dictionary, ordered=ordered)


def python_values(array: pa.Array) -> list[Any]:
    """The values of a dictionary, or of rows that were taken from one."""
    if not is_pandas_type(array.type):
        return decode(to_plain(array))
    # pandas would read a null interval as one from 0 to 0.
    values = iter(array.type.to_pandas_dtype().__from_arrow__(array.drop_null()))
    return [next(values) if is_valid else None for is_valid in array.is_valid().to_pylist()]


def without_categories(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The values of a categorical column, as an ordinary one."""
    return pa.chunked_array([chunk.dictionary_decode() for chunk in column.chunks], column.type.value_type)


def can_be_categories(type_: pa.DataType) -> bool:
    """Whether pandas can take such values as categories. Arrow also encodes lists, which have no hash."""
    return not pa.types.is_nested(type_)


def to_categorical(column: pa.ChunkedArray) -> pd.Categorical:
    """The column with all of its categories, used or not, in their order."""
    array = join_categoricals(column.chunks or [pa.nulls(0, column.type)])
    categories = _as_index(array.dictionary)
    codes = codes_of(array)
    if categories.hasnans or not categories.is_unique:
        # Arrow allows a null or a repeat in a dictionary, and pandas does not.
        positions, categories = categories.factorize()
        codes = _recoded(codes, positions)
    return pd.Categorical.from_codes(codes.copy(), categories, ordered=array.type.ordered)


def join_categoricals(arrays: Sequence[pa.DictionaryArray]) -> pa.DictionaryArray:
    """One array with the rows and the categories of all. Their dictionaries must have one type.

    It is ordered only if one of them has every category, in an order that the others agree with.
    """
    if len(arrays) == 1:
        return arrays[0]
    widest = max(arrays, key=lambda array: len(array.dictionary))
    dictionary = widest.dictionary
    ordered = all(array.type.ordered for array in arrays)
    codes = []
    for array in arrays:
        if array.dictionary.equals(widest.dictionary):
            codes.append(codes_of(array))
            continue
        positions, dictionary = locate(array.dictionary, dictionary)
        codes.append(_recoded(codes_of(array), positions))
        keeps_order = bool(np.all(np.diff(positions) > 0))
        ordered = ordered and keeps_order and len(dictionary) == len(widest.dictionary)
    return from_codes(np.concatenate(codes), dictionary, ordered=ordered, index_type=widest.type.index_type)


def locate(values: pa.Array, dictionary: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """The code of each value, and the dictionary with the values that it lacked added at its end."""
    known = {category: code for code, category in enumerate(python_values(dictionary))}
    codes = np.full(len(values), NULL_CODE)
    new_rows: list[int] = []
    for row, value in enumerate(python_values(values)):
        if pd.isna(value):
            continue
        if value not in known:
            known[value] = len(dictionary) + len(new_rows)
            new_rows.append(row)
        codes[row] = known[value]
    if new_rows:
        dictionary = pa.concat_arrays([dictionary, values.take(new_rows)])
    return codes, dictionary


def _recoded(codes: np.ndarray, positions: np.ndarray) -> np.ndarray:
    # NULL_CODE, as an index, picks the last element.
    return np.append(positions, NULL_CODE)[codes]


def _as_index(dictionary: pa.Array) -> pd.Index:
    if is_pandas_type(dictionary.type):
        return pd.Index(dictionary.type.to_pandas_dtype().__from_arrow__(dictionary))
    # Beside a null, Arrow would turn integers into floats.
    if dictionary.null_count or isinstance(dictionary.type, pa.BaseExtensionType):
        return pd.Index(object_array(python_values(dictionary)), dtype=object, tupleize_cols=False)
    return pd.Index(dictionary.to_pandas())
