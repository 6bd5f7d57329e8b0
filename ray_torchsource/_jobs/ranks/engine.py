"""The engine of one rank: the local one, on the rank's part of the machine."""

import os
import threading
from dataclasses import replace

import torch

from ray_torchsource._core.cores import cores
from ray_torchsource._core.fingerprint import checksum
from ray_torchsource._core.launchers import own_rank, share_of_cores
from ray_torchsource._core.seeding import in_turn
from ray_torchsource._core.torch_compat.web_dataset import shard_urls
from ray_torchsource._datasets.keyed import keyed_of, shards_of
from ray_torchsource._jobs.local.engine import LocalEngine, is_read_once
from ray_torchsource._jobs.settings import Job
from ray_torchsource._jobs.survey import Inventory, Survey
from ray_torchsource._reading.streams import Shard
from ray_torchsource._reading.streams.disjoint import Heads, giving_up_harmful_looks
from ray_torchsource._scoring.scorer import Scorer
from ray_torchsource._store.folder import Folder
from ray_torchsource._store.keys import Indices


class RankEngine(LocalEngine):
    """Its GPU is the one that `resolve_device` gives any process of a launcher."""

    def __init__(self, job: Job, folder: Folder) -> None:
        super().__init__(job, folder)
        share = share_of_cores(cores())
        if job.num_workers is None:
            self._workers.count = min(self._workers.count, share)
        threads = torch.get_num_threads()
        is_main_thread = threading.current_thread() is threading.main_thread()
        if threads > share and is_main_thread and "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(share)
            self._to_close.callback(torch.set_num_threads, threads)

    def survey(self, survey: Survey) -> Inventory:
        ranks = own_rank().count
        inventory = super().survey(replace(survey, ranks=ranks))
        if ranks > 1 and self._job.options.sharding == "none" and shard_urls(self._dataset) is not None:
            raise ValueError(
                'With sharding="none" only rank 0 reads, and a WebDataset may give it only its own files. '
                'Pass sharding="worker_info", which divides the files among the ranks.'
            )
        return inventory

    def finish_scoring(self) -> Scorer | None:
        """The last rank may have to take on other shares afterwards, and then borrows the model again."""
        scorer = super().finish_scoring()
        self._segment_scorer = None
        return scorer

    def probe_of_stream(self) -> int:
        """A digest of how a stream begins, or 0 where a look would take a sample for good."""
        if (urls := shard_urls(self._dataset)) is not None:  # Each machine may keep them in another folder.
            return 1 + checksum([os.path.basename(url).partition("?")[0] for url in urls])
        if is_read_once(self._job.data):
            return 0
        factory = self._factory
        heads = Heads(factory.for_a_look().build, self._job.options.sharding, by_factory=factory.takes_shard)
        with in_turn(), giving_up_harmful_looks(factory.name):
            for sample in heads.take(Shard(0, 1, epoch=self._job.options.epoch), 1):
                # Other processors round differently.
                leaves = [(leaf.exact, [f"{x:.2g}" for x in leaf.floats]) for leaf in sample.values()]
                return 1 + checksum(repr(leaves))
        return 0

    def shards_of(self, indices: Indices) -> Indices | None:
        """For a map-style dataset: the tar shard of each sample, if it has such."""
        return shards_of(keyed_of(self._dataset), indices)
