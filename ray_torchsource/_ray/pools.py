"""How many actors to start, so that the stages around them can still run."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import ray

from ray_torchsource._ray import compat
from ray_torchsource._ray.session import free_resources

logger = logging.getLogger(__name__)

Resources = Mapping[str, float]
_SETTLING_SECONDS = 1


class Names(NamedTuple):
    """A stage and its arguments, as its user knows them."""

    stage: str
    least: str = "concurrency"
    cpus: str = "num_cpus"
    gpus: str = "num_gpus"


SCORING = Names("predict", "min_scoring_workers", "num_cpus_per_worker", "num_gpus_per_worker")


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


def current_cluster(*, settled: bool = True) -> Cluster:
    """Without `settled` it does not wait for tasks that are ending, and takes everything for free."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    free = ray.cluster_resources()
    if settled:  # A read's planning has often just ended.
        free = free_resources(free.get("CPU", 0), _SETTLING_SECONDS)
    return Cluster(nodes, free, local=compat.started_by_this_process())


def size_pool(asked: Pool, cluster: Cluster, room: Resources, names: Names = SCORING) -> Pool:
    """Fits the pool to the cluster. `room` is what the stages before it need to make progress.

    An actor keeps its resources while it waits, so a pool that takes that room waits forever, and one that
    takes the last CPU starves the stages after it.
    """
    check_possible(asked, cluster, room, names)
    total, free, before = cluster.total("CPU"), cluster.free.get("CPU", 0), room.get("CPU", 0)
    if not asked.cpus and not asked.gpus:
        # Nothing else would bound a pool of actors that ask for nothing.
        return replace(asked, most=asked.most or max(asked.least, int(total)), first=asked.least)

    pool, around = asked, max(before, 1)
    fits_only_without_later_stages = (
        _count(free - around, pool.cpus) < pool.least <= _count(free - before, pool.cpus)
    )
    if _starves(pool.cpus, cluster, around) or (fits_only_without_later_stages and len(cluster.nodes) == 1):
        pool = _without_cpus(pool, cluster, names, logging.WARNING if before else logging.INFO)
    by_cpus = _count(free - around, pool.cpus)
    by_gpus = _count(cluster.free.get("GPU", 0) - room.get("GPU", 0), pool.gpus)
    if by_gpus < pool.least:
        logger.warning(
            "%s needs %g GPUs, but only %g are free now. It waits until an actor has its share.",
            names.stage,
            pool.least * pool.gpus + room.get("GPU", 0),
            cluster.free.get("GPU", 0),
        )
    least = int(max(1, min(pool.least, by_cpus, by_gpus if room.get("GPU") else math.inf)))
    if least < pool.least:
        logger.warning(
            "%s is lowered from %d to %d: more actors do not fit now beside the %g CPUs and %g GPUs that the "
            "job's other stages need.",
            names.least,
            pool.least,
            least,
            around,
            room.get("GPU", 0),
        )
    most = pool.most or math.inf
    if pool.cpus and (cluster.local or pool.most is None):  # Ray would grow the pool into that room.
        most = min(most, max(least, _count(total - around, pool.cpus)))
    first = int(max(least, min(by_cpus, by_gpus, most)))
    return replace(pool, least=least, most=None if most == math.inf else int(most), first=first)


def _count(amount: float, each: float) -> float:
    # The tolerance keeps 0.3 / 0.1 from rounding down to 2.
    return max(0, math.floor(amount / each + 1e-6)) if each else math.inf


def _starves(cpus: float, cluster: Cluster, room: float) -> bool:
    """Whether even one actor would start, and then leave too little for the other stages."""
    return cpus > 0 and any(
        cpus <= amount < cpus + room for amount in (cluster.total("CPU"), cluster.free.get("CPU", 0))
    )


def _without_cpus(pool: Pool, cluster: Cluster, names: Names, level: int) -> Pool:
    message = "%s would leave no CPU for the job's other stages, so it reserves no CPU and shares theirs."
    logger.log(level, message, names.stage)
    most = int(min(_count(cluster.total("CPU"), pool.cpus), pool.most or math.inf))
    return replace(pool, cpus=0, least=min(pool.least, most), most=most)


def check_possible(pool: Pool, cluster: Cluster, room: Resources, names: Names = SCORING) -> None:
    gpus = pool.least * pool.gpus + room.get("GPU", 0)
    if pool.gpus and gpus > cluster.total("GPU") + 1e-6:
        problem = (
            f"{names.gpus}={pool.gpus:g} and {names.least}={pool.least} make {names.stage} need {gpus:g} "
            f"GPUs, but the cluster has {cluster.total('GPU'):g}. Lower them, or leave {names.gpus} out."
        )
    elif not any(n.get("CPU", 0) >= pool.cpus and n.get("GPU", 0) >= pool.gpus for n in cluster.nodes):
        problem = (
            f"No node has the {pool.cpus:g} CPUs and {pool.gpus:g} GPUs that one worker of {names.stage} "
            f"asks for. Lower {names.cpus} or {names.gpus}."
        )
    else:
        return
    if cluster.local:
        raise ValueError(problem)
    logger.warning("%s It waits for nodes to join.", problem)
