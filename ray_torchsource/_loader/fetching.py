"""Making a map-style dataset's batches, in this process or in its DataLoader's workers."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, Dataset, Subset, get_worker_info

from ray_torchsource._core.checks import is_instance
from ray_torchsource._core.permutation import mix, scramble
from ray_torchsource._core.seeding import RandomStream
from ray_torchsource._core.torch_compat.workers import WorkerError, show_in_worker_info
from ray_torchsource._datasets.indexed import BadSample, has_getitems
from ray_torchsource._loader.contents import Contents, look_at
from ray_torchsource._loader.dealing import Step
from ray_torchsource._loader.draws import Draws, Seeder
from ray_torchsource._loader.lockstep import try_pack
from ray_torchsource._loader.remote import remote_workers
from ray_torchsource._loader.skipping import Budget, good_samples
from ray_torchsource._loader.source import Options, Piece, attempt, iterate, length_of, rebuild


class Epoch(NamedTuple):
    """What a copy of the dataset must know. A `number` of None is that of a state of version 1."""

    number: int | None
    seed: int
    window: int = 0  # Only a ParquetDataset's positions have one.


class Fetcher:
    """The dataset of our inner DataLoader. Its keys are whole requests, so they reach persistent workers."""

    def __init__(self, loader: DataLoader, *, by_index: bool, covers_all: bool) -> None:
        self.dataset: Any = loader.dataset
        self.collate = loader.collate_fn
        self._init = loader.worker_init_fn
        self._grouped = loader.batch_sampler is not None
        self._by_index, self._fills = by_index, loader.drop_last
        self._is_positions = is_instance(
            self.dataset, "ray_torchsource._datasets.parquet.positions", "Positions"
        )
        getitems = getattr(self.dataset, "__getitems__", None)
        only_a_loop = getattr(getitems, "__func__", None) is getattr(Subset, "__getitems__", None)
        self._at_once = bool(getitems) and (not only_a_loop or has_getitems(self.dataset))
        self.followers = [
            part
            for part in ([] if self._is_positions else _whole_parts(self.dataset))
            # A blend's epoch changes what its indices mean, and a sampler may have picked them.
            if covers_all or not is_blend(part)
        ]
        self._epoch: Epoch | None = None
        self._draws: Draws | None = None

    def __getstate__(self) -> dict[str, Any]:
        # Without its epoch, a dataset that has none pickles alike in each.
        return vars(self) | {"_draws": None, "_epoch": self._epoch if self.followers else None}

    def init_worker(self, number: int) -> None:
        show_in_worker_info(self.dataset.users if self._is_positions else self.dataset)
        self._draws = None
        if self._init is not None:
            self._init(number)

    def enter(self, epoch: Epoch, *, again: bool = False) -> None:
        changed, self._epoch = epoch != self._epoch, epoch
        if self._is_positions and changed:
            self.dataset._enter(epoch.seed, epoch.number, epoch.window)
        for part in self.followers:
            if epoch.number is None and is_blend(part):
                part._rewind()
            elif epoch.number is not None and (changed or (again and is_blend(part))):
                # It may draw, and must then draw the same in every process.
                with RandomStream(mix(epoch.seed, epoch.number)):
                    part.set_epoch(epoch.number)

    def __getitem__(self, request: tuple[Any, ...]) -> Any:
        """An empty request asks for a look. Requests hold only built-in types, which pickle fastest."""
        result, error = self._batch(*request) if request else self.look()
        if error is None or get_worker_info() is None:
            return result, error
        return None, WorkerError(error)

    def _batch(self, epoch: tuple[int | None, int, int], *request: Any) -> tuple[Any, Exception | None]:
        if epoch != self._epoch:
            self.enter(Epoch(*epoch))
        if self._draws is None:
            self._draws = Draws(self.dataset, self.collate)
        return self._draws.run(partial(attempt, self._make, *request))

    def collated(self, samples: list[Any], seed: int) -> Any:
        return Draws(self.collate).call(self.collate, samples, seed)

    def look(self) -> tuple[Contents | None, Exception | None]:
        with Draws(self.dataset).aside():
            return attempt(look_at, self.dataset, length_of(self.dataset))

    def _make(
        self, key: int, indices: Any, tickets: range, loose: bool, skipping: Any, seed: Seeder | None
    ) -> Any:
        dataset = self.dataset
        seeds = _seeds(key, indices if self._by_index else tickets) if seed else []
        if skipping is not None:
            return self._without_bad(key, indices, seeds, loose, seed, *skipping)
        if self._at_once or not self._grouped:
            if seed and seeds:
                seed(seeds[0])
            samples = dataset.__getitems__(indices) if self._grouped else dataset[indices[0]]
        elif seed is None:
            samples = [dataset[index] for index in indices]
        else:
            samples = []
            for index, number in zip(indices, seeds, strict=True):
                seed(number)
                samples.append(dataset[index])
        return self._batch_of(samples, loose and type(samples) is list and len(samples) == len(indices))

    def _batch_of(self, samples: Any, loose: bool) -> Any:
        return Loose(packed) if loose and (packed := try_pack(samples)) else self.collate(samples)

    def _without_bad(
        self,
        key: int,
        indices: Any,
        seeds: list[int],
        loose: bool,
        seed: Seeder | None,
        padded: int,
        spares: Any,
    ) -> "Sifted":
        """The last `padded` indices are repeats. With `spares`, the batch must not be empty."""

        def fetch(place: int) -> Any:
            if seed:
                seed(seeds[place])
            return self.dataset[indices[place]]

        with suppress(Exception):  # Or else one by one, which finds the samples at fault.
            if self._at_once and self._grouped:
                if seed:
                    seed(seeds[0])
                whole = self.dataset.__getitems__(indices)
                if type(whole) is not list or not any(sample is None for sample in whole):
                    return Sifted(
                        self._batch_of(whole, loose and type(whole) is list), len(indices), padded, []
                    )
        bad: list[BadSample] = []
        size, own = len(indices), len(indices) - padded
        samples = good_samples(fetch, indices[:own], bad)
        fresh = len(samples)
        samples += good_samples(lambda place: fetch(own + place), indices[own:], [])
        if spares and not (samples or loose):
            indices, seeds = spares, _seeds(key, range(len(spares)))
            tries = (good_samples(lambda _: fetch(place), [place], []) for place in range(len(spares)))  # noqa: B023
            if not (samples := next(filter(None, tries), [])):
                raise RuntimeError(
                    f"A whole batch is bad ({bad[0].reason}), and so are those that could stand in."
                )
        if self._fills:  # `drop_last` asks for batches of one size.
            samples = list(islice(cycle(samples), size))
        batch = self._batch_of(samples if self._grouped else samples[0], loose) if samples else None
        return Sifted(batch, len(samples), len(samples) - fresh, bad)


class Sifted(NamedTuple):
    """A batch of `size` samples without its `bad` ones. The last `repeated` stand in for others."""

    batch: Any
    size: int
    repeated: int
    bad: list[BadSample]


class Loose:
    """A batch's samples, pickled and not collated."""

    def __init__(self, packed: bytes) -> None:
        self.packed = packed


