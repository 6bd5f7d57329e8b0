"""Making a map-style dataset's batches, in this process or in its DataLoader's workers."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, cycle, islice
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, Dataset, Subset, get_worker_info

from ray_torchsource._core.checks import is_instance
from ray_torchsource._core.permutation import mix, scramble
from ray_torchsource._core.seeding import RandomStream, generators_restored
from ray_torchsource._core.torch_compat.workers import WorkerError, show_in_worker_info, start_workers
from ray_torchsource._datasets.ahead import announce, reads_ahead, with_upcoming
from ray_torchsource._loader import epochs
from ray_torchsource._loader.dealing import Step
from ray_torchsource._loader.lockstep import try_pack
from ray_torchsource._loader.seeded import call_seeded, seeder_of
from ray_torchsource._loader.source import Options, Piece, attempt, iterate, length_of, rebuild
from ray_torchsource._reading.budget import ErrorBudget
from ray_torchsource._reading.crashes import WorkersCrashLog
from ray_torchsource._reading.reader import SampleReader, has_getitems
from ray_torchsource._reading.reuse import ReuseGuard
from ray_torchsource._reading.sameness.contents import Contents, look_at
from ray_torchsource._reading.samples import BadSample, is_good
from ray_torchsource._reading.seeder import Seed, Seeder
from ray_torchsource._reading.workers import RestartingWorkers


class Epoch(NamedTuple):
    """What a copy of the dataset must know."""

    number: int
    seed: int
    window: int = 0  # Only a ParquetDataset's positions have one.
    told: tuple[int | None, ...] = ()  # The epoch of each of its parts that has one. None leaves it alone.


class Fetcher:
    """The dataset of our inner DataLoader. Its keys are whole requests, so they reach persistent workers."""

    seeds_by_part = True

    def __init__(self, loader: DataLoader, *, by_index: bool, covers_all: bool) -> None:
        self.dataset: Any = loader.dataset
        self.collate = loader.collate_fn
        self._init = loader.worker_init_fn
        self._grouped = loader.batch_sampler is not None
        self.by_index = by_index
        self.fills = loader.drop_last  # Whether a batch is filled up again where it has lost samples.
        self._is_positions = is_instance(
            self.dataset, "ray_torchsource._datasets.parquet.positions", "Positions"
        )
        getitems = getattr(self.dataset, "__getitems__", None)
        only_a_loop = getattr(getitems, "__func__", None) is getattr(Subset, "__getitems__", None)
        if is_blend(self.dataset):  # Its own `__getitems__`, unlike a Nanoset's, is a property, and a loop.
            only_a_loop = isinstance(getattr(type(self.dataset), "__getitems__", None), property)
        self._at_once = bool(getitems) and (not only_a_loop or has_getitems(self.dataset))
        self.followers = [
            part
            for part in ([] if self._is_positions else whole_parts(self.dataset, epochs.has_epochs))
            # A blend's epoch changes what its indices mean, and a sampler may have picked them.
            if covers_all or not is_blend(part)
        ]
        self._epoch: Epoch | None = None
        self._seeder: Seeder | None = None
        self._guard = ReuseGuard(copies_objects=False)
        self.crashes: WorkersCrashLog | None = None  # Only for workers that are started again if they die.
        self._calls = epochs.Calls.count

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            "_seeder": None,
            "_epoch": self._epoch if self.followers else None,  # A dataset without one pickles alike in each.
            "crashes": self.crashes
            if get_spawning_popen()
            else None,  # Its memory goes only to a new worker.
        }

    def init_worker(self, number: int) -> None:
        show_in_worker_info(self.dataset.users if self._is_positions else self.dataset)
        self._seeder = None
        if self.crashes is not None:
            self.crashes.become_worker(number)
        if self._init is not None:
            self._init(number)

    def enter(self, epoch: Epoch, *, again: bool = False) -> None:
        """Tells the dataset its epoch. A blend is told `again`, since a state may have changed its order."""
        changed, self._epoch = epoch != self._epoch, epoch
        if self._is_positions and changed:
            self.dataset._enter(epoch.seed, epoch.number, epoch.window)
        for part, number in zip(self.followers, epoch.told, strict=True):
            if number is None:
                continue
            if changed or (again and is_blend(part)) or epochs.is_at_another(part, number):
                # It may draw, and must then draw the same in every process.
                with RandomStream(mix(epoch.seed, number)):
                    epochs.tell(part, number)
        self._calls = epochs.Calls.count

    def __getitem__(self, request: tuple[Any, ...]) -> Any:
        """An empty request asks for a look. Requests hold only built-in types, which pickle fastest."""
        result, error = self._batch(*request) if request else self.look()
        if error is None or get_worker_info() is None:
            return result, error
        return None, WorkerError(error)

    def _batch(self, epoch: tuple[Any, ...], upcoming: Any, *request: Any) -> tuple[Any, Exception | None]:
        # A pass inside this one, or another loader over the same dataset, may have been in between.
        if epoch != self._epoch or self._calls != epochs.Calls.count:
            self.enter(Epoch(*epoch))
        if upcoming is not None:
            announce(self.dataset, upcoming)
        if self._seeder is None:
            self._seeder = seeder_of(self.dataset, self.collate, by_part=self.seeds_by_part)
        return self._seeder.run(partial(attempt, self._make, *request))

    def collated(self, samples: list[Any], seed: int) -> Any:
        return call_seeded(seeder_of(self.collate), self.collate, samples, seed)

    def look(self) -> tuple[Contents | None, Exception | None]:
        with generators_restored(self.dataset):  # Each probe sets the global ones aside.
            return attempt(look_at, self.dataset, length_of(self.dataset), self.crashes)

    def _make(
        self, key: int, indices: Any, tickets: range, loose: bool, skipping: Any, seed: Seed | None
    ) -> Any:
        seeds = _seeds(key, indices if self.by_index else tickets) if seed else []
        self._guard.expect(len(indices))
        if skipping is not None:
            reader = SampleReader(self.dataset, decodes_images=True, guard=self._guard, crashes=self.crashes)
            return self._without_bad(reader, key, indices, seeds, loose, seed, *skipping)
        reader = SampleReader(self.dataset, raises=True, guard=self._guard)
        if self._at_once and self._grouped:
            if seed and seeds:
                seed(seeds[0])
            samples = reader.together(indices)
        else:
            samples = reader.one_by_one(indices, seed, seeds)
        return self._batch_of(samples if self._grouped else samples[0], indices, loose)

    def _batch_of(self, samples: Any, indices: Any, loose: bool) -> Any:
        is_loose = loose and type(samples) is list and len(samples) == len(indices)
        if is_loose and (packed := try_pack(list(zip(samples, indices, strict=True)))):
            return Loose(packed)
        return self.collate(samples)

    def _without_bad(
        self,
        reader: SampleReader,
        key: int,
        indices: Any,
        seeds: list[int],
        loose: bool,
        seed: Seed | None,
        padded: int,
        spares: Any,
    ) -> "WithoutBad":
        """The last `padded` indices are repeats. With `spares`, the batch must not be empty."""
        with suppress(Exception):  # Or else one by one, which finds the samples at fault.
            if self._at_once and self._grouped:
                if seed:
                    seed(seeds[0])
                whole = reader.together(indices)
                if type(whole) is not list or all(map(is_good, whole)):
                    return WithoutBad(self._batch_of(whole, indices, loose), list(indices), padded, [])

        fetched = list(zip(reader.one_by_one(indices, seed, seeds), indices, strict=True))
        own = fetched[: len(indices) - padded]
        bad = [BadSample.of(index, sample) for sample, index in own if not is_good(sample)]
        good = [(sample, index) for sample, index in fetched if is_good(sample)]
        if spares and not (good or loose):
            good = [_first_good(reader, spares, seed, _seeds(key, range(len(spares))), bad)]
        if self.fills:  # `drop_last` asks for batches of one size.
            good = list(islice(cycle(good), len(indices)))

        samples, kept = without_indices(good)
        batch = self._batch_of(samples if self._grouped else samples[0], kept, loose) if good else None
        return WithoutBad(batch, kept, len(kept) - (len(own) - len(bad)), bad)


def _first_good(
    reader: SampleReader, spares: Any, seed: Seed | None, seeds: list[int], bad: list[BadSample]
) -> tuple[Any, Any]:
    """A sample and its index, to stand in for a batch whose own samples are all `bad`."""
    for index, number in zip(spares, seeds, strict=True):
        (sample,) = reader.one_by_one([index], seed, [number])
        if is_good(sample):
            return sample, index
    why = f" ({bad[0].reason})" if bad else ""
    raise RuntimeError(f"A whole batch is bad{why}, and so are those that could stand in.")


class WithoutBad(NamedTuple):
    """A batch without its `bad` samples. The last `repeated` stand in for others."""

    batch: Any
    indices: list[Any]
    repeated: int
    bad: list[BadSample]


def without_indices(pairs: list[tuple[Any, Any]]) -> tuple[list[Any], list[Any]]:
    return [sample for sample, _ in pairs], [index for _, index in pairs]


class Loose:
    """A batch's samples, each with its index, pickled and not collated."""

    def __init__(self, packed: bytes) -> None:
        self.packed = packed


