"""What the jobs share: their flags, a checked and timed pass, and the result file."""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.fs
import ray

import ray_torchsource as rts
from release_tests.namespaces import HEAD

Result = dict[str, Any]
Check = Callable[[dict[str, Any]], bool]


def flags(description: str | None, *, rows: int, passes: int | None = 3) -> argparse.ArgumentParser:
    """The defaults suit a real cluster. `python -m release_tests` passes smaller ones."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rows", type=int, default=rows, help="rows in a pass")
    if passes is not None:
        parser.add_argument("--passes", type=int, default=passes, help="timed passes; the median counts")
    parser.add_argument("--out", help="a path or URI for the JSON result, which is printed too")
    return parser


def cluster_cpus() -> int:
    return int(ray.cluster_resources().get("CPU", 0))


def cluster_gpus() -> int:
    gpus = int(ray.cluster_resources().get("GPU", 0))
    if not gpus:
        raise SystemExit("This job needs a node with a GPU, and this cluster has none.")
    return gpus


def check_each_once(indices: np.ndarray, rows: int) -> None:
    if not np.array_equal(np.sort(indices), np.arange(rows)):
        distinct = len(np.unique(indices))
        raise AssertionError(f"Wanted {rows} rows once each, but got {len(indices)}, {distinct} distinct.")


def steady_rate(times: Sequence[float], counts: Sequence[int]) -> float | None:
    """Rows a second, where `counts[i]` rows came at `times[i]`. None if they came all at once.

    It counts from the middle, when every worker runs, to 90%, before the first one runs out of work.
    """
    arrived = np.cumsum(counts)
    early, late = np.interp([0.5 * arrived[-1], 0.9 * arrived[-1]], arrived, times)
    if late == early:
        return None
    return float(0.4 * arrived[-1] / (late - early))


def consume(ds: ray.data.Dataset, rows: int, check: Check) -> Result:
    """Times one pass, and raises unless each row came once and passed the check."""
    indices, times, size = [], [], 0
    start = time.perf_counter()
    for batch in rts.iter_torch_batches(ds, batch_size=256, device="cpu"):
        times.append(time.perf_counter() - start)
        if not check(batch):
            raise AssertionError(f"The batch from index {batch['index'][0]} holds wrong values.")
        # A copy, since a view would keep the whole block alive.
        indices.append(batch["index"].numpy().copy())
        size += sum(column.nbytes for column in batch.values())
    seconds = time.perf_counter() - start
    check_each_once(np.concatenate([np.arange(0), *indices]), rows)
    steady = steady_rate(times, list(map(len, indices))) or rows / seconds
    return {
        "seconds": seconds,
        "first_batch_seconds": times[0],
        "steady_rows_per_second": steady,
        "bytes": size,
    }


def time_passes(ds: ray.data.Dataset, options: argparse.Namespace, check: Check) -> Result:
    passes = [consume(ds, options.rows, check) for _ in range(options.passes)]
    seconds = statistics.median(one["seconds"] for one in passes)
    return {
        "rows": options.rows,
        "seconds": seconds,
        "rows_per_second": options.rows / seconds,
        "bytes_per_second": passes[0]["bytes"] / seconds,
        "passes": passes,
    }


def time_read(factory_of: Callable[[int], Callable], options: argparse.Namespace, check: Check) -> Result:
    """Times reads, with the default options, of the dataset that `factory_of(rows)()` builds."""
    # A new worker spends seconds importing torch, which a long job pays once and a short pass would not hide.
    tasks = 2 * cluster_cpus()
    warm_up = rts.from_torch(factory_of(8 * tasks), index_column="index", override_num_blocks=tasks)
    consume(warm_up, 8 * tasks, check)
    start = time.perf_counter()
    ds = rts.from_torch(factory_of(options.rows), index_column="index")
    planning = time.perf_counter() - start
    return {**time_passes(ds, options, check), "planning_seconds": planning}


def publish(job: str, figures: Result, out: str | None, simulated: Sequence[str] = ()) -> Result:
    """Adds what the job ran on, and what of that was not real, and writes it all as JSON."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    machines = len({node["NodeManagerAddress"] for node in nodes})
    shared = []
    if machines < len(nodes):
        shared = [f"{len(nodes)} Ray nodes share {machines} machine(s)"]
    elif any(node["NodeManagerAddress"] == HEAD for node in nodes):
        shared = ["the hosts share one machine's cores"]
    result = {
        "version": 1,
        "job": job,
        "nodes": sum("CPU" in node["Resources"] for node in nodes),
        "cpus": cluster_cpus(),
        "simulated": [*shared, *simulated],
        **figures,
    }
    if out:
        filesystem, path = pyarrow.fs.FileSystem.from_uri(out if "://" in out else Path(out).resolve())
        with filesystem.open_output_stream(path) as file:
            file.write(json.dumps(result, indent=2).encode())
    return result


def submit(run: Callable[[argparse.Namespace], Result], parser: argparse.ArgumentParser) -> None:
    """Runs a job on the cluster that `ray job submit` started it on."""
    options = parser.parse_args()
    ray.init(address="auto")
    print(json.dumps(run(options)))
