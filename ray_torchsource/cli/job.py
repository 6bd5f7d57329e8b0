"""Running a read on Ray, into a folder of Parquet files."""

import contextlib
import itertools
import logging
import os
import sys
import time
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import click

from ray_torchsource.cli.console import Result

if TYPE_CHECKING:
    import pyarrow as pa
    from ray.data import Dataset

    from ray_torchsource.monitor import Monitor


def run(
    source: Any, read: dict[str, Any], out: str, score: "Callable[[Dataset, Monitor], Dataset] | None" = None
) -> Result:
    """`read` holds from_torch's options, and `limit`."""
    from ray_torchsource.cli.output import new_folder, write_parquet

    with new_folder(out) as folder, _ray():
        from ray_torchsource._ray_compat import known_count
        from ray_torchsource.monitor import Monitor
        from ray_torchsource.source import from_torch

        started, monitor, limit = time.perf_counter(), Monitor(), read.pop("limit")
        ds = from_torch(source, **read, monitor=monitor)
        total = known_count(ds)
        if limit:
            ds, total = ds.limit(limit), min(limit, limit if total is None else total)
        ds = score(ds, monitor) if score else ds
        with contextlib.closing(_with_progress(ds, total)) as tables:
            rows, files = write_parquet(tables, folder)
        report, seconds = monitor.report(), time.perf_counter() - started
    return Result(
        f"Wrote {rows:,} rows in {files:,} file(s) to {out} in {seconds:,.1f} s."
        + f"\n\n{report}" * (rows > 0),
        {"out": out, "rows": rows, "files": files, "seconds": seconds, "report": report.to_dict()},
    )


def _with_progress(ds: "Dataset", total: int | None) -> "Generator[pa.Table, None, None]":
    with click.progressbar(itertools.count(), total, "Rows", show_pos=True, file=sys.stderr) as bar:
        for table in ds.iter_batches(batch_size=None, batch_format="pyarrow"):
            bar.update(table.num_rows)
            yield table


@contextlib.contextmanager
def _ray() -> Iterator[None]:
    """Joins the cluster that RAY_ADDRESS names, or starts a local Ray, and keeps it to warnings."""
    import ray
    import ray.data

    if ray.is_initialized():
        yield
        return
    # With no address, Ray would join whichever cluster last ran on this machine.
    ray.init(os.environ.get("RAY_ADDRESS") or "local", include_dashboard=False, logging_level=logging.WARNING)
    try:
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        for handler in logging.getLogger("ray.data").handlers:
            if handler.name == "console":
                # Its errors are tracebacks of the exception that the command then reports.
                handler.addFilter(lambda record: record.levelno == logging.WARNING and not record.exc_info)
        yield
    finally:
        # Now, since Ray relays its workers' output to stdout until it stops.
        ray.shutdown()
