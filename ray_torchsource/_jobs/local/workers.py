"""A job's DataLoader workers: how they are started, and what fetches where they cannot."""

import gc
import logging
import multiprocessing
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from ray_torchsource._core import spawning
from ray_torchsource._core.errors import is_from_a_bad_fork
from ray_torchsource._core.forks import cut_connections, holds_gpu_memory, reopen_files
from ray_torchsource._core.hangs import watch_for_hangs
from ray_torchsource._core.thread_pools import has_started_threads, pooled_libraries
from ray_torchsource._core.torch_compat.workers import show_in_worker_info
from ray_torchsource._jobs.local.fetching import Shared
from ray_torchsource._jobs.local.messages import WorkerMessage
from ray_torchsource._reading.workers import RestartingWorkers

logger = logging.getLogger(__name__)

PREFETCHED = 2
_USES_THE_GPU = "uses the GPU, in itself or in collate_fn or expand, which a forked worker cannot"
# Gives the dataset and its sampler, for what has not been delivered yet. It is told whether workers have
# been stopped midway.
Source = Callable[[bool], tuple[Any, Iterable[range] | None]]


def _should_fork() -> bool:
    """A fork needs nothing to be pickled, and saves each worker the seconds that importing torch takes.

    Only on Linux is it safe, and can it be given open files of its own.
    """
    return sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) in (None, "fork")


class WorkerPlan:
    """How many workers a job has, and how they start. It changes where they turn out not to work.

    Args:
        count: The most at once. With 0, the job's own process fetches.
        users_init: The `worker_init_fn` of the user's `DataLoader`.
    """

    def __init__(self, count: int, users_init: Callable[[int], None] | None) -> None:
        self.count = count
        if multiprocessing.current_process().daemon:  # Such a process can have no children.
            self.count = 0
        self.users_init = users_init
        self.forks = _should_fork()
        self._name = "dataset"
        self._libraries: set[str] = set()

    @property
    def context(self) -> BaseContext:
        return multiprocessing.get_context("fork") if self.forks else spawning.Context()

    def fit_to(self, dataset: Any, functions: Iterable[object]) -> None:
        """Call it before the first workers start. `functions` are the user's others that they run."""
        self._name = type(dataset).__name__
        if self.count and holds_gpu_memory(dataset):
            self.for_the_gpu()
        if self.count and self.forks:
            self._libraries = pooled_libraries(dataset, self.users_init, *functions)

    def avoid_thread_pools(self) -> None:
        """Call it before each start of workers, since this process may start such a pool at any time."""
        if any(map(has_started_threads, self._libraries)):
            self.forks = False

    def without_workers(self, reason: str) -> None:
        logger.warning("This %s %s. So it is fetched without workers.", self._name, reason)
        self.count = 0

    def for_the_gpu(self) -> None:
        if self.users_init is None:
            self.without_workers(_USES_THE_GPU)
            return
        # That function needs a worker to run in, and each one takes memory on the GPU.
        logger.warning("This %s %s. So one spawned worker fetches it.", self._name, _USES_THE_GPU)
        self.count = 1
        self.forks = False

    def without_spawning(self, error: spawning.CannotBeSent) -> None:
        reason = f"cannot be sent to a spawned worker with the job's functions ({error})"
        if self.users_init is not None:
            raise ValueError(
                f"This {self._name} {reason}, and its worker_init_fn needs a worker. Open files and "
                "connections inside that function, or pass num_workers=0 to go without it."
            ) from error
        self.without_workers(reason)


class Workers:
    """The workers of one pass. `keeps_connections` lets a lone one use those that this process has opened."""

    def __init__(self, shared: Shared, plan: WorkerPlan, *, keeps_connections: bool = False) -> None:
        self._shared = shared
        self._plan = plan
        self._keeps_connections = keeps_connections
        self._has_started = multiprocessing.RawValue("b")

    def messages(self, count: int, source: Source) -> Iterator[WorkerMessage]:
        """From up to `count` workers. Where they cannot go on, the plan changes, and the rest follows it."""
        is_restart = False
        while True:
            try:
                yield from self._messages(min(count, self._plan.count), source, is_restart)
                return
            except spawning.CannotBeSent as error:
                self._plan.without_spawning(error)
            except Exception as error:
                if not (self._plan.forks and self._plan.count and is_from_a_bad_fork(error)):
                    raise
                self._plan.for_the_gpu()
            is_restart = True

    def _messages(self, count: int, source: Source, is_restart: bool) -> Iterator[WorkerMessage]:
        def loader_for_the_rest(has_died: bool) -> DataLoader[Any]:
            if has_died and not self._plan.forks and not self._has_started.value:
                raise spawning.CannotBeSent("the worker ended as it loaded them")
            self._has_started.value = False
            self._plan.avoid_thread_pools()
            return self._loader(count, *source(is_restart or has_died))

        messages = RestartingWorkers(loader_for_the_rest, self._shared.crashes)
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
                "multiprocessing_context": self._plan.context,
                "prefetch_factor": PREFETCHED,
                "persistent_workers": True,
                "in_order": not self._shared.preparer.expands,  # No worker waits for another's slow sample.
            }
        start = _Start(self._shared, self._plan, self._keeps_connections, self._has_started)
        return _Loader(
            dataset,
            batch_size=None,
            sampler=sampler,
            num_workers=count,
            collate_fn=_as_it_is,
            worker_init_fn=start,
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
    plan: WorkerPlan
    keeps_connections: bool
    has_started: Any  # In shared memory.

    def __call__(self, number: int) -> None:
        self.has_started.value = True
        gc.freeze()  # A collection would copy every page of the parent's objects.
        self.shared.slot = number
        self.shared.crashes.become_worker(number)
        if self.plan.forks:
            reopen_files()
            if not self.keeps_connections:
                cut_connections()
        watch_for_hangs.__wrapped__()
        if self.plan.users_init:
            # Only a map-style dataset has that function, which often sets up `get_worker_info().dataset`.
            show_in_worker_info(get_worker_info().dataset.users)  # type: ignore[union-attr]
            self.plan.users_init(number)


def _as_it_is(message: Any) -> WorkerMessage:
    return message
