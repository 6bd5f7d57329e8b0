"""Map-style data: we choose the indices, and torch's DataLoader fetches them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from ray_torchsource._core.fingerprint import stored_checksum
from ray_torchsource._core.permutation import mix
from ray_torchsource._loader import orders, state
from ray_torchsource._loader.channel import Channel
from ray_torchsource._loader.contents import Contents, differing, has_digests, settings
from ray_torchsource._loader.dealing import Step, deal_batches, deal_samples
from ray_torchsource._loader.fetching import Epoch, Fetcher, Fetching, is_blend
from ray_torchsource._loader.lockstep import Lockstep, hold_back
from ray_torchsource._loader.ranks import Ranks
from ray_torchsource._loader.source import Options, Pass, Source, count_steps, length_of
from ray_torchsource._loader.state import HEAD, UNKNOWN, Order, Place

_UNCHECKED = 'To divide it unchecked, pass sharding="none" and give the DataLoader a DistributedSampler.'


class IndexedSource(Source):
    def __init__(self, loader: DataLoader, options: Options) -> None:
        if options.sharding == "worker_info":
            raise ValueError(
                f'sharding="worker_info" is for streams, but {type(loader.dataset).__name__} is read by '
                "index. Leave `sharding` out."
            )
        self._options = options
        self._dataset: Any = loader.dataset
        batches: Any = loader.batch_sampler
        # torch's own batching is redone after dealing. Any other batch sampler is dealt batch by batch.
        regroups = _is_torchs(batches, BatchSampler)
        self._sampler: Any = loader.sampler if batches is None else batches.sampler if regroups else batches
        self._batch_size: int = batches.batch_size if regroups else 1
        self._drop_last: bool = regroups and batches.drop_last
        self.order = Order.BATCH_SAMPLER if self._sampler is batches else _order_of(self._sampler)
        self._distributed = next(filter(orders.is_distributed, orders.layers(self._sampler)), None)
        self._is_torchs = orders.is_torchs_distributed(self._sampler)
        self.already_split = self._distributed is not None or options.sharding == "none"
        self._computed = self.order in (Order.SEQUENTIAL, Order.SHUFFLED)
        # A sampler that can give an index twice must not give it the same augmentation twice.
        self._by_index = self._computed or self._is_torchs
        drawn_from = getattr(self._sampler, "dataset" if self._is_torchs else "data_source", None)
        covers_all = self._by_index and length_of(drawn_from) == length_of(self._dataset)
        self._fetcher = Fetcher(loader, by_index=self._by_index, covers_all=covers_all)
        self._fetching = Fetching(loader, self._fetcher, options)
        self._blend: Any = self._dataset if is_blend(self._dataset) and covers_all else None
        self._seen: tuple[object, Contents] | None = None
        self._opened: Any = None

    def is_shared(self, ranks: Ranks) -> bool:
        if self._distributed is not None:
            return self._distributed.num_replicas == ranks.count
        return not (self.already_split and self._options.uneven == "exact")

    def needs_lockstep(self, ranks: Ranks) -> bool:
        own_length = self.already_split and not self._is_torchs
        return own_length and self._options.uneven != "exact" and self.is_shared(ranks)

    def steps(self, ranks: Ranks) -> int:
        uneven, total, dealt_to = (
            self._uneven(Place(), ranks),
            length_of(self._sampler),
            self._dealt_to(ranks),
        )
        if self._is_torchs:
            total = len(orders.undivided(self._sampler))
            dealt_to = Ranks(self._sampler.rank, self._sampler.num_replicas)
        elif self._is_own(ranks) and self._distributed is None and uneven != "exact":
            return UNKNOWN
        return count_steps(total, dealt_to, uneven, self._batch_size, self._drop_last)

    def save(self, place: Place, seed: int, ranks: Ranks) -> dict[str, Any]:
        numbers: dict[str, Any] = self._data(ranks) | self._layout(place, ranks)
        if self._is_own(ranks):
            return numbers
        if self._blend is not None:
            in_order = self.order == Order.SEQUENTIAL and not self.already_split
            position = place.position if place.rules > 1 and (in_order or not place.begun) else None
            numbers |= self._blend._bookmark(place.epoch, position) | {"first": place.first or 1}
            if self._blend._knows_its_samples:
                return numbers
        else:
            numbers |= self._inner_blends()
        # Between epochs, a look would move a dataset on to an epoch that has not begun.
        if self._fetcher.followers and not place.begun:
            return numbers
        return numbers | self._contents(place, seed).digests | {"first": place.first or 1}

    def restore(self, saved: Mapping[str, Any], place: Place, seed: int, ranks: Ranks) -> Place:
        # A dataset's own set_epoch may change its length.
        if varies := place.rules > 1 and not all(map(is_blend, self._fetcher.followers)):
            self._fetcher.enter(self._epoch(place, seed))
        data, length = self._data(ranks), saved.get("length", UNKNOWN)
        if varies and not place.begun:
            del data["length"]
        if "blends" in saved:
            data |= self._inner_blends()
        bookmarked = self._blend is not None and "blend" in saved and not self._is_own(ranks)
        can_grow = bookmarked and (not place.begun or (self.order == Order.SEQUENTIAL and place.rules > 1))
        is_same = not (bookmarked and place.first) or saved["blend"] == self._dataset._recipe()
        if resized := (can_grow and data["length"] > length) or not is_same:
            data["length"] = length
        state.check_data(saved, place, data)
        state.check_layout(saved, place, self._layout(place, ranks))
        if bookmarked:
            place = replace(place, position=min(place.position, length)) if resized else place
            try:
                self._dataset._reopen(saved, place.epoch, place.position, length, is_same=is_same)
            except ValueError as error:
                raise state.other_data(place, str(error)) from None
            self._fetching.restart()
            self._seen = None
        if (
            place.first
            and not resized
            and has_digests(saved)
            and (field := differing(self._contents(place, seed).digests, saved))
        ):
            raise state.other_data(place, f"the data's {field} differs", state.WAIVER)
        # 1 says only that the check above was not waived.
        return replace(place, first=0) if place.first == 1 else place

    def describe(self, place: Place, seed: int, ranks: Ranks) -> tuple[dict[str, Any], Any]:
        if self._options.sharding == "none":
            return {}, None
        contents = self._contents(place, seed)
        first = 0 if self.already_split else self._open(place, seed, ranks)[2]
        held = (length_of(self._dataset), contents, settings(self._dataset) if contents.blind else 0, first)
        terms = {"batch_size": self._batch_size, "drop_last": self._drop_last}
        if self._is_torchs:
            terms["DistributedSampler's seed"] = self._sampler.shuffle and self._sampler.seed
        return terms | ({} if self.already_split else {"sampler's length": length_of(self._sampler)}), held

    def compare(self, contents: list[Any]) -> None:
        if None in contents:
            return
        name, (length, ours, attributes, first) = type(self._dataset).__name__, contents[0]
        for rank, (their_length, theirs, their_attributes, their_first) in enumerate(contents):
            if their_length != length:
                how = f"it has {length} samples on rank 0 and {their_length} on rank {rank}"
            elif field := differing(ours.digests, theirs.digests):
                how = f"its {field} differs between ranks 0 and {rank}"
            elif ours.blind and theirs.blind and attributes != their_attributes:
                how = f"its samples cannot be compared, and its attributes differ between ranks 0 and {rank}"
            elif ours.blind and ours.opaque:
                how = "its samples show no value that could be compared"
            elif their_first != first:
                how = f"its {type(self._sampler).__name__} begins with other indices on rank {rank}"
            else:
                continue
            raise ValueError(
                f"The ranks cannot share out one {name}: {how}. If each rank has its own share already, "
                'pass sharding="none". Otherwise build it alike on all ranks, with one seed for any '
                f"random_split or shuffle, and with sorted file lists. {_UNCHECKED}"
            )

    def start(self, place: Place, seed: int, ranks: Ranks, channel: Channel | None) -> Pass:
        uneven, size = self._uneven(place, ranks), self._batch_size
        order, dealt_to, first = self._open(place, seed, ranks)
        self._opened = None
        state.check_replay(place, first)
        # A state counts a DistributedSampler's samples as one rank sees them.
        scale = dealt_to.count if self.already_split else 1
        base = getattr(order, "base", 0)  # An order may be of the rest of an epoch only.
        # A rank whose whole batch is bad still needs a step, and takes it with an early sample of the epoch.
        spares = None
        if self._options.max_errors and (self._drop_last or (ranks.count > 1 and uneven != "exact")):
            is_sampled = isinstance(order, orders.Sampled)
            spares = order.head[:HEAD] if is_sampled else order.reach(0, 1) and order.at(range(HEAD))
            spares = (
                [index for batch in spares for index in batch]
                if self.order == Order.BATCH_SAMPLER
                else spares
            )
        if self.order == Order.BATCH_SAMPLER:
            steps = deal_batches(order, place.position, dealt_to, uneven)
        else:
            steps = deal_samples(
                order, place.position * scale - base, dealt_to, uneven, size, self._drop_last
            )
        if scale > 1 or base:
            steps = (step._replace(position=step.position // scale + base) for step in steps)
        marked: Iterator[tuple[Step, bool]] = ((step, False) for step in steps)
        if channel and uneven == "auto" and size > 1 and not self._drop_last:
            marked = hold_back(steps, ranks.count, lambda step: len(step.tickets))
        own_draws = self._is_own(ranks) or (self.already_split and not self._by_index)
        key = mix(seed, place.epoch, ranks.index + 1 if own_draws else 0, 1)
        pieces = self._fetching.pieces(marked, self._epoch(place, seed), key, spares)
        if channel:
            collate = self._fetcher.collated
            lockstep = Lockstep(channel, uneven, size, self._drop_last, lambda s, n: collate(s, mix(key, n)))
            pieces = lockstep.run(pieces, place, size)
        return Pass(pieces, first)

    def _open(self, place: Place, seed: int, ranks: Ranks) -> tuple[Any, Ranks, int]:
        """The epoch's order, the ranks that share it, and a digest of the indices that it begins with."""
        self._fetcher.enter(self._epoch(place, seed), again=True)
        if self._opened is not None and self._opened[0] == (place, seed, ranks):
            return self._opened[1]
        sampler, dealt_to, key = self._sampler, self._dealt_to(ranks), mix(seed, place.epoch)
        if self._computed:
            return orders.Computed(len(sampler), key if self.order == Order.SHUFFLED else None), dealt_to, 0
        if self._is_torchs and place.rules > 1:
            sampler.set_epoch(place.epoch)
            sampler, dealt_to = orders.undivided(sampler), Ranks(sampler.rank, sampler.num_replicas)
        order = orders.Sampled(orders.run_sampler(sampler, key, place.epoch), max(HEAD, dealt_to.count))
        first = 0 if self.already_split and ranks.count > 1 else stored_checksum(order.head[:HEAD])
        self._opened = (place, seed, ranks), (order, dealt_to, first)
        return order, dealt_to, first

    def _contents(self, place: Place, seed: int) -> Contents:
        """Looks once, or once in each epoch where the samples depend on that."""
        epoch = self._epoch(place, seed)
        key = length_of(self._dataset), epoch if self._fetcher.followers else None
        if self._seen is None or self._seen[0] != key:
            self._fetcher.enter(epoch, again=True)
            self._seen = key, self._fetching.look()
        return self._seen[1]

    def _uneven(self, place: Place, ranks: Ranks) -> str:
        return self._options.uneven_at(place)

    def _epoch(self, place: Place, seed: int) -> Epoch:
        return Epoch(place.epoch if place.rules > 1 else None, seed)

    def _data(self, ranks: Ranks) -> dict[str, int]:
        differs = self._is_own(ranks) and self._distributed is None
        length = UNKNOWN if differs else length_of(self._dataset)
        return {"order": int(self.order), "length": length, "already_split": int(self.already_split)}

    def _inner_blends(self) -> dict[str, int]:
        digests = [part._recipe() for part in self._fetcher.followers if is_blend(part)]
        return {"blends": mix(*digests) >> 32} if digests else {}

    def _layout(self, place: Place, ranks: Ranks) -> dict[str, int]:
        layout = {"ranks": ranks.count} if self.already_split else {}
        if place.extra:
            layout |= {"auto": int(self._options.uneven == "auto"), "batch_size": self._batch_size}
        return layout

    def _dealt_to(self, ranks: Ranks) -> Ranks:
        return Ranks() if self.already_split else ranks

    def _is_own(self, ranks: Ranks) -> bool:
        """Whether each rank may have brought other data."""
        return ranks.count > 1 and self._options.sharding == "none"


def _is_torchs(sampler: Any, kind: type) -> bool:
    """A StatefulDataLoader has subclasses of the same names, which only add a state."""
    own = type(sampler)
    return own is kind or (own.__name__ == kind.__name__ and own.__module__.startswith("torchdata.stateful"))


def _order_of(sampler: Any) -> Order:
    if type(sampler) is SequentialSampler:
        return Order.SEQUENTIAL
    if (
        _is_torchs(sampler, RandomSampler)
        and not sampler.replacement
        and len(sampler) == len(sampler.data_source)
    ):
        return Order.SHUFFLED
    return Order.SAMPLER
