"""Opening a stream's shard, and checking that the shards are disjoint."""

import math
import operator
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, combinations, islice
from types import FunctionType
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from ray_torchsource._core.code import effects_of
from ray_torchsource._core.consuming import MayHaveConsumed, WouldConsume, harmless_samples
from ray_torchsource._core.fingerprint import Fingerprint, differences, fingerprint
from ray_torchsource._core.held import held
from ray_torchsource._core.permutation import mix
from ray_torchsource._core.seeding import DrawWatch, RandomStream, all_generators, seed_all
from ray_torchsource._core.torch_compat.web_dataset import counts_per_worker, is_resampled, shard_urls
from ray_torchsource._datasets.kinds import is_map_style, is_parquet_dataset, pass_on_epoch
from ray_torchsource._reading.options import SET_UP, ReadOptions
from ray_torchsource._reading.sameness.beginnings import Earlier, WatchedShard
from ray_torchsource._reading.sameness.builds import Description
from ray_torchsource._reading.sameness.overlaps import FEW, HEAD_SAMPLES, repeated_rows
from ray_torchsource._reading.samples import Failure
from ray_torchsource._reading.stream_reader import stream_chunks
from ray_torchsource._reading.streams import Shard, Split, find_split, read_shard
from ray_torchsource._reading.streams.base import USE_A_FACTORY
from ray_torchsource._reading.streams.plain import WITH_EPOCH
from ray_torchsource._reading.streams.seeded import Draws, seeded_stream

_SHARDS_COMPARED = 4
_HEAD_SECONDS = 0.1
_KEPT_SAMPLES = 16
_SLOW_CHECK_SECONDS = 3  # Past this, two shards are enough.
_UNREPEATABLE = (
    "a shard begins with other samples each time, so nothing shows that the shards are disjoint. Take its "
    "random draws from the global generators or from a fixed seed; or pass verify=False if each shard is "
    "sure to have samples of its own."
)
_NEVER_ASKS = (
    'sharding="worker_info" was passed, but its code does not call get_worker_info(). To read it in parallel '
    f"all the same, as a shared queue can be, {USE_A_FACTORY}."
)
Head = list[Fingerprint]


class Compared(NamedTuple):
    split: Split
    heads: dict[Shard, Description]  # How some shards begin, by position.
    draws: Draws


def split_of(dataset: Any, options: ReadOptions, *, by_factory: bool) -> tuple[Split, int | None]:
    """How far any dataset can be split, and its length if it is read by index. It fetches no sample."""
    map_style = is_map_style(dataset) and not by_factory
    options.check_kind(type(dataset).__name__, map_style=map_style)
    if map_style or by_factory:
        kind = "map-style dataset" if map_style else "stream, sharded by its factory"
        return Split(kind, 1 if options.sharding == "none" else None), len(dataset) if map_style else None
    split = find_split(dataset, options.sharding)
    return Split(split.kind, 1, WITH_EPOCH) if counts_per_worker(dataset) else split, None


def open_shard(dataset: Any, shard: Shard, sharding: str, *, by_factory: bool) -> Iterator[Any]:
    """A factory that takes the shard has built just that, and all of it is read."""
    if not by_factory:
        return read_shard(dataset, shard, sharding)
    if is_map_style(dataset):
        return (dataset[index] for index in range(len(dataset)))
    return read_shard(dataset, replace(shard, index=0, count=1), "none")


