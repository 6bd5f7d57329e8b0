"""The one reader of a map-style dataset. `from_torch`, the jobs and the loader all fetch through it.

For each index it takes these steps. A caller turns on those that it needs.

1. A sample that has ended its process before is not fetched again (`crashes.py`).
2. The random generators are seeded by the caller's formula (`seeder.py`).
3. The dataset gives the sample. An error becomes a `Failure` in its place.
4. An image that Pillow has only opened is decoded (`lazy_images.py`).
5. The sample is copied, if the dataset may overwrite it (`reuse.py`).
6. A bad sample is tried again.

What becomes of a sample that is still bad is for the caller's `ErrorBudget` to say.
"""

import reprlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from torch.utils.data import Subset

from ray_torchsource._columns.layout import is_structured
from ray_torchsource._core.hangs import named_if_stuck
from ray_torchsource._core.storage import redact
from ray_torchsource._reading.basket import sample_bytes
from ray_torchsource._reading.crashes import CrashLog
from ray_torchsource._reading.file_names import file_of
from ray_torchsource._reading.lazy_images import with_images_loaded
from ray_torchsource._reading.reuse import ReuseGuard
from ray_torchsource._reading.samples import Failure, is_good
from ray_torchsource._reading.seeder import Seed, Seeder

# Works out each sample's seed by the caller's formula. It is called only if the samples draw.
Seeds = Callable[[], Sequence[int]]


def has_getitems(dataset: Any) -> bool:
    """Whether `__getitems__` exists, and no subclass has put another `__getitem__` over it."""
    for cls in type(dataset).__mro__:
        if callable(vars(cls).get("__getitems__")):
            return cls is not Subset or has_getitems(dataset.dataset)
        if "__getitem__" in vars(cls):
            break
    return False


def _sample_in_hand(variables: dict[str, Any]) -> str:
    dataset = variables["self"].dataset
    name = type(dataset).__name__
    if "index" not in variables:
        return f"One of the samples {reprlib.repr(variables['indices'])} of {name}"
    words = f"Sample {variables['index']} of {name}"
    if file := file_of(dataset, variables["index"]):
        words += f" ({redact(file)})"
    return words


class SampleReader:
    """Reads samples by index.

    Args:
        dataset: Any map-style dataset.
        batched: Ask `__getitems__` for several samples at once, where none of them needs a seed.
        seeder: Seeds each sample. Without one, samples draw from whatever state they find.
        retries: Further tries of a bad sample.
        raises: Let a sample's error go through, as a `DataLoader` does, instead of giving a `Failure`.
        decodes_images: Decode lazy images at once, so that a damaged one is a bad sample.
        guard: Copies the samples that the dataset may overwrite while the caller holds them.
        crashes: Where to note each fetch, and to learn which samples end their process.
    """

    def __init__(
        self,
        dataset: Any,
        *,
        batched: bool = False,
        seeder: Seeder | None = None,
        retries: int = 0,
        raises: bool = False,
        decodes_images: bool = False,
        guard: ReuseGuard | None = None,
        crashes: CrashLog | None = None,
    ) -> None:
        self.dataset = dataset
        self.batched = batched
        self._seeder = seeder
        self.room_left: int | None = None
        self._retries = retries
        self._raises = raises
        self._decodes_images = decodes_images
        self._guard = guard
        self._crashes = crashes
        self._none_is_bad: bool | None = None  # Unknown until a good sample has come.

    def read(self, indices: Sequence[Any], seeds: Seeds = list, room: int | None = None) -> list[Any]:
        """A sample or a `Failure` for each index.

        A reader with a seeder needs `seeds`. With `room`, samples that are fetched one by one stop once they
        take that many bytes, and `room_left` then says how many they have left.
        """
        self.room_left = None
        if self._retries:
            seeds = cache(seeds)
        samples = self._seeded(indices, seeds, room)
        for _ in range(self._retries):
            for row in self._rows_to_retry(samples):
                samples[row] = self._fetched_again(indices, seeds, row)
        return samples

    def _fetched_again(self, indices: Sequence[Any], seeds: Seeds, row: int) -> Any:
        (sample,) = self._seeded([indices[row]], lambda: [seeds()[row]], None)
        return sample

    def _seeded(self, indices: Sequence[Any], seeds: Seeds, room: int | None) -> list[Any]:
        def fetch(seed: Seed | None) -> list[Any]:
            if seed is not None:
                return self.one_by_one(indices, seed, seeds(), room)
            return self._batch_of_samples(indices) or self.one_by_one(indices, room=room)

        if self._seeder is None:
            return fetch(None)
        return self._seeder.run(fetch)

    def _rows_to_retry(self, samples: list[Any]) -> list[int]:
        """Among single values, such as texts, a None is a value as well."""
        if self._none_is_bad is None:
            self._none_is_bad = next(map(is_structured, filter(is_good, samples)), None)
        if self._none_is_bad is False:
            return [row for row, sample in enumerate(samples) if isinstance(sample, Failure)]
        return [row for row, sample in enumerate(samples) if not is_good(sample)]

    def _batch_of_samples(self, indices: Sequence[Any]) -> list[Any] | None:
        """None where the samples are to be fetched one by one, which also finds the one at fault."""
        if not self.batched:
            return None
        with suppress(Exception):
            samples = self.together(indices)
            if isinstance(samples, list | tuple) and len(samples) == len(indices):
                if self._guard is not None and not self._guard.is_idle:
                    samples = list(map(self._guard.keep, samples))
                return list(samples)
        return None

    @named_if_stuck(_sample_in_hand)
    def together(self, indices: Sequence[Any]) -> Any:
        """Whatever `__getitems__` gives, which may be a collated batch. Its errors go through."""
        if self._crashes:
            self._crashes.enter_batch(indices)
        samples = self.dataset.__getitems__(indices)
        if self._decodes_images and type(samples) in (list, tuple):
            samples = type(samples)(map(with_images_loaded, samples))
        if self._crashes:
            self._crashes.leave()
        return samples

    @named_if_stuck(_sample_in_hand)
    def one_by_one(
        self,
        indices: Sequence[Any],
        seed: Seed | None = None,
        seeds: Sequence[int] = (),
        room: int | None = None,
    ) -> list[Any]:
        """Tries each index once. `seed` is called before each fetch, with that sample's number in `seeds`.

        The loader calls this from inside a seeder of its own, which covers `collate_fn` as well.
        """
        # The loop uses only local names, since it takes a good part of a cheap sample's time.
        dataset = self.dataset
        crashes = self._crashes
        guard = None if self._guard is None or self._guard.is_idle else self._guard
        samples: list[Any] = []
        for index in indices:
            try:
                if crashes:
                    crashes.enter(index)
                if seed:
                    seed(seeds[len(samples)])
                sample = dataset[index]
            except Exception as error:
                if self._raises:
                    raise
                sample = Failure(error)
            if self._decodes_images:
                sample = with_images_loaded(sample)
            samples.append(guard.keep(sample) if guard else sample)
            if room is not None:
                room -= sample_bytes(sample)
                if room <= 0:
                    break
        if crashes:
            crashes.leave()
        self.room_left = room
        return samples
