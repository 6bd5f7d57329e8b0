"""Map-style data: we choose the indices, and torch's DataLoader fetches them."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from ray_torchsource._core.fingerprint import stored_checksum
from ray_torchsource._core.permutation import mix
from ray_torchsource._loader.lockstep import in_lockstep
from ray_torchsource._loader.orders import computed_share, dealt_share, layers, run_sampler
from ray_torchsource._loader.ranks import Ranks
from ray_torchsource._loader.source import Options, Pass, Source, count_steps, iterate, length_of, rebuild
from ray_torchsource._loader.state import HEAD, UNKNOWN, Order, Place, check_replay


class IndexedSource(Source):
    def __init__(self, loader: DataLoader, options: Options) -> None:
        if options.sharding == "worker_info":
            raise ValueError(
                f'sharding="worker_info" is for streams, but {type(loader.dataset).__name__} is read by '
                "index. Leave `sharding` out."
            )
        self._options = options
        self._dataset = loader.dataset
        batches: Any = loader.batch_sampler
        # torch's own batching is redone after dealing. Any other batch sampler is dealt batch by batch.
        self._regroups = type(batches) is BatchSampler
        self._sampler: Any = (
            loader.sampler if batches is None else batches.sampler if self._regroups else batches
        )
        self._batch_size: int = batches.batch_size if self._regroups else 1
        self._drop_last: bool = self._regroups and batches.drop_last
        self._order = Order.BATCH_SAMPLER if self._sampler is batches else _order_of(self._sampler)
        self._has_distributed_sampler = any(map(_is_distributed, layers(self._sampler)))
        self._already_split = self._has_distributed_sampler or options.sharding == "none"
        self._feed = _Feed()
        how = (
            {"sampler": self._feed, "batch_size": None} if batches is None else {"batch_sampler": self._feed}
        )
        self._loader = rebuild(loader, loader.dataset, **how)

    def data(self, ranks: Ranks) -> dict[str, int]:
        length = UNKNOWN if self._lengths_differ(ranks) else length_of(self._dataset)
        return {"order": int(self._order), "length": length, "already_split": int(self._already_split)}

    def layout(self, ranks: Ranks) -> dict[str, int]:
        return {"ranks": ranks.count} if self._already_split else {}

    def steps(self, ranks: Ranks) -> int:
        uneven = self._options.uneven
        if self._lengths_differ(ranks) and uneven != "exact":
            return UNKNOWN
        total = length_of(self._sampler)
        return count_steps(total, self._dealt_to(ranks), uneven, self._batch_size, self._drop_last)

    def start(self, place: Place, ranks: Ranks) -> Pass:
        indices, first = self._share(place, ranks)
        if self._regroups:
            indices = iter(BatchSampler(indices, self._batch_size, self._drop_last))
        self._feed.indices = indices
        # With the position in the seed, workers do not redraw after a resume what the epoch began with.
        batches = iterate(self._loader, mix(self._options.seed, place.epoch, ranks.index, place.position))
        if self._lengths_differ(ranks):
            batches = in_lockstep(batches, ranks, self._options.uneven)
        return Pass(batches, self._batch_size * self._dealt_to(ranks).count, first)

    def _share(self, place: Place, ranks: Ranks) -> tuple[Iterator[Any], int]:
        """Returns this rank's indices, and a digest of those that the epoch begins with."""
        uneven, dealt_to = self._options.uneven, self._dealt_to(ranks)
        seed = mix(self._options.seed, place.epoch)
        if self._order in (Order.SEQUENTIAL, Order.SHUFFLED):
            key = seed if self._order == Order.SHUFFLED else None
            return computed_share(len(self._sampler), key, place.position, dealt_to, uneven), 0
        items = run_sampler(self._sampler, seed, place.epoch)
        head = list(islice(items, HEAD))
        first = 0 if self._already_split and ranks.count > 1 else stored_checksum(head)
        if len(set(dealt_to.gather(first))) > 1:
            raise ValueError(
                f"{type(self._sampler).__name__} begins with other indices on each rank, so the ranks cannot "
                'share out one order. If it already gives each rank its own share, pass sharding="none". '
                "Otherwise give it the same seed on all ranks."
            )
        check_replay(place, first)
        unit = "batch" if self._order == Order.BATCH_SAMPLER else "sample"
        return dealt_share(chain(head, items), place.position, dealt_to, uneven, unit), first

    def _dealt_to(self, ranks: Ranks) -> Ranks:
        return Ranks() if self._already_split else ranks

    def _lengths_differ(self, ranks: Ranks) -> bool:
        """Whether each rank brought data of its own. A distributed sampler evens out its shares itself."""
        return ranks.count > 1 and self._options.sharding == "none" and not self._has_distributed_sampler


class _Feed:
    """A sampler that gives the current pass's indices, so that persistent workers outlive a pass."""

    def __init__(self) -> None:
        self.indices: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.indices

    def __reduce__(self) -> tuple[Any, ...]:
        return _Feed, ()


def _order_of(sampler: Any) -> Order:
    if type(sampler) is SequentialSampler:
        return Order.SEQUENTIAL
    if (
        type(sampler) is RandomSampler
        and not sampler.replacement
        and len(sampler) == len(sampler.data_source)
    ):
        return Order.SHUFFLED
    return Order.SAMPLER


def _is_distributed(sampler: Any) -> bool:
    # Other libraries' distributed samplers copy these two attributes more often than they subclass.
    return isinstance(sampler, DistributedSampler) or (
        hasattr(sampler, "num_replicas") and hasattr(sampler, "rank")
    )
