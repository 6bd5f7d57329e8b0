"""A map-style dataset's samples that are left to do, as a dataset of their own."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch.utils.data import Subset

from ray_torchsource._core.permutation import mix
from ray_torchsource._datasets.factory import Factory
from ray_torchsource._datasets.indexed import Failure, Fetcher, SeededFetcher, has_getitems
from ray_torchsource._datasets.options import SAMPLE_DRAWS, ReadOptions
from ray_torchsource._datasets.stacked import find_gather
from ray_torchsource._datasets.streams import Shard
from ray_torchsource._jobs.keys import KeyArgument, digests_of, listing_of
from ray_torchsource._jobs.work import Work

_CHECKED_AT_ONCE = 2**18
_MOST_FIELDS = 7


class Selected:
    """Read by position in the work. A sample's draws follow its key, so they stay as files are added."""

    def __init__(self, dataset: Any, work: Work, options: ReadOptions) -> None:
        self.dataset, self._work, self._identities = dataset, work, dict[int, int]()
        self.batched = has_getitems(dataset)
        self._fetcher = Fetcher(dataset)
        if options.io_threads == 1:  # Threads share the generators.
            self._fetcher = SeededFetcher(
                dataset,
                batched=False,
                key=mix(options.seed or 0, options.epoch or 0, SAMPLE_DRAWS),
                draws=frozenset(),
                unread=self._same,
                identity=self._identities.__getitem__,
            )

    @property
    def fetches_singly(self) -> bool:
        """Tells a read that `__getitems__` is only a loop here."""
        return not self.batched

    def _same(self) -> Any:
        return self.dataset

    def __len__(self) -> int:
        return len(self._work.indices)

    def __getitem__(self, position: int) -> Any:
        (sample,) = self.__getitems__([position])
        if isinstance(sample, Failure):
            raise sample.error
        return sample

    def __getitems__(self, positions: list[int]) -> list[Any]:
        """A sample that fails is a `Failure`."""
        indices, keys = self._work.indices[positions].tolist(), self._work.keys
        if isinstance(self._fetcher, SeededFetcher):
            own = indices if keys is None else digests_of(self._work.keys_at(positions))[:, 0].tolist()
            self._identities.clear()
            self._identities.update(zip(indices, own, strict=True))
        # Some `__getitems__` give a collated batch, whose few fields could pass for as many samples.
        self._fetcher.batched = self.batched and len(indices) > _MOST_FIELDS
        return self._fetcher.many(indices)


def selecting(factory: Factory, work: Work, options: ReadOptions, key: KeyArgument) -> Callable[[], Any]:
    """A factory of the selected samples, which checks each new build against the keys that were listed."""

    def build() -> Any:
        dataset = factory.build(Shard(0, 1, epoch=options.epoch))
        if len(dataset) != work.length or not (factory.is_snapshot or _has_the_keys(dataset, work, key)):
            raise ValueError(
                f"A worker's {work.name} has other samples than the one whose keys were listed. If files "
                "were added meanwhile, call again. Otherwise sort what comes from os.listdir, glob or a set."
            )
        return Subset(dataset, work.indices) if find_gather(dataset) else Selected(dataset, work, options)  # type: ignore[arg-type]

    return build


def _has_the_keys(dataset: Any, work: Work, key: KeyArgument) -> bool:
    if (listing := listing_of(dataset, key)) is None:
        return work.keys is None
    runs = (
        np.arange(at, min(at + _CHECKED_AT_ONCE, len(work.indices)))
        for at in range(0, len(work.indices), _CHECKED_AT_ONCE)
    )
    return all(listing.keys(work.indices[run]).equals(work.keys_at(run)) for run in runs)