class Fetching:
    """Runs a `Fetcher` where the user's DataLoader would."""

    def __init__(self, loader: DataLoader, fetcher: Fetcher, options: Options) -> None:
        self._original, self._fetcher, self._max_errors = loader, fetcher, options.max_errors
        count = options.remote_workers
        self._remote = remote_workers(loader, fetcher, count, is_stream=False) if count else None
        self.restart()

    def restart(self) -> None:
        """Lets go of persistent workers, whose copies of the dataset are out of date."""
        if self._remote:
            self._remote.refresh()
        self._feed = _Feed()
        self._loader = self._rebuilt(sampler=self._feed)

    def look(self) -> Contents:
        if self._remote:
            [(contents, error)] = self._remote.results(iter([()]), 0)
        elif not self._original.num_workers:
            contents, error = self._fetcher.look()
        else:
            # Here, the dataset would open files that its workers then share, and miss its worker_init_fn.
            options = {"num_workers": 1, "persistent_workers": False, "pin_memory": False, "timeout": 0}
            [(contents, error)] = iterate(self._rebuilt(sampler=[()], **options), 0)
        if contents is None:
            raise error.unwrap() if isinstance(error, WorkerError) else error  # type: ignore[misc]
        return contents

    def pieces(
        self, steps: Iterator[tuple[Step, bool]], epoch: Epoch, key: int, spares: Any
    ) -> Iterator[Piece]:
        sent: deque[Step] = deque()
        budget = Budget(type(self._fetcher.dataset).__name__, self._max_errors)

        def requests() -> Iterator[Any]:
            for step, loose in steps:
                sent.append(step)
                yield (
                    tuple(epoch),
                    key,
                    step.indices,
                    step.tickets,
                    loose,
                    (step.repeated, spares) if self._max_errors else None,
                )

        if self._remote:
            results = self._remote.results(requests(), key)
        elif self._original.num_workers or self._original.pin_memory:
            self._feed.requests = requests()
            results = iterate(self._loader, key)
        else:
            results = map(self._fetcher.__getitem__, requests())
        while True:
            try:
                batch, error = next(results)
            except StopIteration:
                return
            except Exception as failure:  # A timeout, a dead worker or the sampler: no step was used up.
                if self._remote:  # Its generator has ended, and the pass must not seem to.
                    raise
                yield Piece(error=failure)
                continue
            step = sent.popleft()
            size, repeated = len(step.tickets), step.repeated
            if type(batch) is Sifted:
                batch, size, repeated, error = *batch[:3], budget.spend(batch.bad)
            if error is not None:
                yield Piece(error=error.unwrap() if type(error) is WorkerError else error)
            elif type(batch) is Loose:
                yield Piece(batch.packed, size, loose=True)
            elif size or not self._max_errors:
                yield Piece(batch, size, step.position, repeated)

    def _rebuilt(self, **changes: Any) -> DataLoader:
        return rebuild(self._original, self._fetcher, worker_init_fn=self._fetcher.init_worker, **changes)


