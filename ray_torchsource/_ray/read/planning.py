"""Looking at a dataset once, to learn what its read needs. Nothing here needs a cluster."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ray_torchsource._core.consuming import WouldConsume
from ray_torchsource._datasets.kinds import AnyDataset, advice_on_decoding
from ray_torchsource._ray.attempts import Attempt
from ray_torchsource._ray.read.building import Build, build
from ray_torchsource._ray.read.indexed import look_at_indexed
from ray_torchsource._ray.read.plan import Plan
from ray_torchsource._ray.read.streams import check_shards, harmless_rows, look_at_stream
from ray_torchsource._reading.crashes import DEATHS_IN_A_SAMPLE
from ray_torchsource._reading.factory import Factory
from ray_torchsource._reading.options import ReadOptions
from ray_torchsource._reading.streams import Shard, Split
from ray_torchsource._reading.streams.disjoint import giving_up_harmful_looks, split_of, split_without_a_look
from ray_torchsource._reading.streams.endless import is_endless

_ENDLESS = (
    "it has no end, so a shard that waits for another would never be read. To read it in parallel, pass "
    "num_shards, up to the number of CPUs that later stages leave free."
)


def make_plan(function: Callable[..., AnyDataset], options: ReadOptions, *, shards: int = 1) -> Plan:
    """Plans in this process, for a person to look at: it takes samples from any stream."""
    plan, built = plan_and_build(Factory(function), options, shards, always_look=True)
    is_busy = 2 * plan.cpu_seconds_per_row > plan.seconds_per_row
    advice = advice_on_decoding(built.dataset) if is_busy else None
    return replace(plan, advice=(*plan.advice, advice)) if advice else plan


def plan_and_build(
    factory: Factory, options: ReadOptions, shards: int, *, always_look: bool = False
) -> tuple[Plan, Build]:
    """Returns the plan, and the build that it looked at. `shards` is a stream's likely task count."""
    count = 1 if options.sharding == "none" else options.num_shards or shards
    shard = Shard(0, count, epoch=options.epoch)
    try:
        built = build(factory if always_look else factory.for_a_look(), shard)
    except WouldConsume:  # Each task builds its own shard, and nothing more need be known of it.
        plan = replace(outline(iter(()), options, by_factory=True), name=factory.name)
        return plan, Build(None)
    plan = outline(built.dataset, options, by_factory=factory.takes_shard)
    if plan.length is not None:
        return look_at_indexed(plan, built, lambda: build(factory, shard), options), built
    if plan.split.max_shards != 1 and count > 1 and is_endless(built.dataset):
        plan = replace(plan, is_endless=True)
        if options.num_shards is None:
            plan = replace(plan, split=Split(plan.split.kind, 1, _ENDLESS))
    if always_look:
        plan = look_at_stream(plan, built.dataset, options)
    # A stream that kills its reader is left to the read.
    is_split = plan.split.max_shards != 1 and count > 1
    if not (is_split and options.verify and Attempt.current().number < DEATHS_IN_A_SAMPLE):
        return plan, built
    with giving_up_harmful_looks(plan.name):
        looked = plan
        if not always_look:
            rows = harmless_rows(built.dataset)
            looked = look_at_stream(plan, build(factory.for_a_look(), shard).dataset, options, rows)
        return check_shards(looked, factory, shard, options), built
    split = split_without_a_look(built.dataset, plan.split, options.sharding, by_factory=factory.takes_shard)
    return replace(plan, split=split), built


def outline(dataset: Any, options: ReadOptions, *, by_factory: bool = False) -> Plan:
    """What can be known without fetching a sample."""
    split, length = split_of(dataset, options, by_factory=by_factory)
    name = getattr(dataset, "name_in_messages", type(dataset).__name__)
    return Plan(name=name, split=split, length=length, live=length is None)
