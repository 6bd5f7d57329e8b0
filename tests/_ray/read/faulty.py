"""Reads that meet a fault after some of a task's blocks have gone out.

As a script, it runs them all at once on a local cluster of its own, and removes a node under them.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import ray
from ray.cluster_utils import Cluster

import ray_torchsource as rts
from tests._ray.read.datasets import Calls, cropped, first_time, wait_for

KINDS = ["ordered", "shuffled", "cropped", "sharded stream"]
LENGTH = 600


def faulty_read(kind, fault):
    """Calls `fault` in each task, 200 samples in."""

    def sample(index, made):
        if armed():
            made.append(index)
            if len(made) == 200:
                fault()
        return cropped(index) if kind == "cropped" else {"i": index}

    def armed():
        return ray.data.DataContext.get_current().get_config("armed")

    def stream(shard_index, num_shards):
        made = []
        return (sample(index, made) for index in range(shard_index, LENGTH, num_shards))

    def by_index():
        made = []
        return Calls(LENGTH, lambda index: sample(index, made))

    source = rts.TorchDatasource(stream if "stream" in kind else by_index, shuffle=kind == "shuffled")
    # Blocks of about 20 rows, which Ray then cuts again by bytes.
    source._plan = replace(source._prepare(), seconds_per_row=1 / 20)
    data = ray.data.read_datasource(source, override_num_blocks=2)
    data.context.target_max_block_size = 9000 if kind == "cropped" else 100
    data.context.set_config("armed", True)
    return data


def main(folder):
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    doomed = cluster.add_node(num_cpus=len(KINDS))
    ray.init(address=cluster.address)
    ray.data.DataContext.get_current().enable_progress_bars = False

    def stall(kind):
        if first_time(folder / kind):
            time.sleep(600)

    def read(data):
        return sorted(row["i"] for row in data.take_all())

    try:
        reads = [faulty_read(kind, lambda kind=kind: stall(kind)) for kind in KINDS]
        with ThreadPoolExecutor(len(KINDS)) as pool:
            results = pool.map(read, reads)
            wait_for(lambda: all((folder / kind).exists() for kind in KINDS))
            cluster.remove_node(doomed)
            cluster.add_node(num_cpus=2)
            (folder / "rows.json").write_text(json.dumps(dict(zip(KINDS, results, strict=True))))
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
