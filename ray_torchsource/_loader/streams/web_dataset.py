"""A WebDataset, split by its tar files, or else straight after they are unpacked."""

import copy
from collections.abc import Callable, Iterator
from itertools import islice, takewhile
from typing import Any

from torch.utils.data import get_worker_info

from ray_torchsource._core.permutation import mix
from ray_torchsource._core.torch_compat.web_dataset import with_one_node
from ray_torchsource._core.torch_compat.workers import EmulatedWorker, Replaced, worker_info_as
from ray_torchsource._loader.streams.base import Form, Opening, Setting, Stream, Task, tell_epoch, within_rank
from ray_torchsource._loader.streams.dealer import Dealer, Prover, own_sources, share_of
from ray_torchsource._loader.streams.unsplit import may_split_by_rank, without_root
from ray_torchsource._loader.streams.web_stages import flat_stages, is_pipeline, name_of, seeded, shuffles
from ray_torchsource._reading.sameness.sample_digests import digest

# We take each reader's share ourselves, and a reader may rightly have none.
_LEFT_OUT = ("split_by_node", "split_by_worker", "single_node_only", "check_empty")
_UNPACKING = ("group_by_keys", "tarfile_samples")
_OPENING = ("StreamingOpen", "FileCache", "tarfile_samples", "url_opener")
_SOURCES = ("SimpleShardList", "ResampledShards")


def is_web_dataset(dataset: Any) -> bool:
    """Whether it is one whose tar files we can see, and whose own stages alone pass them on.

    A stage of the user's among those may be a splitter.
    """
    if not (is_pipeline(dataset) and dataset.pipeline):
        return False
    names = list(map(name_of, flat_stages(dataset)))
    before_opening = takewhile(lambda name: name not in _OPENING, names)
    return names[0] in _SOURCES and "" not in before_opening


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

    def first_form(self, rank: int, gather: Callable[[Any], list[Any]]) -> int:
        stages = flat_stages(self.dataset)
        picking = [stage for stage in stages if name_of(stage) in ("", "_select")]
        is_suspect = name_of(stages[0]) != "ResampledShards" and may_split_by_rank(picking, rank, gather)
        return Form.WHOLE_ON_EACH_RANK if is_suspect and not self._trusts else Form.UNKNOWN

    def is_dealt_by_sample(self) -> bool:
        return not self._can_split(flat_stages(self.dataset))

    def open(self, task: Task, setting: Setting) -> Opening:
        given = flat_stages(self.dataset)
        stages = [stage for stage in given if name_of(stage) not in _LEFT_OUT]
        task, opening = within_rank(task)
        opening.follows_seed = shuffles(given)
        opening.around = Replaced(*with_one_node())
        if name_of(stages[0]) == "ResampledShards":
            stages = self._resampled(stages, task)
        elif not self._can_split(given):
            if task.worker:
                return opening
            if opening.copies == 1:
                opening.shard, opening.copy, opening.copies = 0, task.share, task.sharers
            alone = EmulatedWorker(0, 1, task.epoch_seed >> 2, self.dataset) if get_worker_info() else None
            opening.around = Replaced(worker_info_as(alone), *with_one_node())
            stages = self._seeded(given, task, 0)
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
        # With a splitter by node, the user has meant each reader to count its own samples.
        is_per_reader = "split_by_node" in names
        if self.dataset.nsamples > 0 and not is_per_reader:
            return False  # `with_epoch`
        if any(getattr(stage, "f", None) is islice for stage in stages) and not (
            is_per_reader or self._trusts
        ):
            return False  # `slice`
        has_splitter = not names.isdisjoint(("split_by_worker", "split_by_node"))
        return self._trusts or "" not in names or has_splitter

    def _seeded(self, stages: list[Any], task: Task, group: int) -> list[Any]:
        """What comes before a cache runs only once, so it must not depend on the epoch."""
        cached = max((at + 1 for at, stage in enumerate(stages) if name_of(stage) == "Cached"), default=0)
        once = seeded(self.dataset, stages[:cached], mix(task.seed, group, 1), 0)
        return once + seeded(self.dataset, stages[cached:], mix(task.epoch_seed, group), task.epoch)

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
        stages = self._seeded([source, *stages[1:]], task, share.group)
        if share.copies == 1:
            return stages
        unpacking = [at for at, stage in enumerate(stages) if name_of(stage) in _UNPACKING]
        at = unpacking[-1] + 1 if unpacking else len(stages)
        prover = Prover(f"files{share.group}", share.copies, opening.proofs)
        dealer = Dealer(share.copy, share.copies, prover, seed=mix(task.epoch_seed, share.group))
        return [*stages[:at], dealer, *stages[at:]]
