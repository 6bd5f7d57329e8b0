"""Running a read on Ray, into a folder of Parquet files."""

import contextlib
import itertools
import sys
import time
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    import pyarrow as pa

    from ray_torchsource._ray.compat import Dataset
    from ray_torchsource._ray.monitor.monitor import Monitor


def run(
    source: Any, read: dict[str, Any], out: str, score: "Callable[[Dataset, Monitor], Dataset] | None" = None
) -> tuple[str, dict[str, Any]]:
    """`read` holds from_torch's options, and `limit`. Returns the result as text and as fields."""
    from ray_torchsource._core.storage import redact
    from ray_torchsource._jobs.folder import new_folder, write_parquet
    from ray_torchsource._ray.session import ray_for_a_command

    with new_folder(out) as folder, ray_for_a_command() as is_ours:
        from ray_torchsource._ray.compat import be_quiet, known_count
        from ray_torchsource._ray.monitor.monitor import Monitor
        from ray_torchsource._ray.read.from_torch import from_torch

        if is_ours:
            be_quiet()
        started, monitor, limit = time.perf_counter(), Monitor(), read.pop("limit")
        ds = from_torch(source, **read, monitor=monitor)
        total = known_count(ds)
        if limit:
            ds, total = ds.limit(limit), min(limit, limit if total is None else total)
        ds = score(ds, monitor) if score else ds
        with contextlib.closing(_with_progress(ds, total)) as tables:
            rows, files = write_parquet(tables, folder)
        report, seconds = monitor.report(), time.perf_counter() - started
    out = redact(out)
    return (
        f"Wrote {rows:,} rows in {files:,} file(s) to {out} in {seconds:,.1f} s."
        + f"\n\n{report}" * (rows > 0),
        {"out": out, "rows": rows, "files": files, "seconds": seconds, "report": report.to_dict()},
    )


def _with_progress(ds: "Dataset", total: int | None) -> "Generator[pa.Table, None, None]":
    with click.progressbar(itertools.count(), total, "Rows", show_pos=True, file=sys.stderr) as bar:
        for table in ds.iter_batches(batch_size=None, batch_format="pyarrow"):
            bar.update(table.num_rows)
            yield table
