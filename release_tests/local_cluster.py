"""Several Ray nodes on this machine."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import ray
from ray.cluster_utils import Cluster


@contextmanager
def local_cluster() -> Iterator[Callable[[int], None]]:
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
            _system_config={"health_check_failure_threshold": 60, "worker_niceness": 0},
        )
        ray.init(address=cluster.address)
        ray.data.DataContext.get_current().enable_progress_bars = False
        logging.getLogger("ray.data").setLevel(logging.WARNING)

        def grow(nodes: int) -> None:
            while len(cluster.worker_nodes) < nodes:
                cluster.add_node(num_cpus=1, num_gpus=1, object_store_memory=2**30)

        yield grow
    finally:
        ray.shutdown()
        cluster.shutdown()
