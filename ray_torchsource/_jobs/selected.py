"""The samples that one pass reads of a map-style dataset, as a dataset of their own."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import Subset

from ray_torchsource._core.permutation import mix
from ray_torchsource._core.torch_compat.workers import as_the_only_worker
from ray_torchsource._datasets.ahead import Guesser, ReadsAhead, announce, reads_ahead
from ray_torchsource._jobs.listing import key_of_bad_sample, listed_keys
from ray_torchsource._jobs.settings import FieldOrFunction
from ray_torchsource._jobs.survey import runs
from ray_torchsource._jobs.work import Work
from ray_torchsource._reading.factory import Factory
from ray_torchsource._reading.options import SAMPLE_DRAWS, ReadOptions
from ray_torchsource._reading.reader import SampleReader, has_getitems
from ray_torchsource._reading.samples import Failure
from ray_torchsource._reading.seeder import Seeder
from ray_torchsource._reading.streams import Shard
from ray_torchsource._store.keys import digests_of


class Selected(ReadsAhead):
    """Read by position. A sample that fails comes as a `Failure`.

    A sample's draws follow its key, so they stay as files are added.

    Args:
        dataset: The job's.
        work: Which samples are selected.
        options, key: The job's.
        reader_options: For the `SampleReader`, where no other reader goes around this dataset.
    """

    def __init__(
        self, dataset: Any, work: Work, options: ReadOptions, key: FieldOrFunction, **reader_options: Any
    ) -> None:
        self.dataset = dataset
        self.batched = has_getitems(dataset)
        self._work = work
        self._key_column = key if isinstance(key, str) and work.keys is None else None
        self._seed = mix(options.seed or 0, options.epoch or 0, SAMPLE_DRAWS)
        self._gives_lists = False
        if reads_ahead(dataset):
            self._guesser = Guesser()
        # Threads share the generators, so their samples cannot be seeded.
        seeder = Seeder(dataset, drawn=()) if options.io_threads == 1 else None
        self._reader = SampleReader(dataset, seeder=seeder, decodes_images=True, **reader_options)

    @property
    def name_in_messages(self) -> str:
        """Tells a read to speak of the user's dataset, and not of this class."""
        return type(self.dataset).__name__

    @property
    def fetches_singly(self) -> bool:
        """Tells a read that `__getitems__` is only a loop here."""
        return not self.batched

    @property
    def room_left(self) -> int | None:
        """Of the last `read`, if that has measured its samples."""
        return self._reader.room_left

    def __len__(self) -> int:
        return len(self._work.indices)

    def __getitem__(self, position: int) -> Any:
        (sample,) = self.read([position])
        return sample

    def __getitems__(self, positions: list[int]) -> list[Any]:
        return self.read(positions)

    def read(self, positions: list[int], room: int | None = None) -> list[Any]:
        """As `SampleReader.read`."""
        indices = self._work.indices[positions].tolist()
        if self._guesser is not None:  # Or the dataset might guess at samples that are not selected.
            announce(self.dataset, indices)
        self._reader.batched = self.batched and len(indices) > 1 and self._has_shown_lists(indices)
        samples = self._reader.read(indices, partial(self._seeds, positions), room)
        if self._key_column is not None and Failure in set(map(type, samples)):
            return list(map(self._with_key, indices, samples))
        return samples

    def expect(self, positions: range) -> None:
        """Announces a worker's chunk, and those that it is likely to get next."""
        if self._guesser is not None:
            self._announce(positions)
            self._guess_after(positions)

    def _announce(self, indices: Sequence[int]) -> None:
        announce(self.dataset, self._work.indices[list(indices)].tolist())

    def _seeds(self, positions: list[int]) -> list[int]:
        numbers: Any = self._work.indices[positions]
        if self._work.keys is not None and self._work.source.has_names:
            numbers = digests_of(self._work.keys_at(np.array(positions)))[:, 0]
        return [mix(self._seed, number) for number in numbers.tolist()]

    def _has_shown_lists(self, indices: list[int]) -> bool:
        """Some `__getitems__` give a collated batch. Its fields, unlike samples, are always as many."""
        if not self._gives_lists:
            with contextlib.suppress(Exception):  # The sample may be bad, so the next ones are tried too.
                found = [self._reader.together(indices[:1] * count) for count in (1, 2)]
                self._gives_lists = [isinstance(f, list | tuple) and len(f) for f in found] == [1, 2]
                self.batched = self._gives_lists
        return self._gives_lists

    def _with_key(self, index: int, sample: Any) -> Any:
        if isinstance(sample, Failure) and self._key_column is not None:
            with contextlib.suppress(Exception):  # The table itself may be what cannot be read.
                return replace(sample, key=key_of_bad_sample(self.dataset, self._key_column, index))
        return sample


class _SelectedInAWorker(Selected):
    """For a dataset that a `worker_init_fn` has set up. It may ask `get_worker_info()` for each sample."""

    def read(self, positions: list[int], room: int | None = None) -> list[Any]:
        with as_the_only_worker(self.dataset):
            return super().read(positions, room)


def selecting(
    factory: Factory,
    work: Work,
    options: ReadOptions,
    key: FieldOrFunction,
    gathers: Callable[[Any], Any],
    *,
    as_a_worker: bool,
) -> Callable[[], Any]:
    """A factory of the selected samples, which checks each new build against the keys that were listed.

    `gathers` tells of a dataset whether its samples are to be read as stacked fields. With
    `as_a_worker`, `get_worker_info()` answers while they are fetched.
    """

    def build() -> Any:
        dataset = work.source.readable(factory.build(Shard(0, 1, epoch=options.epoch)))
        is_same = len(dataset) == work.source.length
        if not (is_same and (factory.is_snapshot or _has_the_keys(dataset, work, key))):
            raise ValueError(
                f"A worker's {work.source.name} has other samples than the one whose keys were listed. If "
                "files were added meanwhile, call again. Otherwise sort what comes from os.listdir, glob or "
                "a set."
            )
        if gathers(dataset):
            return Subset(dataset, work.indices)  # type: ignore[arg-type]
        if as_a_worker and options.io_threads == 1:  # Threads would undo each other's answer.
            return _SelectedInAWorker(dataset, work, options, key)
        return Selected(dataset, work, options, key)

    build.is_snapshot = factory.is_snapshot  # type: ignore[attr-defined]
    return build


def _has_the_keys(dataset: Any, work: Work, key: FieldOrFunction) -> bool:
    listing = listed_keys(dataset, key)
    if listing is None or work.keys is None:
        return work.keys is None
    positions = np.arange(len(work.indices))
    return all(
        listing.keys(work.indices[run]).equals(work.keys_at(positions[run])) for run in runs(len(positions))
    )
