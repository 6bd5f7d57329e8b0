"""A table as a job's data: a frame, an earlier job's `Result`, or the path of files."""

import os
from typing import Any

from ray_torchsource._columns.stored import from_stored
from ray_torchsource._core.storage import Located, StrPath, locate
from ray_torchsource._datasets.parquet.dataset import ParquetDataset
from ray_torchsource._datasets.tables.dataset import Table
from ray_torchsource._datasets.tables.frames import HeldBlocks, frame_as_dataset
from ray_torchsource._datasets.tables.paths import open_table
from ray_torchsource._jobs.result import Result
from ray_torchsource._reading.options import ReadOptions
from ray_torchsource._store.place import Place


def table_as_dataset(data: Any, options: ReadOptions) -> Any:
    """A dataset of the rows' dicts if `data` is a table. Anything else is returned as it is."""
    if isinstance(data, str | os.PathLike):
        return open_table(data, max_errors=options.max_errors, shuffle=options.shuffle)
    if isinstance(data, Result):
        return _rows_of(data)
    return frame_as_dataset(data)


def check_is_not_read(data: Any, out: StrPath | None) -> None:
    """Refuses to write into a folder whose parts are the data, since the job would remove them unread."""
    if out is None or not isinstance(data, ParquetDataset):
        return
    filesystem, folder = locate(out)
    if data._store.has_files_in(filesystem, folder):
        raise ValueError(f"{folder} holds the data, so it cannot be the job's folder too. Name a new folder.")


def _rows_of(result: Result) -> Table | ParquetDataset:
    place = vars(result)["_rows"]
    if isinstance(place, Place) and result.rows:
        return ParquetDataset(Located(place.filesystem, place.path))
    return Table(HeldBlocks(result.to_arrow(), from_stored))
