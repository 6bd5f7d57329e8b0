"""Several Ray nodes on this machine."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import ray
from ray.cluster_utils import Cluster

from release_tests.steps import NODE_DISCOVERY_SECONDS


@contextmanager
def local_cluster(missed_health_checks: int = 60) -> Iterator[Callable[[int], Cluster]]:
    """Connects to a head without CPUs, and yields `grow(n)`, which brings the worker nodes up to n.

    Each worker node has one CPU and one logical GPU.
    """
    cluster = Cluster()
    try:
        cluster.add_node(
            num_cpus=0,
            num_gpus=0,
            object_store_memory=2**30,
            include_dashboard=False,
            # Nodes that share a few cores can be slow to answer, and must not be taken for dead.
            _system_config={"health_check_failure_threshold": missed_health_checks, "worker_niceness": 0},
        )
        ray.init(address=cluster.address)
        ray.data.DataContext.get_current().enable_progress_bars = False
        logging.getLogger("ray.data").setLevel(logging.WARNING)

        def grow(nodes: int) -> Cluster:
            is_growing = 0 < len(cluster.worker_nodes) < nodes
            while len(cluster.worker_nodes) < nodes:
                cluster.add_node(num_cpus=1, num_gpus=1, object_store_memory=2**30)
            if is_growing:
                time.sleep(NODE_DISCOVERY_SECONDS)
            return cluster

        yield grow
    finally:
        ray.shutdown()
        cluster.shutdown()