def seeded_shard(
    dataset: Any,
    shard: Shard,
    options: ReadOptions,
    draws: Draws | None,
    *,
    by_factory: bool,
    sample_seed: int,
    earlier: Earlier,
) -> WatchedShard:
    """A shard as a read gives it. Take all its samples inside one `RandomStream`.

    `draws` is None if no look was taken at the stream.
    """
    if shard.epoch is not None and not is_map_style(dataset):
        pass_on_epoch(dataset, None, shard.epoch)
    generators = all_generators(dataset)
    samples = seeded_stream(
        dataset,
        lambda: open_shard(dataset, shard, options.sharding, by_factory=by_factory),
        generators,
        draws or Draws(),
        epoch_seed=mix(options.seed or 0, shard.epoch or 0, SET_UP),
        sample_seed=lambda _: sample_seed,
    )
    is_compared = options.verify and shard.count > 1 and not is_resampled(dataset)
    return WatchedShard(
        samples,
        shard.index,
        generators if draws is None else {},
        is_compared=is_compared and _is_split_by_user(dataset, options.sharding, by_factory=by_factory),
        earlier=earlier,
    )


def _is_split_by_user(dataset: Any, sharding: str, *, by_factory: bool) -> bool:
    """We split the other kinds ourselves, and the shards of a WebDataset all hold the same list of files."""
    return by_factory or (sharding == "worker_info" and find_split(dataset, sharding).kind == "stream")


