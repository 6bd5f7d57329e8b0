"""A stream: opening a shard, checking that the shards are disjoint, and that all workers agree on them."""

import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

from ray_torchsource._core.seeding import RandomStream
from ray_torchsource._ray.read.building import build
from ray_torchsource._ray.read.indexed import SECOND_LOOKS, disagreement
from ray_torchsource._ray.read.plan import TRIAL_ROWS, TRIAL_SECONDS, Plan, Trial
from ray_torchsource._reading.factory import Factory
from ray_torchsource._reading.options import ReadOptions
from ray_torchsource._reading.sameness.builds import Description
from ray_torchsource._reading.samples import Failure
from ray_torchsource._reading.stream_reader import stream_chunks
from ray_torchsource._reading.streams import Shard
from ray_torchsource._reading.streams.disjoint import (
    Heads,
    compare_shards,
    giving_up_harmful_looks,
    looked_at,
    open_shard,
    used_up,
)

_LEAST_TRIED = 2  # The first sample pays for opening files.
_checked: set[str] = set()


def harmless_rows(dataset: Any) -> int:
    """How many samples a trial may take without using any up. Raises `WouldConsume` if it meets such a one.

    The trial itself is not watched, since that would slow the samples that it times.
    """
    rows = 0
    deadline = time.perf_counter() + TRIAL_SECONDS
    with RandomStream(0), suppress(Exception):  # The read meets a failure again, and reports it.
        for _ in islice(looked_at(dataset, partial(_opened_whole, dataset)), TRIAL_ROWS):
            rows += 1
            if rows >= _LEAST_TRIED and time.perf_counter() > deadline:
                break
    return rows


def _opened_whole(dataset: Any) -> Iterator[Any]:
    return open_shard(dataset, Shard(0, 1), "none", by_factory=True)


def look_at_stream(plan: Plan, dataset: Any, options: ReadOptions, rows: int | None = None) -> Plan:
    """Learns the columns and their cost, from up to the `rows` that an earlier look has found."""
    trial = Trial(options)
    lengths = []

    def samples() -> Iterator[Any]:
        length = 0
        for sample in islice(_opened_whole(dataset), rows):
            length += 1
            yield sample
        lengths.append(length)

    with RandomStream(0):
        chunks = stream_chunks(samples(), lambda: 1)
        # The read meets a failure again, and reports it.
        trial.time(chunk for chunk in chunks if not isinstance(chunk.samples[0], Failure))
    if rows and lengths and lengths[0] < rows // 2:  # A random filter changes the length a little.
        raise used_up(plan.name)
    return trial.fill(replace(plan, reuses_samples=False, live=False))


def this_process() -> tuple[str, int]:
    return socket.gethostname(), hash("a set's order follows the hashes of its texts")


def check_shards(plan: Plan, factory: Factory, first: Shard, options: ReadOptions) -> Plan:
    split, heads, draws = compare_shards(_heads(factory, options.sharding), plan.name, plan.split, first)
    return replace(plan, split=split, heads=heads, stream_draws=draws, process=this_process())


def _heads(factory: Factory, sharding: str) -> Heads:
    looked = factory.for_a_look()
    return Heads(lambda shard: build(looked, shard).dataset, sharding, by_factory=factory.takes_shard)


def check_worker(plan: Plan, factory: Factory, sharding: str) -> None:
    """Refuses a worker in which the shards begin otherwise than in planning. Each is checked once."""
    if not plan.heads or plan.process == this_process() or factory.id in _checked:
        return
    with giving_up_harmful_looks(plan.name):
        _compare_heads(plan, factory, sharding)
    _checked.add(factory.id)


def _compare_heads(plan: Plan, factory: Factory, sharding: str) -> None:
    for shard, expected in plan.heads.items():
        found = Description()
        for _ in range(1 + SECOND_LOOKS):
            head = _heads(factory, sharding).take(shard, max(expected.samples, default=0) + 1)
            for position, sample in enumerate(head):
                found.add(position, sample)
            differing = [at for at in expected.samples if expected.differing_fields(found, at)]
            # Noise can have repeated by chance in planning. Unlike another order, it shows in few samples.
            if not differing or 2 * len(differing) >= len(expected.samples):
                break
        if how := expected.difference(found):
            raise disagreement(plan, f"in shard {shard.index}, {how}")
