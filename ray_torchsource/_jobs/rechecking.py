"""The second line against mixing two models: one finished batch is made again, and compared.

That sees what the identity cannot, such as another version of a library or an edited file.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from ray_torchsource._jobs.pieces import Recheck
from ray_torchsource._store.comparing import Flags, equal_cells
from ray_torchsource._store.folder import Folder
from ray_torchsource._store.keys import Indices
from ray_torchsource._store.stamps import StampKind, kinds_of


def equal_to_stored(folder: Folder, numbers: Indices, made: pa.Table, tolerance: float) -> dict[str, Flags]:
    """For each column of `made`, which of its rows equal the finished rows with these numbers."""
    equal: dict[str, Flags] = {}
    for rows, stored in folder.finished.rows(numbers):
        for name, flags in equal_cells(stored, made.take(rows), tolerance).items():
            equal.setdefault(name, np.ones(len(numbers), bool))[rows] = flags
    return equal


def check_batch(
    folder: Folder, recheck: Recheck, tolerance: float, again: Callable[[], Recheck | None]
) -> bool:
    """Refuses the job if the batch gives other rows than it did. Returns whether anything was compared.

    A column that differs is made once more, by `again`. If it differs from that too, as a time of day or an
    output of a model with state does, it shows nothing.
    """
    if recheck.made is None:
        return False
    tolerance = max(tolerance, folder.record.tolerance)
    equal = equal_to_stored(folder, recheck.numbers, recheck.made, tolerance)
    differing = [name for name, flags in equal.items() if not flags.all()]
    if not differing:
        return True
    second = None if recheck.has_drawn else again()
    if second is None or second.made is None:
        return False
    steady = equal_cells(second.made, recheck.made, tolerance)
    has_digests = kinds_of(recheck.entries.stamps)[0] == StampKind.DIGEST
    for name in differing:
        if steady[name].all():
            key = recheck.entries.keys[int(np.argmin(equal[name]))].as_py()  # type: ignore[index]
            raise folder.refusal(
                f"holds other rows than this call gives: {name!r} differs for keys such as {key!r}, though "
                "their stamps are the same. A helper, a library or a file that the job uses has changed, or "
                "a sample has changed without its stamp",
                "" if has_digests else "If none has, pass verify=False, which skips this check.",
            )
    return len(differing) < len(equal)
