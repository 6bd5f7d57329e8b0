"""The loader that users hold: it counts epochs and batches, and leaves the data to a source."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.utils.data import DataLoader, IterableDataset

from ray_torchsource._core.checks import is_instance, one_of, whole_number
from ray_torchsource._core.device import resolve_device
from ray_torchsource._core.torch_compat.launchers import prefetching_trainer_epoch
from ray_torchsource._datasets.kinds import is_parquet_dataset
from ray_torchsource._datasets.options import SHARDINGS
from ray_torchsource._loader.dataloader2 import dataloader2_source
from ray_torchsource._loader.indexed import IndexedSource
from ray_torchsource._loader.lockstep import cloned
from ray_torchsource._loader.meeting import Meetings, Offer
from ray_torchsource._loader.orders import layers
from ray_torchsource._loader.passes import Batches, on_device
from ray_torchsource._loader.ranks import Ranks, check_group, find_ranks
from ray_torchsource._loader.readers import stream_for
from ray_torchsource._loader.source import Options, Pass, Piece, Source
from ray_torchsource._loader.state import UNKNOWN, VERSION, Order, Place, check_data, read
from ray_torchsource._loader.streamed import StreamedSource
from ray_torchsource._loader.workers import Batching

# More than these in a row, and `next(iter(loader))` is how the script reads, so it must get new batches.
_FREE_PEEKS = 2
# A `Place`'s position, first, extra and errors: a plain tuple, since it changes with every batch.
_Counts = tuple[int, int, int, int]


def setup_dataloader(
    loader: DataLoader | Iterable[Any],
    *,
    device: str | torch.device | None = "auto",
    uneven: str = "auto",
    sharding: str = "auto",
    group: ProcessGroup | None = None,
    seed: int | None = None,
    remote_workers: int | None = None,
    max_errors: int = 0,
) -> "Loader":
    """Makes a `DataLoader` or `DataLoader2` give this rank's share of each epoch, on `device`.

    Args:
        loader: A `DataLoader` or `StatefulDataLoader` over any dataset, or an unused `DataLoader2`.
        device: Where batches go. "auto" is this process's CUDA device, if it has one. None moves nothing.
        uneven: Where the ranks' shares differ: "auto" evens out the last batches, "pad" repeats samples,
            "drop" leaves some out, and "exact" lets the ranks take different numbers of steps.
        sharding: "auto"; "worker_info" for a stream that shards itself by `get_worker_info()`; or "none"
            for data that is already split.
        group: The data-parallel process group, where that is not the world.
        seed: Decides the order and the samples' draws. By default it is drawn as `DataLoader` draws its own,
            and all ranks take rank 0's.
        remote_workers: Make this rank's batches in so many Ray workers, anywhere in the cluster, in place of
            the loader's own. The batches are the same.
        max_errors: Samples that this rank may skip in an epoch, because they raise or are None.
    """
    options = Options(
        uneven=one_of("uneven", uneven, ("auto", "pad", "drop", "exact")),
        sharding=one_of("sharding", sharding, SHARDINGS),
        seed=None if seed is None else whole_number("seed", seed, minimum=0),
        remote_workers=None if remote_workers is None else whole_number("remote_workers", remote_workers),
        max_errors=whole_number("max_errors", max_errors, minimum=0),
    )
    if device != "auto":
        resolve_device(device)
    return Loader(loader, options, device, check_group(group))


class SamplerView:
    """Stands in for `DataLoader.sampler`, where the Trainer and most DDP scripts set the epoch."""

    def __init__(self, sampler: Any, set_epoch: Callable[[int], None]) -> None:
        self._sampler, self.set_epoch = sampler, set_epoch

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._sampler)

    def __getattr__(self, name: str) -> Any:
        return _public(self, "_sampler", name)


class Loader:
    """What `setup_dataloader` returns. Each pass over it is the next epoch.

    It has the attributes of the loader that it was made from. `repeated` says how many samples at the end
    of the current batch are repeats.

    Args:
        loader, options, device, group: What `setup_dataloader` was given, once it has checked them.
    """

    def __init__(
        self, loader: Any, options: Options, device: str | torch.device | None, group: ProcessGroup | None
    ) -> None:
        self._source = self._todays_source = _source_for(loader, options)
        self._original = loader
        self._options = options
        self._seed = options.seed
        self._device = device
        self._group = group
        self._passes = self._peeks = 0
        self._meetings: Meetings | None = None
        self._move_to(Place())

    def __getattr__(self, name: str) -> Any:
        return _public(self, "_original", name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_meetings": None, "_met": False, "_peeked": None}

    @property
    def dataset(self) -> Any:
        return self._original.dataset if isinstance(self._original, DataLoader) else self._original.datapipe

    @property
    def batch_size(self) -> int | None:
        return getattr(self._original, "batch_size", None)

    @property
    def sampler(self) -> SamplerView:
        """The loader's sampler, whose `set_epoch` is this loader's."""
        return SamplerView(getattr(self._original, "sampler", None), self.set_epoch)

    def __repr__(self) -> str:
        place = self._place()
        return f"Loader({type(self.dataset).__name__}, epoch={place.epoch}, position={place.position})"

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        """This rank's batches in a whole epoch."""
        if (steps := self._source.steps(find_ranks(self._group))) == UNKNOWN:
            raise TypeError(
                "This loader has no len(): its number of batches is known only once they are read."
            )
        return steps

    def __iter__(self) -> Iterator[Any]:
        # Nothing happens until the first batch is asked for. Lightning calls iter() just to check.
        return Batches(self._pass())

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass epoch `epoch`. A position just restored within that epoch is kept.

        Args:
            epoch: A whole number, from 0.
        """
        epoch = whole_number("epoch", epoch, minimum=0)
        if epoch != self._start.epoch or self._taken > 1:
            self._move_to(Place(epoch))
        self._rewind()

    def state_dict(self) -> dict[str, Any]:
        """A few integers and strings that say where the loader stands, after its last batch."""
        ranks = find_ranks(self._group)
        place, seed = self._place(), self._own_seed(ranks, advance=False)
        return {"version": VERSION, **vars(place), "seed": seed, **self._source.save(place, seed, ranks)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from a saved position.

        Args:
            state: What `state_dict()` gave. One rank's serves all ranks.
        """
        place, seed = read(state)
        if self._options.seed is not None:
            check_data(state, place, {"seed": self._options.seed})
        source = self._source_under(place.rules)
        self._move_to(source.restore(state, place, seed, find_ranks(self._group)), source)
        self._seed, self._peeks = seed, 0
        self._passes += 1

    def _source_under(self, rules: int) -> Source:
        is_stream = rules < 3 and self._todays_source.order == Order.PARQUET
        return _streamed(self._original, self._options) if is_stream else self._todays_source

    def _move_to(self, place: Place, source: Source | None = None) -> None:
        self._start, self._source = place, source or self._todays_source
        self._rewind()
        self._has_drawn = self._met = False
        self._peeked: tuple[Piece, Pass] | None = None

    def _rewind(self) -> None:
        self._last: _Counts | None = None
        self._taken: int = 0
        self.repeated = 0

    def _place(self) -> Place:
        return self._start if self._last is None else Place(self._start.epoch, *self._last, self._start.rules)

    def _pass(self) -> Iterator[Piece]:
        self._passes += 1
        this_pass = self._passes
        self._peeks = self._peeks + 1 if self._taken == 1 else 0
        if self._taken > 1 or self._peeks > _FREE_PEEKS:
            self._move_to(Place(self._start.epoch + 1))
        if (trainer_epoch := prefetching_trainer_epoch()) is not None and trainer_epoch > self._start.epoch:
            self._move_to(Place(trainer_epoch))
        self._rewind()
        start, errors, ahead = self._start, self._start.errors, None
        # Looked up for each pass: a launcher may start its processes after the loader was made.
        ranks = find_ranks(self._group)
        meetings = self._meetings_among(ranks)
        in_lockstep = meetings is not None and self._source.needs_lockstep(ranks)
        try:
            if self._peeked:
                # The other ranks may be in the very pass that this one peeked at.
                (again, current), self._peeked = self._peeked, None
                pieces: Iterator[Piece] = chain([again], current.pieces)
            else:
                current = self._open(ranks, meetings, in_lockstep)
                pieces = current.pieces
            is_first = True
            for piece in pieces:
                if piece.error is not None:
                    errors += 1
                else:
                    counted: _Counts | None = piece.position, current.first, piece.extra, errors
                    if trainer_epoch is not None:  # The Trainer has trained only on the batch before.
                        counted, ahead = ahead, counted
                    if counted:
                        self._start = start  # set_epoch() may have been called during this pass.
                        self._last = counted
                        self._taken += 1
                self.repeated = piece.repeated
                if is_first and in_lockstep and piece.error is None:
                    self._peeked = piece._replace(batch=cloned(piece.batch)), current
                yield piece
                if self._passes != this_pass:
                    raise RuntimeError(
                        "This pass over the loader was ended by a later one, or by load_state_dict(). A "
                        "loader has one position; call setup_dataloader() again for a second reader."
                    )
                if is_first:
                    is_first, self._peeked = False, None
                    self._finish(meetings)
            self._finish(meetings)
        except GeneratorExit:
            if meetings and self._passes == this_pass and meetings.withdraw():
                self._met = False
            raise
        self._move_to(Place(start.epoch + 1))

    def _open(self, ranks: Ranks, meetings: Meetings | None, in_lockstep: bool) -> Pass:
        place, source = self._start, self._source
        seed = self._own_seed(ranks, advance=not (place.begun or self._has_drawn))
        self._has_drawn = True

        def offer(rank_0s: int) -> Offer:
            own = seed if self._options.seed is not None or place.begun else rank_0s
            terms, contents = source.describe(place, own, ranks)
            terms |= {
                "epoch": place.epoch,
                "uneven": self._options.uneven,
                "sharding": self._options.sharding,
            }
            if in_lockstep or self._options.uneven != "exact":
                terms["position"] = place.position + place.extra
            return Offer(own, terms if source.already_split else {"seed": own} | terms, contents)

        if meetings and (in_lockstep or not self._met):
            self._finish(meetings)
            seed = self._seed = meetings.begin(seed, offer, self._compare).seed
            self._met = True
            self._finish(meetings, patient=in_lockstep)
        current = source.start(
            place, seed, ranks, meetings.channel.branch() if meetings and in_lockstep else None
        )
        return current._replace(pieces=on_device(current.pieces, self._device))

    def _compare(self, offers: list[Offer]) -> None:
        self._source.compare([offer.contents for offer in offers])

    def _finish(self, meetings: Meetings | None, *, patient: bool = True) -> None:
        try:
            if meetings:
                meetings.finish(patient=patient)
        except Exception:
            self._met = False
            raise

    def _meetings_among(self, ranks: Ranks) -> Meetings | None:
        if ranks.group is None or not self._source.is_shared(ranks):
            return None
        if self._meetings is None or self._meetings.ranks != ranks:
            self._meetings, self._met = Meetings(ranks, self._source.order.name), False
        return self._meetings

    def _own_seed(self, ranks: Ranks, *, advance: bool) -> int:
        """Like a DataLoader, it draws once in every epoch, so that a resumed loop's own draws stay level."""
        if self._options.seed is not None:
            return self._options.seed
        if ranks.count > 1 and (ranks.group is None or not self._source.is_shared(ranks)):
            # These ranks cannot learn rank 0's seed, and yet its state must serve them all.
            drawn = int(os.environ.get("PL_GLOBAL_SEED", 0))
        else:
            drawn = _draw(self._original, advance=advance)
        if self._seed is None:
            self._seed = drawn
        return self._seed


