"""A Hugging Face `IterableDataset`, split at its sources or else before its costly steps."""

from collections.abc import Iterator
from typing import Any

from ray_torchsource._core.torch_compat.hugging_face import reshuffles_safely
from ray_torchsource._core.torch_compat.workers import Replaced, worker_info_as
from ray_torchsource._loader.digests import digest
from ray_torchsource._loader.streams.base import Opening, Setting, Stream, Task


class HuggingFaceStream(Stream):
    """With `trusts`, the user has said that each reader may run every step on its own sources."""

    already_split = False

    def __init__(self, dataset: Any, *, trusts: bool) -> None:
        # These import `datasets`, which the user has, by now.
        from ray_torchsource._loader.streams.hugging_face_graph import Names

        self.dataset = dataset
        self._trusts = trusts
        self._names = Names()

    def before_workers(self, task: Task) -> None:
        if task.sharers > 1:
            self.describe(task.seed)  # The workers then find the sources' names made.

    def pass_on(self, task: Task) -> None:
        """It holds no dataset of ours, unless a generator does."""
        from ray_torchsource._loader.streams.hugging_face_graph import has_users_source

        if has_users_source(self.dataset._ex_iterable):
            super().pass_on(task)

    def describe(self, seed: int) -> dict[str, int]:
        return {"digest of its data sources": digest(sorted(self._names.of(self.dataset._ex_iterable)))}

    def open(self, task: Task, setting: Setting) -> Opening:
        from ray_torchsource._loader.streams import hugging_face_graph as graph
        from ray_torchsource._loader.streams.hugging_face_split import Splitter

        opening = Opening(None, task.reader, around=Replaced(worker_info_as(None)))
        step = self.dataset._ex_iterable
        opening.follows_seed = graph.is_unseeded_anywhere(step)
        step = graph.with_seeds(step, task.seed, self._names)
        if reshuffles_safely(self.dataset):
            step = graph.at_epoch(step, task.epoch)
        if task.readers > 1:
            step = Splitter(task, self._names, opening.proofs).share(step, trusts=self._trusts)
        share = graph.dataset_of(self.dataset, step)

        def samples() -> Iterator[Any]:
            return iter(setting.tap(share) if graph.has_exact_state(step) else share)

        opening.samples = samples
        return opening
