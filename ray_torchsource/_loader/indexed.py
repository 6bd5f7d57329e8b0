"""Map-style data: we choose the indices, and torch's DataLoader fetches them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from ray_torchsource._core.permutation import mix
from ray_torchsource._loader import orders, state
from ray_torchsource._loader.agreement import Agreement
from ray_torchsource._loader.comparing import Held, compare_datasets, orders_differ
from ray_torchsource._loader.dealing import Step, deal_batches, deal_runs, deal_samples
from ray_torchsource._loader.epochs import has_epochs
from ray_torchsource._loader.fetching import Epoch, Fetcher, Fetching, is_blend, whole_parts, without_indices
from ray_torchsource._loader.lockstep import Lockstep, hold_back
from ray_torchsource._loader.meeting import PATIENCE_SECONDS
from ray_torchsource._loader.memory import Memory
from ray_torchsource._loader.own_state import from_stored, has_state, load_states, states_of, stored
from ray_torchsource._loader.ranks import Ranks
from ray_torchsource._loader.sampling import SamplerRun
from ray_torchsource._loader.source import Channels, Options, Pass, Piece, Source, count_steps, length_of
from ray_torchsource._loader.state import HEAD, UNKNOWN, Order, Place, Saved
from ray_torchsource._reading.sameness.contents import Contents, differing, has_digests, outline, settings
from ray_torchsource._reading.sameness.entries import entry_digests
from ray_torchsource._reading.sameness.sample_digests import digest, stored_checksum


class Opened(NamedTuple):
    """An epoch's order, the ranks that share it, and a digest of the indices that it begins with."""

    order: Any
    dealt_to: Ranks
    first: int = 0
    run: SamplerRun | None = None


