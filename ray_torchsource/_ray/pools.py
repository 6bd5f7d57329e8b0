"""How many actors to start, so that the stages before them can still run."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import ray

from ray_torchsource._ray import compat

logger = logging.getLogger(__name__)

Resources = Mapping[str, float]
_SETTLING_SECONDS = 1


@dataclass(frozen=True)
class Pool:
    """`least` to `most` actors, `first` of them at the start, each with `cpus` and `gpus`."""

    least: int
    most: int | None
    cpus: float
    gpus: float
    first: int = 1


@dataclass(frozen=True)
class Cluster:
    nodes: Sequence[Resources]
    free: Resources
    # The driver started it, so no node will ever join.
    local: bool

    def total(self, resource: str) -> float:
        return sum(node.get(resource, 0) for node in self.nodes)


def current_cluster() -> Cluster:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return Cluster(nodes, _free_resources(), local=compat.started_by_this_process())


def _free_resources() -> Mapping[str, float]:
    """Ray goes on counting a task for a moment after it ends, and a read's planning has often just ended."""
    deadline, cpus = time.monotonic() + _SETTLING_SECONDS, ray.cluster_resources().get("CPU", 0)
    while (free := ray.available_resources()).get("CPU", 0) < cpus and time.monotonic() < deadline:
        time.sleep(0.02)
    return free


def fit_beside_its_input(asked: Pool, name: str) -> Pool:
    """A preprocessor's pool. Actors that hold every CPU would wait for ever for the tasks that feed them."""
    total = ray.cluster_resources() if asked.least > 1 or asked.gpus else {}
    least = int(max(1, min(asked.least, _count(total.get("CPU", 0) - 1, asked.cpus))))
    if least < asked.least:
        logger.warning("%s starts %d actors, not %d, to leave a CPU for its input.", name, least, asked.least)
    if least * asked.gpus > total.get("GPU", 0):
        logger.warning(
            "%s needs %g GPUs and the cluster has %g, so it will wait. Add GPUs or lower num_gpus.",
            name,
            least * asked.gpus,
            total.get("GPU", 0),
        )
    return replace(asked, least=least)


def size_pool(asked: Pool, cluster: Cluster, room: Resources) -> Pool:
    """Fits the pool to the cluster. `room` is what the job's other stages need to make progress.

    An actor keeps its resources while it waits for input, so a pool that takes that room waits forever.
    """
    _check_possible(asked, cluster, room)
    if not asked.cpus and not asked.gpus:
        # Nothing else would bound a pool of actors that ask for nothing.
        most = asked.most or max(asked.least, int(cluster.total("CPU")))
        return replace(asked, most=most, first=asked.least)

    pool = _without_cpus(asked, cluster) if _starves(asked.cpus, cluster, room.get("CPU", 0)) else asked
    by_cpus = _count(cluster.free.get("CPU", 0) - room.get("CPU", 0), pool.cpus)
    by_gpus = _count(cluster.free.get("GPU", 0) - room.get("GPU", 0), pool.gpus)
    if by_gpus < pool.least:
        logger.warning(
            "predict needs %g GPUs, but only %g are free now. Scoring waits until an actor has its share.",
            pool.least * pool.gpus + room.get("GPU", 0),
            cluster.free.get("GPU", 0),
        )
    least = int(max(1, min(pool.least, by_cpus, by_gpus if room.get("GPU") else math.inf)))
    if least < pool.least:
        logger.warning(
            "min_scoring_workers is lowered from %d to %d: more actors do not fit now beside the %g CPUs "
            "and %g GPUs that the job's other stages need.",
            pool.least,
            least,
            room.get("CPU", 0),
            room.get("GPU", 0),
        )
    first = int(max(least, min(by_cpus, by_gpus, pool.most or math.inf)))
    return replace(pool, least=least, first=first)


def _count(amount: float, each: float) -> float:
    # The tolerance keeps 0.3 / 0.1 from rounding down to 2.
    return max(0, math.floor(amount / each + 1e-6)) if each else math.inf


def _starves(cpus: float, cluster: Cluster, room: float) -> bool:
    """Whether even one actor would start, and then leave too little for the other stages."""
    return cpus > 0 and any(
        cpus <= amount < cpus + room for amount in (cluster.total("CPU"), cluster.free.get("CPU", 0))
    )


def _without_cpus(pool: Pool, cluster: Cluster) -> Pool:
    logger.warning(
        "A scoring actor with %g CPUs would leave none for the job's other stages, so it reserves no CPU "
        "and shares theirs.",
        pool.cpus,
    )
    most = int(min(_count(cluster.total("CPU"), pool.cpus), pool.most or math.inf))
    return replace(pool, cpus=0, least=min(pool.least, most), most=most)


def _check_possible(pool: Pool, cluster: Cluster, room: Resources) -> None:
    gpus = pool.least * pool.gpus + room.get("GPU", 0)
    if pool.gpus and gpus > cluster.total("GPU") + 1e-6:
        problem = (
            f"num_gpus_per_worker={pool.gpus:g} and min_scoring_workers={pool.least} make this job need "
            f"{gpus:g} GPUs, but the cluster has {cluster.total('GPU'):g}. "
            "Lower them, or leave num_gpus_per_worker out to score on CPUs."
        )
    elif not any(n.get("CPU", 0) >= pool.cpus and n.get("GPU", 0) >= pool.gpus for n in cluster.nodes):
        problem = (
            f"No node has the {pool.cpus:g} CPUs and {pool.gpus:g} GPUs that one scoring actor asks for. "
            "Lower num_cpus_per_worker or num_gpus_per_worker."
        )
    else:
        return
    if cluster.local:
        raise ValueError(problem)
    logger.warning("%s Scoring waits for nodes to join.", problem)
