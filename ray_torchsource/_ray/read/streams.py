"""A stream: opening a shard, checking that the shards are disjoint, and that all workers agree on them."""

import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import combinations, islice
from typing import Any

from ray_torchsource._core.fingerprint import Fingerprint, differences, fingerprint
from ray_torchsource._core.permutation import mix
from ray_torchsource._core.seeding import DrawWatch, RandomStream, all_generators, seed_all
from ray_torchsource._core.torch_compat import is_resampled, shard_urls
from ray_torchsource._datasets.factory import Factory
from ray_torchsource._datasets.indexed import Chunk, Failure
from ray_torchsource._datasets.kinds import is_map_style
from ray_torchsource._datasets.options import ReadOptions
from ray_torchsource._datasets.streams import Shard, Split, read_shard
from ray_torchsource._datasets.streams.seeded import Draws, seeded_stream, stream_chunks
from ray_torchsource._ray.read.building import build
from ray_torchsource._ray.read.indexed import SECOND_LOOKS, disagreement
from ray_torchsource._ray.read.plan import PROBES, Plan, Trial

_SHARDS_COMPARED = 4
_HEAD_SAMPLES = 256
_HEAD_SECONDS = 0.1
_KEPT_SAMPLES = 16
_SLOW_CHECK_SECONDS = 3  # Past this, two shards are enough.
_UNREPEATABLE = (
    "a shard begins with other samples each time, so nothing shows that the shards are disjoint. Take its "
    "random draws from the global generators or from a fixed seed; or pass verify=False if each shard is "
    "sure to have samples of its own."
)
_checked: set[str] = set()
Head = list[Fingerprint]


def open_shard(dataset: Any, shard: Shard, sharding: str, *, by_factory: bool) -> Iterator[Any]:
    """A factory that takes the shard has built just that, and all of it is read."""
    if not by_factory:
        return read_shard(dataset, shard, sharding)
    if is_map_style(dataset):
        return (dataset[index] for index in range(len(dataset)))
    return read_shard(dataset, replace(shard, index=0, count=1), "none")


class ReuseWatch:
    """Tells, from a stream's first samples taken singly, whether making one changes the one before."""

    def __init__(self) -> None:
        self.seen, self.reuses = 0, False
        self._before: tuple[Any, Fingerprint] | None = None

    def look(self, chunk: Chunk) -> Chunk:
        if self.seen < PROBES:
            before, sample = self._before, chunk.samples[0]
            self.reuses |= before is not None and bool(differences(before[1], fingerprint(before[0])))
            self.seen, self._before = self.seen + 1, (sample, fingerprint(sample))
        return chunk


def look_at_stream(plan: Plan, dataset: Any, options: ReadOptions) -> Plan:
    trial, watch = Trial(options), ReuseWatch()
    with RandomStream(0):
        chunks = stream_chunks(open_shard(dataset, Shard(0, 1), "none", by_factory=True), lambda: 1)
        # The read meets a failure again, and reports it.
        trial.time(watch.look(chunk) for chunk in chunks if not isinstance(chunk.samples[0], Failure))
    return trial.fill(replace(plan, reuses_samples=watch.reuses, live=False))


def this_process() -> tuple[str, int]:
    return socket.gethostname(), hash("a set's order follows the hashes of its texts")


class _Heads:
    """Takes the first samples of shards, each time from a new build and under the same seeds."""

    def __init__(self, factory: Factory, sharding: str) -> None:
        self._factory, self._sharding = factory, sharding
        self.drawn: frozenset[str] = frozenset()
        self.are_urls = False

    def take(self, shard: Shard, count: int | None = None, *, varied: str | None = None) -> Head:
        """`count` samples, or what a moment allows. The generator `varied` gets another seed for them."""
        dataset = build(self._factory, shard).dataset
        # A WebDataset shuffles by the clock, after it has split. So its files stand for it.
        if (urls := shard_urls(dataset)) is not None:
            self.are_urls = True
            return [fingerprint(url) for url in urls[: count or _HEAD_SAMPLES]]
        generators, head = all_generators(dataset), Head()
        with RandomStream(0):
            seed: Callable[[str], int] = lambda name: mix(1, name == varied)  # noqa: E731
            opened = self._opener(dataset, shard)
            samples = seeded_stream(dataset, opened, generators, Draws(), epoch_seed=1, sample_seed=seed)
            watch, deadline = DrawWatch({}), 0.0
            for chunk in islice(stream_chunks(samples, lambda: 1), count or _HEAD_SAMPLES):
                if isinstance(chunk.samples[0], Failure):
                    break
                head.append(fingerprint(chunk.samples[0]))
                if len(head) == 1:
                    watch, deadline = DrawWatch(generators), time.perf_counter() + _HEAD_SECONDS
                elif count is None and len(head) >= PROBES // 2 and time.perf_counter() > deadline:
                    break
            self.drawn |= watch.drawn()
        return head

    def per_sample(self, shard: Shard) -> frozenset[str]:
        """The generators that the first sample draws from just as the second does."""
        dataset = build(self._factory, shard).dataset
        generators = {name: g for name, g in all_generators(dataset).items() if name in self.drawn}
        marks, samples = [], None
        with RandomStream(0):
            for _ in range(2):
                seed_all(1, generators)
                samples = samples or stream_chunks(self._opener(dataset, shard)(), lambda: 1)
                next(samples, None)
                marks.append({name: generator.mark() for name, generator in generators.items()})
        return frozenset(name for name in generators if marks[0][name] == marks[1][name])

    def _opener(self, dataset: Any, shard: Shard) -> Callable[[], Iterator[Any]]:
        return lambda: open_shard(dataset, shard, self._sharding, by_factory=self._factory.takes_shard)