class IndexedSource(Source):
    """A DataLoader over a map-style dataset, with any sampler."""

    fetcher_class = Fetcher

    def __init__(self, loader: DataLoader, options: Options, memory: Memory) -> None:
        if options.sharding == "worker_info":
            raise ValueError(
                f'sharding="worker_info" is for streams, but {type(loader.dataset).__name__} is read by '
                "index. Leave `sharding` out."
            )
        self._options = options
        self._memory = memory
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
        self._fetcher = self.fetcher_class(loader, by_index=self._by_index, covers_all=covers_all)
        self._fetcher.fills = loader.drop_last and options.refills
        self._fetching = Fetching(loader, self._fetcher, options)
        self._blend: Any = self._dataset if is_blend(self._dataset) and covers_all else None
        self._stateful = whole_parts(self._dataset, has_state)
        self._sampling = memory.of_sampler(self._sampler, self._dataset)
        self._seen: tuple[object, Contents] | None = None
        self._listed: tuple[object, dict[str, int]] | None = None
        self._opened: tuple[object, Opened] | None = None
        self._run: SamplerRun | None = None  # The latest.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_opened": None, "_run": None}

    def with_epochs(self) -> list[Any]:
        return [*filter(has_epochs, orders.layers(self._sampler)), *self._fetcher.followers]

    def is_shared(self, ranks: Ranks) -> bool:
        if self._distributed is not None:
            return self._distributed.num_replicas == ranks.count
        return not (self.already_split and self._options.uneven == "exact")

    def needs_lockstep(self, ranks: Ranks) -> bool:
        own_length = self.already_split and not self._is_torchs
        return own_length and self._options.uneven != "exact" and self.is_shared(ranks)

    def steps(self, ranks: Ranks) -> int:
        uneven, total, dealt_to = self._uneven(ranks), length_of(self._sampler), self._dealt_to(ranks)
        if self._is_torchs:
            total = len(orders.undivided(self._sampler))
            dealt_to = Ranks(self._sampler.rank, self._sampler.num_replicas)
        elif self._is_own(ranks) and self._distributed is None and uneven != "exact":
            return UNKNOWN
        if total == UNKNOWN or (self.order == Order.BATCH_SAMPLER and self._options.has_fillers):
            return count_steps(total, dealt_to, uneven, self._batch_size, self._drop_last)
        if self.order == Order.BATCH_SAMPLER:  # Whether its last batches can be cut depends on their sizes.
            is_even = uneven != "auto" or total % dealt_to.count == 0
            return count_steps(total, dealt_to, uneven, 1, False) if is_even else UNKNOWN
        # All steps but the last two are full, so only those are dealt.
        stride = dealt_to.count * self._batch_size
        full = max(total // stride - 2, 0)
        last = self._deal(
            orders.Computed(total, None), full * stride, replace(dealt_to, reports=False), ranks
        )
        return full + sum(1 for _ in last)

    def save(self, place: Place, seed: int, ranks: Ranks) -> dict[str, Any]:
        numbers: dict[str, Any] = self._data(ranks) | self._layout(place, ranks)
        sampler = None if self._computed or self._is_torchs else self._sampling.save(place, self._run)
        if sampler or self._stateful:
            numbers["own"] = stored(
                {"rank": ranks.index, "sampler": sampler, "data": states_of(self._stateful)}
            )
        if self._is_own(ranks):
            return numbers
        if self._blend is not None:
            numbers |= self._blend._bookmark(place.epoch, self._position_in_blend(place))
            if self._blend._knows_its_samples:
                return numbers
        else:
            numbers |= self._inner_blends()
        # Between epochs, a look would move a dataset on to an epoch that has not begun.
        if self._fetcher.followers and not place.begun:
            return numbers
        return numbers | self._contents(place, seed).digests

    def restore(self, saved: Saved, ranks: Ranks) -> Place:
        own = from_stored(saved.fields["own"]) if "own" in saved.fields else {}
        is_this_ranks = own.get("rank", ranks.index) == ranks.index
        before = states_of(self._stateful)
        if own.get("data") and (is_this_ranks or not self._is_own(ranks)):
            load_states(self._stateful, own["data"])
            self._fetching.restart()
        try:
            place = self._checked(saved, ranks)
        except ValueError:
            load_states(self._stateful, before)
            raise
        if not self._computed:
            self._sampling.restore(place, own.get("sampler"), is_own=is_this_ranks or not self.already_split)
        self._opened = self._run = None
        return place

    def _checked(self, saved: Saved, ranks: Ranks) -> Place:
        """Refuses a state from other data. A blend may have changed, and then goes on in its new form."""
        place, fields = saved.place, saved.fields
        if varies := self._length_follows_epoch():
            self._fetcher.enter(self._epoch(place, saved.seed))
        data, length = self._data(ranks), fields.get("length", UNKNOWN)
        if varies and not place.begun:
            del data["length"]
        if "blends" in fields:
            data |= self._inner_blends()
        bookmarked = self._blend is not None and "blend" in fields and not self._is_own(ranks)
        can_grow = bookmarked and (not place.begun or self._blend_grows_in_mid_epoch())
        is_same = not (bookmarked and saved.verify) or fields["blend"] == self._dataset._recipe()
        if resized := (can_grow and data["length"] > length) or not is_same:
            data["length"] = length
        state.check_data(saved, data)
        state.check_layout(saved, self._layout(place, ranks))
        if bookmarked:
            place = replace(place, position=min(place.position, length)) if resized else place
            try:
                self._dataset._reopen(fields, place.epoch, place.position, length, is_same=is_same)
            except ValueError as error:
                raise state.other_data(place, str(error)) from None
            self._fetching.restart()
            self._seen = None
        is_compared = saved.verify and not resized and has_digests(fields)
        if is_compared and (field := differing(self._contents(place, saved.seed).digests, fields)):
            raise state.other_data(place, f"the data's {field} differs", state.WAIVER)
        return place

    def lead(self, place: Place) -> Any:
        return (
            None
            if self._computed or self.already_split
            else self._sampling.carried.generators_at(place.epoch)
        )

    def follow(self, place: Place, lead: Any) -> None:
        if lead and not self.already_split and not place.begun:
            self._sampling.carried.adopt_generators(place.epoch, lead)

    def describe(self, place: Place, seed: int, ranks: Ranks) -> tuple[dict[str, Any], Any]:
        if self._options.sharding == "none":
            return {}, None
        contents = self._contents(place, seed)
        entries = self._entries(place, seed)
        lists = contents.description.lists | entries
        held = Held(
            description=replace(contents.description, length=length_of(self._dataset), lists=lists),
            attributes=settings(self._dataset) if contents.blind else None,
            shows_nothing=contents.blind and contents.opaque and not entries,
            first=0 if self.already_split else self._open(place, seed, ranks, keep=True).first,
        )
        terms = {"batch_size": self._batch_size, "drop_last": self._drop_last}
        if self._is_torchs:
            terms["DistributedSampler's seed"] = self._sampler.shuffle and self._sampler.seed
        return terms | ({} if self.already_split else {"sampler's length": length_of(self._sampler)}), held

    def compare(self, contents: list[Any]) -> None:
        if None not in contents:
            compare_datasets(type(self._dataset).__name__, type(self._sampler).__name__, contents)

    def start(self, place: Place, seed: int, ranks: Ranks, channels: Channels) -> Pass:
        options, size, channel = self._options, self._batch_size, channels.lockstep
        order, dealt_to, first, run = self._open(place, seed, ranks)
        state.check_replay(place, first)
        # A state counts a DistributedSampler's samples as one rank sees them.
        scale = dealt_to.count if self.already_split else 1
        base = getattr(order, "base", 0)  # An order may be of the rest of an epoch only.
        spares = self._spares(order, ranks)
        steps = self._deal(order, place.position * scale - base, dealt_to, ranks)
        if scale > 1 or base:
            steps = (step._replace(position=step.position // scale + base) for step in steps)
        marked: Iterator[tuple[Step, bool]] = ((step, False) for step in steps)
        if channel and options.uneven == "auto" and size > 1 and not self._drop_last:
            marked = hold_back(steps, ranks.count, lambda step: len(step.tickets))
        own_draws = self._is_own(ranks) or (self.already_split and not self._by_index)
        key = mix(seed, place.epoch, ranks.index + 1 if own_draws else 0, 1)
        pieces = self._fetching.pieces(marked, self._epoch(place, seed), key, spares)
        if channel:
            pieces = Lockstep(
                channel,
                self._uneven(ranks),
                size,
                self._drop_last,
                lambda samples, step: self._fetcher.collated(samples, mix(key, step)),
                keeps_whole_batches=options.evaluates,
                has_fillers=options.has_fillers,
                split=without_indices,
            ).run(pieces, place, size)
        if run is not None:
            if channels.board is None:
                run.readers = 1
            is_compared = run.readers > 1
            error = orders_differ(type(self._sampler).__name__)
            pieces = self._sampled(pieces, run, Agreement(channels.board, error) if is_compared else None)
        return Pass(pieces, first, self._order_follows_seed())

    def _sampled(
        self, pieces: Iterator[Piece], run: SamplerRun, agreement: Agreement | None
    ) -> Iterator[Piece]:
        """The pieces, while the ranks compare the indices that their samplers give."""
        try:
            for number, piece in enumerate(pieces):
                # A rank may take a first batch on its own, so that one leaves no trace.
                if agreement and number:
                    agreement.show(run.proofs, is_all=run.has_ended)
                yield piece
            if agreement:
                agreement.show(run.proofs, is_all=True)
                agreement.finish(PATIENCE_SECONDS)
            run.turn.go_on()
        finally:
            run.turn.end()

    def _deal(self, order: Any, start: int, dealt_to: Ranks, ranks: Ranks) -> Iterator[Step]:
        options, uneven = self._options, self._uneven(ranks)
        if options.evaluates and uneven == "auto":
            dealt_to = replace(dealt_to, reports=False)
            if self._drop_last:  # No more is dropped than in one process.
                uneven = "fill" if self._deals_runs() else "exact" if not options.has_fillers else "pad"
        if self.order == Order.BATCH_SAMPLER:
            steps = deal_batches(order, start, dealt_to, uneven)
        else:
            deal = deal_runs if self._deals_runs() else deal_samples
            steps = deal(order, start, dealt_to, uneven, self._batch_size, self._drop_last)
        if options.has_fillers:
            return steps
        return (step for step in steps if not 0 < len(step.tickets) == step.repeated)

    def _deals_runs(self) -> bool:
        if self.already_split:
            return False
        return self.order == Order.SAMPLER or self._options.evaluates or self._options.in_runs

    def _spares(self, order: Any, ranks: Ranks) -> Any:
        """A rank whose whole batch is bad still needs a step, and takes it with an early sample."""
        needs_step = ranks.count > 1 and self._options.has_fillers and self._uneven(ranks) != "exact"
        is_filled = self._drop_last and self._options.refills
        if not (self._options.max_errors and (is_filled or needs_step)):
            return None
        if self.order == Order.BATCH_SAMPLER:
            return [index for batch in order.head[:HEAD] for index in batch]
        if isinstance(order, orders.Sampled):
            return order.head[:HEAD]
        return order.at(range(HEAD)) if order.reach(0, 1) else None

    def _open(self, place: Place, seed: int, ranks: Ranks, *, keep: bool = False) -> Opened:
        """With `keep`, the next call gets the same, since a sampler must run once for each pass."""
        self._fetcher.enter(self._epoch(place, seed), again=True)
        kept, self._opened = self._opened, None
        is_kept = kept is not None and kept[0] == (place, seed, ranks) and not keep
        if kept is not None and not is_kept and kept[1].run is not None:
            kept[1].run.turn.end()
        opened = kept[1] if kept and is_kept else self._new_order(place, seed, ranks)
        if keep:
            self._opened = (place, seed, ranks), opened
        return opened

    def _new_order(self, place: Place, seed: int, ranks: Ranks) -> Opened:
        sampler, dealt_to, key = self._sampler, self._dealt_to(ranks), mix(seed, place.epoch)
        if self._computed:
            return Opened(
                orders.Computed(len(sampler), key if self.order == Order.SHUFFLED else None), dealt_to
            )
        layers = filter(has_epochs, orders.layers(sampler))
        told = {id(layer): self._memory.epochs.epoch_for(layer, place.epoch) for layer in layers}
        if self._options.evaluates:  # Every pass has one order, though frameworks set a sampler's epoch.
            told = dict.fromkeys(told, 0)
        if self._is_divided_by_us():
            dealt_to = Ranks(sampler.rank, sampler.num_replicas)
            run = self._sampling.run(place, key, told, lambda: orders.undivided(sampler))
        else:
            run = self._sampling.run(place, key, told)
        self._run = run
        if not self.already_split:
            run.readers = ranks.count
        order = orders.Sampled(run.take, max(HEAD, dealt_to.count))
        first = 0 if self.already_split and ranks.count > 1 else stored_checksum(order.head[:HEAD])
        return Opened(order, dealt_to, first, run)

    def _contents(self, place: Place, seed: int) -> Contents:
        """Looks once, and again when the dataset or an epoch that it follows has changed."""
        epoch = self._epoch(place, seed)
        self._fetcher.enter(epoch, again=True)
        attributes = outline(self._dataset), digest(states_of(self._stateful))
        key = length_of(self._dataset), epoch if self._fetcher.followers else None, attributes
        if self._seen is None or self._seen[0] != key:
            self._seen = key, self._fetching.look()
        return self._seen[1]

    def _entries(self, place: Place, seed: int) -> dict[str, int]:
        """Later, a rank may rightly have written to a list, as where each notes its own samples' losses."""
        follows = not all(map(is_blend, self._fetcher.followers))
        key = length_of(self._dataset), place.epoch if follows else None
        if self._listed is None or self._listed[0] != key:
            self._listed = key, entry_digests(self._dataset)
        return self._listed[1]

    def _epoch(self, place: Place, seed: int) -> Epoch:
        told = (self._memory.epochs.epoch_for(part, place.epoch) for part in self._fetcher.followers)
        return Epoch(place.epoch, seed, told=tuple(told))

    def _uneven(self, ranks: Ranks) -> str:
        return self._options.uneven

    def _order_follows_seed(self) -> bool:
        return self.order != Order.SEQUENTIAL and not self.already_split

    def _is_divided_by_us(self) -> bool:
        """Whether we deal a DistributedSampler's order ourselves, without its padding."""
        return self._is_torchs

    def _length_follows_epoch(self) -> bool:
        return not all(map(is_blend, self._fetcher.followers))

    def _blend_grows_in_mid_epoch(self) -> bool:
        return self.order == Order.SEQUENTIAL

    def _position_in_blend(self, place: Place) -> int | None:
        """None where the samples so far are no run of the blend's positions."""
        in_order = self.order == Order.SEQUENTIAL and not self.already_split
        return place.position if in_order or not place.begun else None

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
