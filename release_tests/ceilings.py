"""Measures the two parts of a read that do not grow with the cluster: the driver, and one consumer.

The driver handles each task and each block but none of the data, on one core since it is Python. So
its ceiling is counted per second of its own CPU time, which needs no cluster large enough to reach it.
The consumer is timed by the clock, on blocks that lie ready on the workers' nodes.
"""

import argparse
import statistics
import time
from functools import partial

import ray
import torch
from torch.utils.data import TensorDataset

import ray_torchsource as rts
from ray_torchsource._ray.read.sizing import BLOCK_SECONDS
from release_tests import job

FLAGS = job.flags(__doc__, rows=8_000_000)
FLAGS.add_argument("--image-rows", type=int, default=20_000, help="like --rows, for the large rows")
FLAGS.add_argument("--blocks", type=int, default=2000, help="blocks that the driver is timed on")

ROW_BYTES = {"small": 64, "image": 3 * 224 * 224}


def costless(rows: int, width: int) -> TensorDataset:
    return TensorDataset((torch.arange(rows) % 251).to(torch.uint8)[:, None].expand(rows, width))


def read(rows: int, width: int, **options: int) -> ray.data.Dataset:
    return rts.from_torch(partial(costless, rows, width), column_names=["x"], index_column="index", **options)


def is_right(batch: dict[str, torch.Tensor]) -> bool:
    return int(batch["x"][-1, -1]) == int(batch["index"][-1]) % 251


def blocks_per_driver_second(ds: ray.data.Dataset, rows: int, blocks: int) -> float:
    start = time.process_time()
    sizes = [block.num_rows for bundle in ds.iter_internal_ref_bundles() for block in bundle.metadata]
    seconds = time.process_time() - start
    if sum(sizes) != rows or len(sizes) < blocks / 2:
        raise AssertionError(f"Wanted {rows} rows in {blocks} blocks, but got {sum(sizes)} in {len(sizes)}.")
    return len(sizes) / seconds


def driver(blocks: int) -> job.Result:
    """Tasks of one tiny block each, then few tasks of many tiny blocks."""
    tasks = max(blocks // 10, 1)
    # Ray cuts a read's blocks only where a stage follows it.
    many_blocks = read(blocks * 16, 1024, override_num_blocks=job.cluster_cpus()).map_batches(
        lambda batch: batch, batch_size=16, batch_format="pyarrow"
    )
    many_blocks.context.target_max_block_size = 16 * 1024
    return {
        "tasks_per_second": blocks_per_driver_second(read(tasks, 1, override_num_blocks=tasks), tasks, tasks),
        "blocks_per_second": blocks_per_driver_second(many_blocks, blocks * 16, blocks),
    }


def ceilings(rows: int, width: int, passes: int, blocks_per_second: float) -> job.Result:
    ds = read(rows, width)
    # Anew for each pass, or the blocks would already be on the consumer's node.
    timed = [job.consume(ds.materialize(), rows, is_right) for _ in range(passes)]
    row_bytes = timed[0]["bytes"] / rows
    block_rows = max(block.num_rows for bundle in ds.iter_internal_ref_bundles() for block in bundle.metadata)
    rates = {
        "driver": blocks_per_second * block_rows,
        "consumer": rows / statistics.median(one["seconds"] for one in timed),
    }
    return {
        "row_bytes": row_bytes,
        "block_rows": block_rows,
        **{part: {"rows_per_second": r, "bytes_per_second": r * row_bytes} for part, r in rates.items()},
    }


def run(options: argparse.Namespace) -> job.Result:
    tasks = 2 * job.cluster_cpus()
    job.consume(read(tasks, 1, override_num_blocks=tasks), tasks, is_right)  # Starts the workers.
    figures = {"driver": driver(options.blocks)}
    # However slow its samples are, each CPU hands the driver a block this often.
    figures["driver"]["cpus"] = figures["driver"]["blocks_per_second"] * BLOCK_SECONDS
    for name, rows in {"small": options.rows, "image": options.image_rows}.items():
        figures[name] = ceilings(
            rows, ROW_BYTES[name], options.passes, figures["driver"]["blocks_per_second"]
        )
    return job.publish("ceilings", figures, options.out)


if __name__ == "__main__":
    job.submit(run, FLAGS)
