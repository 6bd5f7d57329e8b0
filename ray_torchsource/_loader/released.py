"""How versions 1 and 3 dealt an epoch. A state of theirs finishes its epoch so, and only that one.

| | version 3 | version 1, besides |
|---|---|---|
| a sampler's indices | every W-th to each rank | a DistributedSampler keeps its padding |
| a stream | every worker reads a shard, or a copy of one | a ParquetDataset is a stream |
| uneven shares | | are padded |
| datasets | | are told neither the epoch nor the seed, but for a stream's own `set_epoch` |

Nothing here may change, since `tests/samples` holds states and the batches that they must give.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import IterDataPipe

from ray_torchsource._core.checks import is_instance
from ray_torchsource._core.fingerprint import checksum
from ray_torchsource._core.permutation import mix
from ray_torchsource._core.torch_compat.hugging_face import is_split_by_node, reshuffles_safely
from ray_torchsource._datasets.kinds import pass_on_epoch
from ray_torchsource._loader import state
from ray_torchsource._loader.fetching import Epoch, Fetcher, is_blend
from ray_torchsource._loader.indexed import IndexedSource
from ray_torchsource._loader.own_state import has_state
from ray_torchsource._loader.parquet import ParquetSource
from ray_torchsource._loader.ranks import Ranks
from ray_torchsource._loader.state import Place, Saved
from ray_torchsource._loader.streams import kinds
from ray_torchsource._loader.streams.base import Form, Opening, Setting, Start, Stream, Task, even_groups
from ray_torchsource._loader.streams.plain import ranks_differ
from ray_torchsource._loader.streams.source import StreamedSource
from ray_torchsource._reading.sameness.sample_digests import stored_checksum
from ray_torchsource._reading.streams import Shard, find_split, read_shard


def _as_it_meant(saved: Saved) -> Saved:
    """Their `first` was 0 to waive the comparison of the data, and 1 where it held no digest."""
    if saved.fields["version"] > 3:
        return saved
    place = replace(saved.place, first=0) if saved.place.first == 1 else saved.place
    return replace(saved, place=place, verify=bool(saved.place.first))


class _Fetcher3(Fetcher):
    seeds_by_part = False


class Indexed3(IndexedSource):
    fetcher_class: type[Fetcher] = _Fetcher3

    def restore(self, saved: Saved, ranks: Ranks) -> Place:
        return super().restore(_as_it_meant(saved), ranks)

    def _deals_runs(self) -> bool:
        return False


class Parquet3(ParquetSource):
    def restore(self, saved: Saved, ranks: Ranks) -> Place:
        return super().restore(_as_it_meant(saved), ranks)


class _Fetcher1(_Fetcher3):
    def enter(self, epoch: Epoch, *, again: bool = False) -> None:
        super().enter(epoch, again=again)
        for blend in filter(is_blend, self.followers):
            blend._rewind()


class Indexed1(Indexed3):
    fetcher_class = _Fetcher1

    def _epoch(self, place: Place, seed: int) -> Epoch:
        return Epoch(place.epoch, seed, told=(None,) * len(self._fetcher.followers))

    def _uneven(self, ranks: Ranks) -> str:
        return "pad" if self._options.uneven == "auto" else self._options.uneven

    def _is_divided_by_us(self) -> bool:
        return False

    def _length_follows_epoch(self) -> bool:
        return False

    def _blend_grows_in_mid_epoch(self) -> bool:
        return False

    def _position_in_blend(self, place: Place) -> int | None:
        return None


class Streamed1(StreamedSource):
    def _uneven(self) -> str:
        return "pad" if self._options.uneven == "auto" else self._options.uneven

    def _layout(self, ranks: Ranks) -> dict[str, int]:
        return {name: number for name, number in super()._layout(ranks).items() if name != "auto"}


class _ReleasedStream(Stream):
    """Readers that copy each other are compared by their first samples alone."""

    proves = False
    max_shards: int | None = None

    def __init__(self, dataset: Any, version: int, *, already_split: bool) -> None:
        self.dataset = dataset
        self.already_split = already_split
        self._version = version

    def is_dealt_by_sample(self) -> bool:
        return self.max_shards == 1

    def pass_on(self, task: Task) -> None:
        pass_on_epoch(self.dataset, *((task.seed, task.epoch) if self._version > 1 else (None, 0)))

    def head_digest(self, samples: list[Any]) -> int:
        return stored_checksum(samples) if self._version == 1 else checksum(samples) + 1

    def batch_digest(self, samples: list[Any]) -> Any:
        return checksum([len(samples), samples[0], samples[-1]])

    def revised(
        self, task: Task, starts: Sequence[Sequence[Start]], gather: Callable[[Any], list[Any]]
    ) -> int:
        firsts = {tuple(start.first for start in rank) for rank in starts}
        is_copied = task.form == Form.UNKNOWN and not self.already_split and self.max_shards == 1
        if is_copied and starts[0][0].init_counted and len(firsts) == 1 and len(set(firsts.pop())) > 1:
            return Form.SPLIT_BY_INIT
        self._firsts(starts)
        return task.form

    def first(self, starts: Sequence[Sequence[Start]], place: Place) -> int:
        first = (mix(*self._firsts(starts)) >> 33) + 1
        state.check_replay(place, first)
        return first

    def _firsts(self, starts: Sequence[Sequence[Start]]) -> list[int]:
        firsts: dict[tuple[int, int], int] = {}
        for rank, workers in enumerate(starts):
            for start in workers:
                if firsts.setdefault((rank * self.already_split, start.shard), start.first) != start.first:
                    raise ranks_differ(
                        type(self.dataset).__name__, "begins with other samples in each process"
                    )
        return list(firsts.values())

    def _shard(self, index: int, count: int, task: Task, setting: Setting) -> Shard:
        tap = setting.tap if has_state(self.dataset) else None
        return Shard(index, count, task.seed, task.epoch, self._version == 1, tap)


class _SplitStream(_ReleasedStream):
    def __init__(self, dataset: Any, version: int, sharding: str, *, already_split: bool = False) -> None:
        super().__init__(dataset, version, already_split=already_split)
        split = find_split(dataset, sharding)
        self.max_shards = split.max_shards
        self._sharding = sharding
        self._splits_itself = sharding == "worker_info" and split.kind == "stream"

    def open(self, task: Task, setting: Setting) -> Opening:
        by_init = task.form == Form.SPLIT_BY_INIT
        shards = task.readers if by_init else even_groups(task.readers, self.max_shards)
        copy, index = divmod(task.reader, shards)
        shard = self._shard(0, 1, task, setting) if by_init else self._shard(index, shards, task, setting)
        return Opening(
            lambda: read_shard(self.dataset, shard, self._sharding),
            index,
            copy,
            task.readers // shards,
            splits_itself=self._version > 1 and shards > 1 and (self._splits_itself or by_init),
        )


class _UntouchedStream(_ReleasedStream):
    def open(self, task: Task, setting: Setting) -> Opening:
        def samples() -> Iterator[Any]:
            self.before_workers(task)
            return iter(self._shard(0, 1, task, setting).tapped(self.dataset))

        return Opening(samples, task.reader)

    def before_workers(self, task: Task) -> None:
        epoch = task.epoch
        if is_instance(self.dataset, "datasets", "IterableDataset"):
            epoch = epoch if self._version == 1 or reshuffles_safely(self.dataset) else 0
        if hasattr(type(self.dataset), "set_epoch") and getattr(self.dataset, "epoch", None) != epoch:
            self.dataset.set_epoch(epoch)


class _Pipeline(_ReleasedStream):
    """A DataLoader2, which is read as it is today."""

    def __init__(self, todays: Stream, version: int) -> None:
        super().__init__(todays.dataset, version, already_split=todays.already_split)
        self._todays = todays

    def open(self, task: Task, setting: Setting) -> Opening:
        return self._todays.open(task, setting)


def stream_for(dataset: Any, sharding: str, version: int) -> Stream:
    if is_instance(dataset, "datasets", "IterableDataset") and is_split_by_node(dataset):
        return _UntouchedStream(dataset, version, already_split=True)
    if sharding != "none":
        return _SplitStream(dataset, version, sharding)
    if isinstance(dataset, IterDataPipe):
        return _SplitStream(dataset, version, "auto", already_split=True)
    return _UntouchedStream(dataset, version, already_split=True)


class Rules(NamedTuple):
    """The classes by which one version deals an epoch.

    The defaults are today's. Without `parquet`, a ParquetDataset is a stream like any other.
    """

    indexed: type[IndexedSource] = IndexedSource
    parquet: type[ParquetSource] | None = ParquetSource
    streamed: type[StreamedSource] = StreamedSource
    stream_for: Callable[[Any, str], Stream] = kinds.stream_for
    of_dataloader2: Callable[[Stream], Stream] = lambda todays: todays


RULES = {
    1: Rules(Indexed1, None, Streamed1, partial(stream_for, version=1), partial(_Pipeline, version=1)),
    3: Rules(
        Indexed3, Parquet3, StreamedSource, partial(stream_for, version=3), partial(_Pipeline, version=3)
    ),
}
