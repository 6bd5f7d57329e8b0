"""Whether rows that were made again equal the stored ones, but for rounding."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ray_torchsource._columns.decode import LISTS
from ray_torchsource._columns.schema import SchemaError, common_schema, conformed
from ray_torchsource._columns.types import offsets_of
from ray_torchsource._reading.sameness.column_digests import LOCATION_FIELDS

Flags = NDArray[np.bool_]


def equal_cells(stored: pa.Table, made: pa.Table, tolerance: float) -> dict[str, Flags]:
    """For each column of `made`, which rows are equal. `tolerance` is a share of the column's largest."""
    equal = {}
    for name in made.column_names:
        if name in LOCATION_FIELDS:
            continue
        pair = stored.select([name] if name in stored.column_names else []), made.select([name])
        try:
            schema = common_schema(table.schema for table in pair)
            old, new = (conformed(table, schema)[name].combine_chunks() for table in pair)
        except SchemaError:
            equal[name] = np.zeros(made.num_rows, bool)
        else:
            equal[name] = _equal(old, new, tolerance)
    return equal


def _equal(old: pa.Array, new: pa.Array, tolerance: float) -> Flags:
    has_old = np.asarray(old.is_valid())
    has_new = np.asarray(new.is_valid())
    equal = has_old == has_new
    both = np.flatnonzero(has_old & has_new)
    if len(both) == len(equal):
        return _equal_values(old, new, tolerance) if len(both) else equal
    if len(both):
        equal[both] = _equal_values(old.take(both), new.take(both), tolerance)
    return equal


def _equal_values(old: pa.Array, new: pa.Array, tolerance: float) -> Flags:
    """Of two arrays of one type, with no nulls."""
    kind = old.type
    if pa.types.is_struct(kind):
        fields = zip(old.flatten(), new.flatten(), strict=True)
        return np.all([np.ones(len(old), bool), *(_equal(*pair, tolerance) for pair in fields)], axis=0)
    if isinstance(kind, LISTS) and not pa.types.is_map(kind):
        return _equal_lists(old, new, tolerance)
    if pa.types.is_floating(kind):
        before = np.asarray(old, np.float64)
        largest = np.abs(before[np.isfinite(before)]).max(initial=0)
        return np.isclose(np.asarray(new, np.float64), before, 0, tolerance * largest, equal_nan=True)
    if kind.num_fields:
        return np.array([a == b for a, b in zip(old.to_pylist(), new.to_pylist(), strict=True)])
    return pc.equal(old, new).to_numpy(zero_copy_only=False, writable=True)


def _equal_lists(old: pa.Array, new: pa.Array, tolerance: float) -> Flags:
    lengths = np.diff(offsets_of(old))
    equal = lengths == np.diff(offsets_of(new))
    alike = np.flatnonzero(equal)
    if len(alike) < len(equal):
        old, new = old.take(alike), new.take(alike)
    differing = np.flatnonzero(~_equal(old.flatten(), new.flatten(), tolerance))
    equal[alike[np.searchsorted(np.cumsum(lengths[alike]), differing, side="right")]] = False
    return equal
