"""Tables in memory: Arrow's, and the frames of pandas and Polars. It imports neither of those two."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ray_torchsource._columns.pickling import pickle_values
from ray_torchsource._columns.schema import plain
from ray_torchsource._core.checks import is_instance
from ray_torchsource._datasets.tables.dataset import Table

# Arrow's text and lists may hold 2 GiB in one array, so a table is never joined into one.
_BLOCK_ROWS = 2**20


class HeldBlocks:
    """The blocks of an Arrow table.

    Args:
        table: The rows.
        convert: Turns each array into the one whose values the samples get.
    """

    def __init__(self, table: pa.Table, convert: Callable[[pa.Array], pa.Array] | None = None) -> None:
        self.names = table.column_names
        _check_names(self.names)
        self._blocks = []
        self.lengths = []
        for batch in table.to_batches(_BLOCK_ROWS):
            arrays = map(_plain if convert is None else convert, batch.columns)
            self._blocks.append(dict(zip(self.names, arrays, strict=True)))
            self.lengths.append(len(batch))

    def __getstate__(self) -> dict[str, Any]:
        blocks = [{name: _compact(array) for name, array in block.items()} for block in self._blocks]
        return vars(self) | {"_blocks": blocks}

    def read(self, number: int, names: Sequence[str]) -> list[pa.Array]:
        return [self._blocks[number][name] for name in names]

    def has_nulls(self, name: str) -> bool:
        return any(block[name].null_count for block in self._blocks)


def _check_names(names: Sequence[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(f"{count} columns of the table are named {name!r}. Rename all but one.")


def _plain(array: pa.Array) -> pa.Array:
    """In the layout that decodes fastest."""
    if pa.types.is_dictionary(array.type):
        array = _plain(array.dictionary).take(array.indices)
    kind = plain(array.type)
    return array if kind == array.type else array.cast(kind)


def _compact(array: pa.Array) -> pa.Array:
    """A slice would be pickled with all that it was cut from."""
    if array.get_total_buffer_size() > 2 * array.nbytes:
        return pa.concat_arrays([array])
    return array


def frame_as_dataset(data: Any) -> Any:
    """The rows of a frame or an Arrow table, as a dataset. Anything else is returned as it is."""
    if isinstance(data, pa.Table | pa.RecordBatch):
        table = pa.table(data)
    elif is_instance(data, "pandas", "DataFrame"):
        table = _from_pandas(data)
    elif is_instance(data, "polars", "DataFrame"):
        table = pa.table([_polars_column(series) for series in data.get_columns()], data.columns)
    elif is_instance(data, "polars", "LazyFrame"):
        raise TypeError(
            "A LazyFrame has no rows yet. Pass its collect(), or the file that sink_parquet writes."
        )
    else:
        return data
    if len(data) and not table.num_columns:
        raise ValueError(f"The table has {len(data):,} rows, but no columns. Select one or more.")
    return Table(HeldBlocks(table))


def _from_pandas(frame: Any) -> pa.Table:
    """The levels of its index that have a name become columns, as `reset_index` makes them."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    columns = [(name, frame.index.get_level_values(name)) for name in levels]
    columns += frame.items()
    return pa.table([_pandas_column(series) for _, series in columns], [str(name) for name, _ in columns])


def _pandas_column(series: Any) -> pa.Array | pa.ChunkedArray:
    """Objects other than text, such as arrays, lists and images, are pickled. So they stay what they are."""
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biuf":
        return pa.array(series.to_numpy())  # A NaN among floats stays one.
    try:
        if series.dtype != object:
            array = pa.array(series)
            if not isinstance(array.type, pa.ExtensionType):  # Those of periods and intervals are not.
                return array
        elif set(map(type, series.dropna())) <= {str}:
            return pa.array(series, pa.large_string())
    except (pa.ArrowException, TypeError, UnicodeError):
        pass
    return pickle_values(series.tolist())


def _polars_column(series: Any) -> pa.Array:
    if series.dtype.is_object():  # Arrow would get their addresses.
        return pickle_values(series.to_list())
    return series.to_arrow()
