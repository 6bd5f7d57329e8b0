"""`TarDataset`."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from torch.utils.data import Dataset

from ray_torchsource._core.storage import StrPath
from ray_torchsource._core.system import refuse_windows
from ray_torchsource._datasets.ahead import Guesser, ReadsAhead
from ray_torchsource._datasets.files.listing import Source
from ray_torchsource._datasets.keyed import Hashes, Indices
from ray_torchsource._datasets.remote.cache import cache_from
from ray_torchsource._datasets.tar.catalog import KEY, Catalog
from ray_torchsource._datasets.tar.fetching import SampleFetcher


class TarDataset(ReadsAhead, Dataset[Any]):
    """The samples of tar shards in WebDataset's layout, by index.

    `001.jpg` and `001.cls` in `train-0.tar` are `{"key": "train-0.tar/001", "jpg": b"...", "cls": b"7"}`.
    The first use of a shard reads its headers, and keeps an index of them in the user's cache folder.

    Args:
        shards: A folder, a glob pattern, a URI or a brace list such as "train-{000..099}.tar", or a list of
            paths, URIs or http(s) URLs.
        transform: A function of a sample's dict, such as one that decodes it. What it returns is the sample.
        cache_dir: A folder that keeps the samples fetched from a store, for all processes of a machine.
        cache_limit: The most that it takes, in bytes or as "50GB". By default, half of the free space.
    """

    def __init__(
        self,
        shards: Source,
        *,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        cache_dir: StrPath | None = None,
        cache_limit: int | str | None = None,
    ) -> None:
        refuse_windows("TarDataset")
        if not (transform is None or callable(transform)):
            raise TypeError(f"transform must be a function of a sample's dict, but got {transform!r}.")
        self.transform = transform
        cache = cache_from(cache_dir, cache_limit)
        self._catalog = Catalog(shards)
        self._fetcher = SampleFetcher(self._catalog, cache)
        if not self._catalog.shards.files.is_local:
            self._guesser = Guesser()

    def __repr__(self) -> str:
        return f"TarDataset({len(self._catalog.shards):,} shards, {len(self._catalog):,} samples)"

    def __len__(self) -> int:
        return len(self._catalog)

    def __getitem__(self, index: int) -> Any:
        (sample,) = self._samples([index])
        return sample

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        # A subclass's own `__getitem__` must run, though DataLoader prefers this method.
        if type(self).__getitem__ is not TarDataset.__getitem__:
            return self._announced_samples(indices)
        return self._samples(indices)

    def _samples(self, indices: Sequence[int]) -> list[Any]:
        checked = self._checked(indices)
        self._guess_after(indices)
        samples = self._fetcher.fetch(checked)
        if self.transform is None:
            return samples
        return [self.transform(sample) for sample in samples]

    def _announce(self, indices: Sequence[int]) -> None:
        self._fetcher.announce(self._checked(indices))

    def _checked(self, indices: Sequence[int]) -> Indices:
        """The indices, with negative ones counted from the end."""
        length = len(self._catalog)
        numbers = list(map(operator.index, indices))
        for index in numbers:
            if not -length <= index < length:
                raise IndexError(f"The index {index} is out of range for a TarDataset of {length:,} samples.")
        return np.array(numbers, np.int64) % length

    def _keyed(self) -> "_KeyedSamples":
        return _KeyedSamples(self)


class _KeyedSamples:
    """A `TarDataset`'s keys and stamps, from its indexes and its listing."""

    kind = "the shard and name"

    def __init__(self, dataset: TarDataset) -> None:
        self._catalog = dataset._catalog
        # A transform or a subclass may put another value in that field.
        is_plain = dataset.transform is None and type(dataset) is TarDataset
        self.field = KEY if is_plain else None

    def __len__(self) -> int:
        return len(self._catalog)

    def keys(self, indices: Indices) -> pa.Array:
        return self._catalog.keys(indices)

    def stamps(self, indices: Indices) -> Hashes | None:
        return self._catalog.stamps(indices)

    def shards(self, indices: Indices) -> Indices:
        return self._catalog.locate(indices)[0]

    def outline(self) -> list[str]:
        return self._catalog.outline()
