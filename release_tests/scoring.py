"""Scores with `predict` and its default arguments, on every GPU, with a model that waits.

The model notes in each row where and when it was scored. The figure is the steady rate of those times.
"""

import argparse
import time
import uuid
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow.fs
import pyarrow.parquet

import ray_torchsource as rts
from release_tests import job
from release_tests.workload import WIDTH, Numbers, WaitingModel

FLAGS = job.flags(__doc__, rows=100_000, passes=None)  # For each GPU.
FLAGS.add_argument("--uri", required=True, help="s3://BUCKET/PREFIX, under which it makes a new folder")
FLAGS.add_argument("--model-milliseconds", type=float, default=5, help="a wait per row, in the model")
WAITS = "a sleep stands in for the model's work"


@dataclass(frozen=True)
class Scored:
    """How many rows each host scored, and when each row was, in order of time."""

    rows_by_host: dict[str, int]
    times: np.ndarray


def new_folder(uri: str, name: str) -> str:
    """A URI below `uri`, with the same query."""
    path, mark, query = uri.partition("?")
    return f"{path.rstrip('/')}/{name}-{uuid.uuid4().hex}{mark}{query}"


def checked(out: str, rows: int) -> Scored:
    """Raises unless the folder is complete, and its files hold each key once, with the right value."""
    # PyArrow alone reads it, since `Result` would hide a key that is there twice.
    filesystem, path = pyarrow.fs.FileSystem.from_uri(out)
    if not filesystem.get_file_info(f"{path}/_SUCCESS").is_file:
        raise AssertionError(f"{path} has no _SUCCESS.")
    table = pyarrow.parquet.read_table(path, filesystem=filesystem)
    keys = np.array([int(key) for key in table["key"].to_pylist()])
    job.check_each_once(keys, rows)
    wrong = keys[table["total"].to_numpy() != WIDTH * keys]
    if len(wrong):
        raise AssertionError(f"{len(wrong)} rows hold wrong values, such as that of key {wrong[0]}.")
    origins = [origin.split() for origin in table["origin"].to_pylist()]
    rows_by_host = Counter(host for host, _ in origins)
    return Scored(dict(sorted(rows_by_host.items())), np.sort([float(moment) for _, moment in origins]))


def figures(scored: Scored, started: float, ended: float) -> job.Result:
    """For a job that ran between those two readings of `time.time()`."""
    rows = len(scored.times)
    return {
        "rows": rows,
        "rows_per_second": job.steady_rate(scored.times, np.ones(rows)),
        "start_seconds": scored.times[0] - started,
        "seconds": ended - started,
        "rows_by_host": scored.rows_by_host,
    }


def run(options: argparse.Namespace) -> job.Result:
    rows = options.rows * job.cluster_gpus()
    out = new_folder(options.uri, "scoring")
    started = time.time()
    rts.predict(WaitingModel(options.model_milliseconds / 1000), Numbers(rows), out)
    ended = time.time()
    return job.publish("scoring", figures(checked(out, rows), started, ended), options.out, [WAITS])


if __name__ == "__main__":
    job.submit(run, FLAGS)
