"""A Hugging Face `IterableDataset`, split at its sources or else before its costly steps."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import get_worker_info

from ray_torchsource._core.torch_compat.hugging_face import reshuffles_safely
from ray_torchsource._core.torch_compat.workers import EmulatedWorker, Replaced, worker_info_as
from ray_torchsource._loader.streams import hugging_face_graph as graph
from ray_torchsource._loader.streams.base import Form, Opening, Setting, Stream, Task, within_rank
from ray_torchsource._loader.streams.hugging_face_split import Splitter
from ray_torchsource._loader.streams.hugging_face_steps import Whole
from ray_torchsource._loader.streams.unsplit import may_split_by_rank
from ray_torchsource._reading.sameness.sample_digests import digest


class HuggingFaceStream(Stream):
    """With `trusts`, the user has said that each reader may run every step on its own sources."""

    already_split = False

    def __init__(self, dataset: Any, *, trusts: bool) -> None:
        self.dataset = dataset
        self._trusts = trusts
        self._names = graph.Names()

    def before_workers(self, task: Task) -> None:
        if task.sharers > 1:
            self.describe(task.seed)  # The workers then find the sources' names made.

    def pass_on(self, task: Task) -> None:
        """It holds no dataset of ours, unless a generator does."""
        if graph.has_users_source(self.dataset._ex_iterable):
            super().pass_on(task)

    def describe(self, seed: int) -> dict[str, int]:
        return {"digest of its data sources": digest(sorted(self._names.of(self.dataset._ex_iterable)))}

    def first_form(self, rank: int, gather: Callable[[Any], list[Any]]) -> int:
        is_suspect = not self._trusts and may_split_by_rank(
            graph.code_that_picks_rows(self.dataset._ex_iterable), rank, gather
        )
        return Form.WHOLE_ON_EACH_RANK if is_suspect else Form.UNKNOWN

    def open(self, task: Task, setting: Setting) -> Opening:
        task, opening = within_rank(task)
        step = self.dataset._ex_iterable
        # A generator may divide itself by the number of workers, which would split it twice.
        if get_worker_info() is not None and graph.has_users_source(step):
            opening.around = Replaced(
                worker_info_as(EmulatedWorker(0, 1, task.epoch_seed >> 2, self.dataset))
            )
        opening.follows_seed = graph.is_unseeded_anywhere(step)
        step = graph.with_seeds(step, task.seed, self._names)
        if reshuffles_safely(self.dataset):
            step = graph.at_epoch(step, task.epoch)
        if task.readers > 1:
            # Where the ranks compare all their rows, a rank's workers need not compare theirs as well.
            proofs: Any = opening.proofs if opening.copies == 1 else deque(maxlen=0)
            step = Splitter(task, self._names, proofs).share(step, trusts=self._trusts)
        share = graph.dataset_of(self.dataset, Whole(step, task.workers))

        def samples() -> Iterator[Any]:
            return iter(setting.tap(share) if graph.has_exact_state(step) else share)

        opening.samples = samples
        return opening
