"""A WebDataset, split by its tar files, or else straight after they are unpacked."""

import copy
from collections.abc import Iterator
from typing import Any

from ray_torchsource._core.permutation import mix
from ray_torchsource._core.torch_compat.web_dataset import with_one_node
from ray_torchsource._core.torch_compat.workers import Replaced, worker_info_as
from ray_torchsource._loader.digests import digest
from ray_torchsource._loader.streams.base import Opening, Setting, Stream, Task, tell_epoch
from ray_torchsource._loader.streams.dealer import Dealer, Prover, own_sources, share_of
from ray_torchsource._loader.streams.unsplit import without_root
from ray_torchsource._loader.streams.web_stages import flat_stages, is_pipeline, name_of, seeded, shuffles

# We take each reader's share ourselves, and a reader may rightly have none.
_LEFT_OUT = ("split_by_node", "split_by_worker", "single_node_only", "check_empty")
_UNPACKING = ("group_by_keys", "tarfile_samples")
_SOURCES = ("SimpleShardList", "ResampledShards")


def is_web_dataset(dataset: Any) -> bool:
    """Whether it is one whose list of tar files we can see."""
    return is_pipeline(dataset) and bool(dataset.pipeline) and name_of(flat_stages(dataset)[0]) in _SOURCES


class WebDatasetStream(Stream):
    """With `trusts`, the user has said that each reader may run every stage on its own share."""

    already_split = False

    def __init__(self, dataset: Any, *, trusts: bool) -> None:
        self.dataset = dataset
        self._trusts = trusts

    def describe(self, seed: int) -> dict[str, int]:
        source = flat_stages(self.dataset)[0]
        if name_of(source) == "ResampledShards":
            return {}
        return {"digest of its tar files' names": digest(sorted(without_root(source.urls)))}

    def is_dealt_by_sample(self) -> bool:
        return not self._can_split(flat_stages(self.dataset))

    def open(self, task: Task, setting: Setting) -> Opening:
        given = flat_stages(self.dataset)
        stages = [stage for stage in given if name_of(stage) not in _LEFT_OUT]
        opening = Opening(None, task.reader, follows_seed=shuffles(given))
        opening.around = Replaced(worker_info_as(None), *with_one_node())
        if name_of(stages[0]) == "ResampledShards":
            stages = self._resampled(stages, task)
        elif not self._can_split(given):
            if task.worker:
                return opening
            opening.shard, opening.copy, opening.copies = 0, task.share, task.sharers
            stages = seeded(self.dataset, given, task.epoch_seed, task.epoch)
        elif not (stages := self._share(stages, task, opening)):
            return opening

        def samples() -> Iterator[Any]:
            tell_epoch(self.dataset, task)
            pipeline = copy.copy(self.dataset)
            pipeline.pipeline = stages
            return iter(pipeline)

        opening.samples = samples
        return opening

    def _can_split(self, stages: list[Any]) -> bool:
        """Not where samples are picked by their number, or by a stage that may never have seen a share."""
        names = set(map(name_of, stages))
        if name_of(stages[0]) == "ResampledShards":
            return True
        if self.dataset.nsamples > 0 or any(getattr(s, "f", None).__class__ is type for s in stages):
            return False  # `with_epoch`, or `slice`, whose function is the class `islice`.
        return self._trusts or "" not in names or not names.isdisjoint(("split_by_worker", "split_by_node"))

    def _resampled(self, stages: list[Any], task: Task) -> list[Any]:
        """Each reader draws its own files, so nothing promises a sample once."""
        source = copy.copy(stages[0])
        source.worker_seed = lambda: task.reader
        return seeded(self.dataset, [source, *stages[1:]], mix(task.epoch_seed, task.reader), task.epoch)

    def _share(self, stages: list[Any], task: Task, opening: Opening) -> list[Any]:
        urls = stages[0].urls
        if (share := share_of(task, len(urls), workers_may_copy=False)) is None:
            return []
        # A reader that has cached its samples must keep its files.
        is_shuffled = shuffles(stages) and "Cached" not in map(name_of, stages)
        source = copy.copy(stages[0])
        source.urls = [urls[at] for at in own_sources(urls, share, task, shuffled=is_shuffled)]
        if share.copies > 1:
            source.urls.sort()
        stages = seeded(self.dataset, [source, *stages[1:]], mix(task.epoch_seed, share.group), task.epoch)
        if share.copies == 1:
            return stages
        unpacking = [at for at, stage in enumerate(stages) if name_of(stage) in _UNPACKING]
        at = unpacking[-1] + 1 if unpacking else len(stages)
        prover = Prover(f"files{share.group}", share.copies, opening.proofs)
        dealer = Dealer(share.copy, share.copies, prover, seed=mix(task.epoch_seed, share.group))
        return [*stages[:at], dealer, *stages[at:]]
