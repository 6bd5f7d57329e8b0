"""The samples that one pass reads of a map-style dataset, as a dataset of their own."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import Subset

from ray_torchsource._core.permutation import mix
from ray_torchsource._jobs.listing import key_of_bad_sample, listed_keys
from ray_torchsource._jobs.settings import FieldOrFunction
from ray_torchsource._jobs.survey import runs
from ray_torchsource._jobs.work import Work
from ray_torchsource._reading.factory import Factory
from ray_torchsource._reading.indexed import Failure, Fetcher, SeededFetcher, has_getitems, is_good
from ray_torchsource._reading.lazy_images import with_images_loaded
from ray_torchsource._reading.options import SAMPLE_DRAWS, ReadOptions
from ray_torchsource._reading.streams import Shard
from ray_torchsource._store.keys import digests_of


class Selected:
    """Read by position. A sample that fails comes as a `Failure`.

    A sample's draws follow its key, so they stay as files are added.

    Args:
        dataset: The job's.
        work: Which samples are selected.
        options, key: The job's.
        fetched: What to fetch from in the dataset's place, for a caller that watches each fetch.
    """

    def __init__(
        self, dataset: Any, work: Work, options: ReadOptions, key: FieldOrFunction, fetched: Any = None
    ) -> None:
        self.dataset = dataset
        self.batched = has_getitems(dataset)
        self._work = work
        self._key_column = key if isinstance(key, str) and work.keys is None else None
        self._fetched = dataset if fetched is None else fetched
        self._seeds: dict[int, int] = {}  # For each index in hand, the number that its draws follow.
        self._gives_lists = False
        self._fetcher = Fetcher(self._fetched)
        if options.io_threads == 1:  # Threads share the generators.
            self._fetcher = SeededFetcher(
                self._fetched,
                batched=False,
                key=mix(options.seed or 0, options.epoch or 0, SAMPLE_DRAWS),
                draws=frozenset(),
                unread=self._same,
                identity=self._seeds.__getitem__,
            )

    @property
    def fetches_singly(self) -> bool:
        """Tells a read that `__getitems__` is only a loop here."""
        return not self.batched

    def _same(self) -> Any:
        return self._fetched

    def __len__(self) -> int:
        return len(self._work.indices)

    def __getitem__(self, position: int) -> Any:
        (sample,) = self.__getitems__([position])
        return sample

    def __getitems__(self, positions: list[int]) -> list[Any]:
        indices = self._work.indices[positions].tolist()
        if isinstance(self._fetcher, SeededFetcher):
            self._seeds.clear()
            self._seeds.update(zip(indices, self._seeds_of(positions, indices), strict=True))
        self._fetcher.batched = self.batched and len(indices) > 1 and self._has_shown_lists(indices)
        samples = self._fetcher.many(indices)
        if self._key_column is not None and Failure in set(map(type, samples)):
            return list(map(self._with_key, indices, samples))
        return samples

    def _seeds_of(self, positions: list[int], indices: list[int]) -> list[int]:
        if self._work.keys is None or not self._work.source.has_names:
            return indices
        return digests_of(self._work.keys_at(np.array(positions)))[:, 0].tolist()

    def _has_shown_lists(self, indices: list[int]) -> bool:
        """Some `__getitems__` give a collated batch. Its fields, unlike samples, are always as many."""
        if not self._gives_lists:
            with contextlib.suppress(Exception):  # The sample may be bad, so the next ones are tried too.
                found = [self._fetched.__getitems__(indices[:1] * count) for count in (1, 2)]
                self._gives_lists = [isinstance(f, list | tuple) and len(f) for f in found] == [1, 2]
                self.batched = self._gives_lists
        return self._gives_lists

    def _with_key(self, index: int, sample: Any) -> Any:
        if isinstance(sample, Failure) and self._key_column is not None:
            with contextlib.suppress(Exception):  # The table itself may be what cannot be read.
                return replace(sample, key=key_of_bad_sample(self.dataset, self._key_column, index))
        return sample


def selecting(
    factory: Factory, work: Work, options: ReadOptions, key: FieldOrFunction, gathers: Callable[[Any], Any]
) -> Callable[[], Any]:
    """A factory of the selected samples, which checks each new build against the keys that were listed.

    `gathers` tells of a dataset whether its samples are to be read as stacked fields.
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
        return _WithImagesLoaded(dataset, work, options, key)

    build.is_snapshot = factory.is_snapshot  # type: ignore[attr-defined]
    return build


class _WithImagesLoaded(Selected):
    """For a read on Ray, which holds a whole block of samples."""

    _has_images = True

    def __getitems__(self, positions: list[int]) -> list[Any]:
        samples = super().__getitems__(positions)
        for row, sample in enumerate(samples):
            if not self._has_images:
                break
            if is_good(sample):
                samples[row], self._has_images = with_images_loaded(sample)
        return samples


def _has_the_keys(dataset: Any, work: Work, key: FieldOrFunction) -> bool:
    listing = listed_keys(dataset, key)
    if listing is None or work.keys is None:
        return work.keys is None
    positions = np.arange(len(work.indices))
    return all(
        listing.keys(work.indices[run]).equals(work.keys_at(positions[run])) for run in runs(len(positions))
    )