def _draw(loader: Any, *, advance: bool) -> int:
    owned = (getattr(layer, "generator", None) for layer in layers(loader))
    generator = next((g for g in owned if isinstance(g, torch.Generator)), torch.default_generator)
    if not advance:
        generator = torch.Generator(generator.device).set_state(generator.get_state())
    # JSON's readers keep 53 bits.
    return int(torch.randint(2**53, (), generator=generator, device=generator.device))


def _public(owner: object, holder: str, name: str) -> Any:
    if name.startswith("_") or not hasattr(inner := vars(owner).get(holder), name):
        raise AttributeError(f"{type(owner).__name__!r} object has no attribute {name!r}")
    return getattr(inner, name)


def _source_for(loader: Any, options: Options) -> Source:
    if isinstance(loader, Loader):
        raise TypeError("This loader is already set up. Pass each DataLoader to setup_dataloader() once.")
    if is_instance(loader, "torchdata.dataloader2", "DataLoader2"):
        if options.remote_workers:
            raise TypeError(
                "A DataLoader2 has workers of its own. For remote_workers, give its pipe to a DataLoader."
            )
        return dataloader2_source(loader, options)
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"setup_dataloader() takes a DataLoader or a DataLoader2, but got {type(loader).__name__}. "
            "Wrap a dataset in one: DataLoader(dataset, batch_size=...)."
        )
    # A StatefulDataLoader's own only keeps its state, which is our job here.
    if type(loader).__iter__.__qualname__ not in (
        "DataLoader.__iter__",
        "StatefulDataLoader.__iter__",
    ) or not type(loader).__iter__.__module__.startswith(("torch.", "torchdata.")):
        raise TypeError(
            f"{type(loader).__name__} has an __iter__ of its own, which setup_dataloader() would bypass. "
            "Pass a plain DataLoader, and wrap the result instead."
        )
    if not isinstance(loader.dataset, IterableDataset):
        return IndexedSource(loader, options)
    if is_parquet_dataset(loader.dataset) and options.sharding != "none":
        from ray_torchsource._loader.parquet import ParquetSource

        return ParquetSource(loader, options)
    return _streamed(loader, options)


def _streamed(loader: DataLoader, options: Options) -> Source:
    batching = Batching(loader.batch_size, loader.drop_last, loader.collate_fn)
    return StreamedSource(stream_for(loader.dataset, options.sharding), batching, options, loader)