class Fetching:
    """Runs a `Fetcher` where the user's DataLoader would."""

    def __init__(self, loader: DataLoader, fetcher: Fetcher, options: Options) -> None:
        self._original, self._fetcher, self._max_errors = loader, fetcher, options.max_errors
        self._remote = options.remote_for(loader, fetcher, is_stream=False)
        self.restart()

    def restart(self) -> None:
        """Lets go of persistent workers, whose copies of the dataset are out of date."""
        if self._remote:
            self._remote.refresh()
        self._feed = _Feed()
        self._loader = rebuild(
            self._original, self._fetcher, worker_init_fn=self._fetcher.init_worker, sampler=self._feed
        )

    def look(self) -> Contents:
        if self._remote:
            [(contents, error)] = self._remote.results(iter([()]), 0)
        elif not self._original.num_workers:
            contents, error = self._fetcher.look()
        else:
            # Here, the dataset would open files that its workers then share, and miss its worker_init_fn.
            contents, error = self._look_in_a_worker()
        if contents is None:
            raise error.unwrap() if isinstance(error, WorkerError) else error  # type: ignore[misc]
        return contents

    def _look_in_a_worker(self) -> tuple[Contents | None, Any]:
        fetcher = copy.copy(self._fetcher)  # A pass may be under way, and keeps its own log.
        options = {"num_workers": 1, "persistent_workers": False, "pin_memory": False, "timeout": 0}
        loader = rebuild(self._original, fetcher, worker_init_fn=fetcher.init_worker, sampler=[()], **options)
        if not self._max_errors:
            (answer,) = iterate(loader, 0)
            return answer
        fetcher.crashes = WorkersCrashLog(1)
        start = partial(iterate, seed=0, start=start_workers)
        return next(RestartingWorkers(lambda _: loader, fetcher.crashes, start))

    def pieces(
        self, steps: Iterator[tuple[Step, bool]], epoch: Epoch, key: int, spares: Any
    ) -> Iterator[Piece]:
        sent: deque[tuple[Step, Any]] = deque()  # The steps in flight, each with its request.
        budget = ErrorBudget(self._max_errors, "This rank")

        def requests() -> Iterator[Any]:
            for (step, loose), upcoming in self._with_upcoming(steps):
                skipping = (step.repeated, spares) if self._max_errors else None
                request = tuple(epoch), upcoming, key, step.indices, step.tickets, loose, skipping
                sent.append((step, request))
                yield request

        if self._remote:
            results = self._remote.results(requests(), key)
        elif self._original.num_workers and self._max_errors:
            results = self._from_restarting_workers(requests(), sent, key)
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
            step, _ = sent.popleft()
            indices, size, repeated = step.indices, len(step.tickets), step.repeated
            if type(indices) is not list:  # A batch sampler's may be an array.
                indices = indices.tolist() if hasattr(indices, "tolist") else list(indices)
            if type(batch) is WithoutBad:
                batch, indices, repeated, bad = batch
                error = budget.spend(bad, type(self._fetcher.dataset).__name__)
                size = len(indices)
            if error is not None:
                yield Piece(error=error.unwrap() if type(error) is WorkerError else error)
            elif type(batch) is Loose:
                yield Piece(batch.packed, size, loose=True)
            elif size or not self._max_errors:
                yield Piece(batch, size, step.position, repeated, indices=indices)

    def _with_upcoming(self, steps: Iterator[tuple[Step, bool]]) -> Iterator[tuple[tuple[Step, bool], Any]]:
        """Each step, with the indices that its worker announces to a dataset in a store."""
        if not reads_ahead(self._fetcher.dataset):
            return ((step, None) for step in steps)
        if not self._fetcher.by_index:  # The user's sampler may follow the training, so it is not run ahead.
            return ((step, step[0].indices) for step in steps)
        workers = self._remote.count if self._remote else max(1, self._original.num_workers)
        return with_upcoming(steps, lambda step: step[0].indices, workers)

    def _from_restarting_workers(
        self, requests: Iterator[Any], sent: deque[tuple[Step, Any]], key: int
    ) -> Iterator[Any]:
        """Under `max_errors`, a sample that ends its worker is a bad sample like any other."""
        crashes = self._fetcher.crashes
        # Persistent workers keep their log, unless it blames an index, which may now mean another sample.
        if crashes is None or crashes.has_deaths or not self._original.persistent_workers:
            crashes = WorkersCrashLog(self._original.num_workers)
            self.restart()

        def loader_for_the_rest(is_restart: bool) -> DataLoader:
            if is_restart:
                self.restart()
            self._fetcher.crashes = crashes
            self._feed.requests = chain([request for _, request in sent], requests)
            return self._loader

        return RestartingWorkers(
            loader_for_the_rest, crashes, partial(iterate, seed=key, start=start_workers)
        )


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


def whole_parts(dataset: Any, is_wanted: Callable[[Any], bool], depth: int = 8) -> list[Any]:
    """The outermost datasets that are wanted. One that is read only in part is left out.

    Its epoch could change which samples the part holds, and so leak a validation split into training.
    """
    if is_wanted(dataset):
        return [dataset]
    values = getattr(dataset, "__dict__", {}).values() if depth else ()
    groups = (
        list(value.values()) if type(value) is dict and len(value) < 4096 else value for value in values
    )
    lists = [group if type(group) in (list, tuple) else [group] for group in groups]
    inner = [
        item
        for items in lists
        if items and (isinstance(items[0], Dataset) or is_wanted(items[0]))
        for item in items
    ]
    if not inner or sum(map(length_of, inner)) != length_of(dataset):
        return []
    parts = (part for item in inner for part in whole_parts(item, is_wanted, depth - 1))
    return list({id(part): part for part in parts}.values())


def _seeds(key: int, tickets: Sequence[Any]) -> list[int]:
    return scramble(np.array(tickets, dtype=np.int64).view(np.uint64) + np.uint64(key)).tolist()
