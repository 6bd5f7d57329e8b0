"""The second line against mixing two models: one finished batch is made again, and compared.

That sees what the identity cannot, such as another version of a library or an edited file.
"""

import time
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ray_torchsource._jobs.segments import Recheck
from ray_torchsource._store.comparing import Flags, equal_cells
from ray_torchsource._store.folder import Folder
from ray_torchsource._store.keys import Indices

_SECONDS_SINCE_1970 = 10**9


def equal_to_stored(
    folder: Folder, numbers: Indices, chunks: Indices | None, made: pa.Table, tolerance: float
) -> dict[str, Flags]:
    """For each column of `made`, which of its rows equal those of `folder.finished.rows(numbers, chunks)`."""
    equal: dict[str, Flags] = {}
    for rows, stored in folder.finished.rows(numbers, chunks):
        for name, flags in equal_cells(stored, made.take(rows), tolerance).items():
            equal.setdefault(name, np.ones(len(numbers), bool))[rows] = flags
    return equal


def check_batch(
    folder: Folder, recheck: Recheck, tolerance: float, again: Callable[[], Recheck | None]
) -> bool:
    """Refuses the job if the batch gives other rows than it did. Returns whether anything was compared.

    A column that differs is made once more, by `again`. If it differs from that too, as an output of a model
    with state does, it shows nothing. Nor does a date.
    """
    if recheck.made is None:
        return False
    made = recheck.made.drop_columns(
        [name for name in recheck.made.column_names if _is_dates(recheck.made[name])]
    )
    tolerance = max(tolerance, folder.record.tolerance)
    equal = equal_to_stored(folder, recheck.numbers, recheck.chunks, made, tolerance)
    differing = [name for name, flags in equal.items() if not flags.all()]
    if differing and not recheck.may_differ:
        for name in _steady_among(made.select(differing), tolerance, again):
            key = recheck.entries.keys[int(np.argmin(equal[name]))].as_py()  # type: ignore[index]
            folder.drop_unchecked_parts()
            raise folder.refusal(
                f"holds other rows than this call gives: {name!r} differs for keys such as {key!r}, though "
                "their stamps are the same. A helper, a library or a file that the job uses has changed, or "
                "a sample has changed without its stamp",
                "If none has, pass verify=False, which skips this check.",
            )
    return len(differing) < len(equal)


def _is_dates(column: pa.ChunkedArray) -> bool:
    """Such as the day on which a row was scored."""
    if column.type == pa.string():
        return bool(pc.all(pc.match_substring_regex(column, r"^\d{4}-\d\d-\d\d")).as_py())
    return pa.types.is_temporal(column.type)


def _steady_among(made: pa.Table, tolerance: float, again: Callable[[], Recheck | None]) -> list[str]:
    """The columns that come out the same when they are made once more."""
    # A clock's numbers are as large as these, and so lie within any tolerance of each other.
    clocks = [field.name for field in made.schema if field.type in (pa.int64(), pa.float64())]
    clocks = [name for name in clocks if (pc.min(made[name]).as_py() or 0) > _SECONDS_SINCE_1970]
    if clocks:
        time.sleep(1)
    second = again()
    if second is None or second.made is None:
        return made.column_names
    steady = equal_cells(second.made, made, tolerance) | equal_cells(second.made, made.select(clocks), 0)
    return [name for name, flags in steady.items() if flags.all()]