class _Feed:
    """A sampler that gives the current pass's requests, so that persistent workers outlive a pass."""

    def __init__(self) -> None:
        self.requests: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.requests

    def __reduce__(self) -> tuple[Any, ...]:
        return _Feed, ()


def is_blend(dataset: object) -> bool:
    return is_instance(dataset, "ray_torchsource._datasets.blend.dataset", "Blend")


def _has_epochs(value: object) -> bool:
    return callable(getattr(type(value), "set_epoch", None))


def _whole_parts(dataset: Any, depth: int = 8) -> list[Any]:
    """The outermost datasets with a `set_epoch`. One that is read only in part is left out.

    Its epoch could change which samples the part holds, and so leak a validation split into training.
    """
    if _has_epochs(dataset):
        return [dataset]
    values = getattr(dataset, "__dict__", {}).values() if depth else ()
    groups = (
        list(value.values()) if type(value) is dict and len(value) < 4096 else value for value in values
    )
    lists = [group if type(group) in (list, tuple) else [group] for group in groups]
    inner = [
        item
        for items in lists
        if items and (isinstance(items[0], Dataset) or _has_epochs(items[0]))
        for item in items
    ]
    if not inner or sum(map(length_of, inner)) != length_of(dataset):
        return []
    return list({id(part): part for item in inner for part in _whole_parts(item, depth - 1)}.values())


def _seeds(key: int, tickets: Sequence[Any]) -> list[int]:
    return scramble(np.array(tickets, dtype=np.int64).view(np.uint64) + np.uint64(key)).tolist()