def check_shards(plan: Plan, factory: Factory, first: Shard, options: ReadOptions) -> Plan:
    """Compares how a few shards begin: with themselves, with each other, and later with each worker's."""
    first = replace(first, count=min(first.count, plan.split.max_shards or first.count))
    heads, deadline = _Heads(factory, options.sharding), time.perf_counter() + _SLOW_CHECK_SECONDS
    found = {first: (head := heads.take(first))}
    again = heads.take(first, len(head) or None)
    unstable = {path for pair in zip(head, again, strict=False) for path in differences(*pair)}
    # We split the other kinds ourselves, and the shards of a WebDataset all hold the same list of files.
    by_user = factory.takes_shard or (plan.split.kind == "stream" and options.sharding == "worker_info")
    for index in range(1, min(first.count, _SHARDS_COMPARED) if by_user else 0):
        if index == 1 or time.perf_counter() < deadline:
            shard = replace(first, index=index)
            found[shard] = heads.take(shard, len(head) or None)
    found = {
        shard: [{path: leaf for path, leaf in sample.items() if path not in unstable} for sample in samples]
        for shard, samples in found.items()
    }
    if unstable and len({_key(sample) for samples in found.values() for sample in samples}) == 1:
        if factory.takes_shard:
            raise ValueError(f"This factory's shards cannot be checked: {_UNREPEATABLE}")
        return replace(plan, split=Split(plan.split.kind, 1, _UNREPEATABLE))
    for (one, its), (other, others) in combinations(found.items(), 2):
        if _overlap(its, others) and not is_resampled(build(factory, one).dataset):
            raise ValueError(
                f"Shards {one.index} and {other.index} of this {plan.name} begin with the same samples, so "
                "rows would be repeated. Take each shard's own share, by shard_index and num_shards or by "
                "get_worker_info(). A factory's random draws are the same in all shards: for data of each "
                "shard's own, seed a generator with shard_index. If samples are equal on purpose, pass "
                "verify=False."
            )
    draws = Draws()
    if heads.drawn and not heads.are_urls:
        deciding = [n for n in heads.drawn if _moved(head, heads.take(first, len(head), varied=n))]
        draws = Draws(heads.per_sample(first), frozenset(deciding))
    kept = {
        shard: dict(list(enumerate(samples))[:: -(-len(samples) // _KEPT_SAMPLES) or 1])
        for shard, samples in found.items()
    }
    return replace(plan, heads=kept, stream_draws=draws, process=this_process())


def check_worker(plan: Plan, factory: Factory, sharding: str) -> None:
    """Refuses a worker in which the shards begin otherwise than in planning. Each is checked once."""
    if not plan.heads or plan.process == this_process() or factory.id in _checked:
        return
    for shard, expected in plan.heads.items():
        take = partial(_Heads(factory, sharding).take, shard, max(expected, default=0) + 1)
        head = dict(enumerate(take()))
        differing = _differing(expected, head)
        # Noise can have repeated by chance in planning. Unlike another order, it shows in few samples.
        is_rare = 2 * len({position for position, _ in differing}) < len(expected)
        for _ in range(SECOND_LOOKS if is_rare else 0):
            if differing:
                differing -= _differing(head, dict(enumerate(take())))
        if differing:
            position, path = min(differing)
            raise disagreement(plan, f"they differ at sample {position} of shard {shard.index}, in {path}")
    _checked.add(factory.id)


def _differing(expected: dict[int, Fingerprint], found: dict[int, Fingerprint]) -> set[tuple[int, str]]:
    """By position and field. A shorter head has met a failure, which is the read's to report."""
    return {(at, path) for at in expected.keys() & found for path in differences(expected[at], found[at])}


def _key(sample: Fingerprint) -> str:
    return repr(sorted(sample.items()))


def _overlap(one: Head, other: Head) -> bool:
    """Whether two shards share more than chance or a constant would explain."""
    ones, others = list(map(_key, one)), list(map(_key, other))
    if ones and ones == others:
        return len(ones) == 1 or len(set(ones)) > 1
    are_ids = len({*ones}) + len({*others}) == len(ones) + len(others)
    return are_ids and len({*ones} & {*others}) > max(PROBES, min(len(ones), len(others)) // 2)


def _moved(head: Head, varied: Head) -> bool:
    """Whether other draws gave some of the same samples in other places: they shuffle or filter."""
    for path in head[0] if head else ():
        ones, others = ([repr(sample.get(path)) for sample in samples] for samples in (head, varied))
        places = {value: place for place, value in enumerate(ones)}
        are_ids = len(places) == len(ones) and len(set(others)) == len(others)
        if are_ids and any(places.get(value, place) != place for place, value in enumerate(others)):
            return True
    return False
