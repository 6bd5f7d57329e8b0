"""A job's DataLoader workers: how each is started."""

import gc
import multiprocessing
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from ray_torchsource._core.forks import cut_connections, reopen_files
from ray_torchsource._core.hangs import watch_for_hangs
from ray_torchsource._jobs.local.fetching import Shared
from ray_torchsource._jobs.local.messages import WorkerMessage
from ray_torchsource._reading.workers import RestartingWorkers

PREFETCHED = 2
# Fork needs nothing to be picklable, and saves each worker the seconds that importing torch takes.
CONTEXT = multiprocessing.get_context("fork" if sys.platform == "linux" else None)


class Workers:
    """`keeps_connections` lets a lone worker use those that this process has opened."""

    def __init__(
        self, shared: Shared, users_init: Callable[[int], None] | None, *, keeps_connections: bool = False
    ) -> None:
        self._shared = shared
        self._start = _Start(shared, users_init, keeps_connections)

    def messages(
        self, count: int, source: Callable[[bool], tuple[Any, Iterable[range] | None]]
    ) -> Iterator[WorkerMessage]:
        """`source` gives the dataset and its sampler, for what has not been delivered yet.

        It is told whether a worker has just died.
        """
        messages = RestartingWorkers(
            lambda is_restart: self._loader(count, *source(is_restart)), self._shared.crashes
        )
        try:
            for message in messages:
                yield message.check()
        finally:
            messages.stop()

    def _loader(self, count: int, dataset: Any, sampler: Iterable[range] | None) -> DataLoader[Any]:
        self._shared.memory.clear()
        options: dict[str, Any] = {}
        if count:
            # Persistent, so that only `stop` ends them. A thread's fork fails as it exits.
            options = {
                "multiprocessing_context": CONTEXT,
                "prefetch_factor": PREFETCHED,
                "persistent_workers": True,
                "in_order": not self._shared.preparer.expands,  # No worker waits for another's slow sample.
            }
        return _Loader(
            dataset,
            batch_size=None,
            sampler=sampler,
            num_workers=count,
            collate_fn=_as_it_is,
            worker_init_fn=self._start,
            generator=torch.Generator().manual_seed(0),  # Or else it would draw from the user's.
            **options,
        )


class _Loader(DataLoader[Any]):
    def check_worker_number_rationality(self) -> None:
        """More workers than cores are right for samples that wait."""


@dataclass
class _Start:
    """What each worker does first."""

    shared: Shared
    users: Callable[[int], None] | None
    keeps_connections: bool

    def __call__(self, number: int) -> None:
        gc.freeze()  # A collection would copy every page of the parent's objects.
        self.shared.slot = number
        self.shared.crashes.become_worker(number)
        if CONTEXT.get_start_method() == "fork":
            reopen_files()
            if not self.keeps_connections:
                cut_connections()
        watch_for_hangs.__wrapped__()
        if self.users:
            self.users(number)


def _as_it_is(message: Any) -> WorkerMessage:
    return message