def looked_at(dataset: Any, opener: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """The samples of `opener()`, for a look. It raises `WouldConsume` before it takes one for good."""
    if is_parquet_dataset(dataset) or shard_urls(dataset) is not None:  # These only read files.
        return opener()
    return harmless_samples(chain.from_iterable(map(operator.call, [opener])))


@contextmanager
def giving_up_harmful_looks(name: str) -> Iterator[None]:
    """Leaves its block where a look would take samples for good. The read then checks them as they go by."""
    try:
        yield
    except WouldConsume:
        return
    except MayHaveConsumed as error:
        raise ValueError(
            f"A look at this {name} was to stop before its call of {error}, which may take a sample for "
            "good. But a bare `except` in the stream went on, so that sample may be lost. Write "
            "`except Exception` there, or pass verify=False."
        ) from None


def used_up(name: str) -> ValueError:
    return ValueError(
        f"This {name} had run out of samples when it was opened again, so those that were taken to check "
        "its shards are lost. Pass verify=False, which takes none."
    )


def split_without_a_look(dataset: Any, split: Split, sharding: str, *, by_factory: bool) -> Split:
    """One task, if the stream's code never asks for its worker. Shards would each take a sample, and fail."""
    if by_factory or not _is_split_by_user(dataset, sharding, by_factory=False):
        return split
    for _, value, _ in held(dataset):
        effects = effects_of(value.__code__) if type(value) is FunctionType else None
        if value is get_worker_info or (effects and "get_worker_info" in effects.called):
            return split
    return Split(split.kind, 1, _NEVER_ASKS)


class Heads:
    """Takes the first samples of shards, each time from a new build and under the same seeds.

    Use it inside `giving_up_harmful_looks`.
    """

    def __init__(self, build: Callable[[Shard], Any], sharding: str, *, by_factory: bool) -> None:
        self.build, self.sharding, self.by_factory = build, sharding, by_factory
        self.drawn: frozenset[str] = frozenset()
        self.are_urls = False

    def take(self, shard: Shard, count: int | None = None, *, varied: str | None = None) -> Head:
        """`count` samples, or what a moment allows. The generator `varied` gets another seed for them."""
        dataset = self.build(shard)
        # A WebDataset shuffles by the clock, after it has split. So its files stand for it.
        if (urls := shard_urls(dataset)) is not None:
            self.are_urls = True
            return [fingerprint(url) for url in urls[: count or HEAD_SAMPLES]]
        generators, head = all_generators(dataset), Head()
        with RandomStream(0):
            seed: Callable[[str], int] = lambda name: mix(1, name == varied)  # noqa: E731
            opened = self._opener(dataset, shard)
            samples = seeded_stream(dataset, opened, generators, Draws(), epoch_seed=1, sample_seed=seed)
            watch, deadline = DrawWatch({}), 0.0
            for chunk in islice(stream_chunks(samples, lambda: 1), count or HEAD_SAMPLES):
                if isinstance(chunk.samples[0], Failure):
                    break
                head.append(fingerprint(chunk.samples[0]))
                if len(head) == 1:
                    watch, deadline = DrawWatch(generators), time.perf_counter() + _HEAD_SECONDS
                elif count is None and len(head) >= FEW // 2 and time.perf_counter() > deadline:
                    break
            self.drawn |= frozenset(watch.drawn())
        return head

    def per_sample(self, shard: Shard) -> frozenset[str]:
        """The generators that the first sample draws from just as the second does."""
        dataset = self.build(shard)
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
        opener = partial(open_shard, dataset, shard, self.sharding, by_factory=self.by_factory)
        return partial(looked_at, dataset, opener)


def compare_shards(heads: Heads, name: str, split: Split, first: Shard) -> Compared:
    """Compares how a few shards begin: with themselves, and with each other."""
    first = replace(first, count=min(first.count, split.max_shards or first.count))
    deadline = time.perf_counter() + _SLOW_CHECK_SECONDS
    found = {first: (head := heads.take(first))}
    again = heads.take(first, len(head) or None)
    unstable = {path for pair in zip(head, again, strict=False) for path in differences(*pair)}
    if head and not again:
        raise used_up(name)
    by_user = heads.by_factory or (split.kind == "stream" and heads.sharding == "worker_info")
    for index in range(1, min(first.count, _SHARDS_COMPARED) if by_user else 0):
        if index == 1 or time.perf_counter() < deadline:
            shard = replace(first, index=index)
            found[shard] = heads.take(shard, len(head) or None)
    found = {
        shard: [{path: leaf for path, leaf in sample.items() if path not in unstable} for sample in samples]
        for shard, samples in found.items()
    }
    if unstable and len({_key(sample) for samples in found.values() for sample in samples}) == 1:
        if heads.by_factory:
            raise ValueError(f"This factory's shards cannot be checked: {_UNREPEATABLE}")
        return Compared(Split(split.kind, 1, _UNREPEATABLE), {}, Draws())
    for (one, its), (other, others) in combinations(found.items(), 2):
        if _overlap(its, others) and not is_resampled(heads.build(one)):
            raise repeated_rows(name, one.index, other.index)
    draws = Draws()
    if heads.drawn and not heads.are_urls:
        deciding = [n for n in heads.drawn if _moved(head, heads.take(first, len(head), varied=n))]
        draws = Draws(heads.per_sample(first), frozenset(deciding))
    kept = {shard: Description(samples=_a_few(samples), noisy=unstable) for shard, samples in found.items()}
    return Compared(split, kept, draws)


def _a_few(head: Head) -> dict[int, Fingerprint]:
    """Samples from all through a head, by position."""
    step = math.ceil(len(head) / _KEPT_SAMPLES) or 1
    return dict(list(enumerate(head))[::step])


def _key(sample: Fingerprint) -> str:
    return repr(sorted(sample.items()))


def _overlap(one: Head, other: Head) -> bool:
    """Whether two shards share more than chance or a constant would explain."""
    ones, others = list(map(_key, one)), list(map(_key, other))
    if ones and ones == others:
        return len(ones) == 1 or len(set(ones)) > 1
    are_ids = len({*ones}) + len({*others}) == len(ones) + len(others)
    return are_ids and len({*ones} & {*others}) > max(FEW, min(len(ones), len(others)) // 2)


def _moved(head: Head, varied: Head) -> bool:
    """Whether other draws gave some of the same samples in other places: they shuffle or filter."""
    for path in head[0] if head else ():
        ones, others = ([repr(sample.get(path)) for sample in samples] for samples in (head, varied))
        places = {value: place for place, value in enumerate(ones)}
        are_ids = len(places) == len(ones) and len(set(others)) == len(others)
        if are_ids and any(places.get(value, place) != place for place, value in enumerate(others)):
            return True
    return False
