"""DataLoader workers that are started again when one dies, until the sample that kills it is known."""

import gc
import multiprocessing
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from ray_torchsource._core.forks import cut_connections, reopen_files
from ray_torchsource._core.hangs import watch_for_hangs
from ray_torchsource._core.seeding import in_turn
from ray_torchsource._core.torch_compat.workers import (
    dead_workers,
    is_worker_death,
    keep_deaths_from_the_main_thread,
    stop_workers,
    worker_deaths_deferred,
)
from ray_torchsource._jobs.local.fetching import NOWHERE, Shared
from ray_torchsource._jobs.local.messages import WorkerMessage

PREFETCHED = 2
_DEATHS_IN_A_SAMPLE = 2
_DEATHS_ELSEWHERE = 4
# Fork needs nothing to be picklable, and saves each worker the seconds that importing torch takes.
CONTEXT = multiprocessing.get_context("fork" if sys.platform == "linux" else None)


def cores() -> int:
    """Those that this process may use, within a container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        with open("/sys/fs/cgroup/cpu.max") as file:
            quota, period = file.read().split()
        return max(1, min(count, round(int(quota) / int(period))))
    except (OSError, ValueError):
        return count


class _Died(Exception):
    """A worker has died, and all are to start again."""


class Workers:
    """`keeps_connections` lets a lone worker use those that this process has opened."""

    def __init__(
        self, shared: Shared, users_init: Callable[[int], None] | None, *, keeps_connections: bool = False
    ) -> None:
        self._shared = shared
        self._start = _Start(shared, users_init, keeps_connections)
        self._deaths: Counter[int] = Counter()

    def messages(
        self, count: int, source: Callable[[bool], tuple[Any, Iterable[range] | None]]
    ) -> Iterator[WorkerMessage]:
        """`source` gives the dataset and its sampler, for what has not been delivered yet.

        It is told whether a worker has just died.
        """
        is_restart = False
        with worker_deaths_deferred() as take:
            while True:
                loader = self._loader(count, *source(is_restart))
                # A worker must not begin with generators that another thread has swapped for a moment.
                with in_turn():
                    batches = iter(loader)
                keep_deaths_from_the_main_thread(batches)
                try:
                    while message := self._next(take, batches):
                        self._deaths[NOWHERE] = 0
                        yield message.check()
                    return
                except _Died:
                    is_restart = True
                finally:
                    stop_workers(batches)

    def _next(self, take: Callable[[Any], WorkerMessage | None], batches: Any) -> WorkerMessage | None:
        try:
            return take(batches)
        except Exception as error:
            if is_worker_death(error) and self._note_deaths(batches, error):
                raise _Died from None
            raise

    def _loader(self, count: int, dataset: Any, sampler: Iterable[range] | None) -> DataLoader[Any]:
        self._shared.memory.clear()
        self._shared.in_hand[:] = [NOWHERE] * len(self._shared.in_hand)
        options: dict[str, Any] = {}
        if count:
            # Persistent, so that only `stop_workers` ends them. A thread's fork fails as it exits.
            options = {
                "multiprocessing_context": CONTEXT,
                "prefetch_factor": PREFETCHED,
                "persistent_workers": True,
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

    def _note_deaths(self, batches: Any, error: Exception) -> bool:
        dead = dead_workers(batches)
        for index in {self._shared.in_hand[number] for number in dead}:
            self._deaths[index] += 1
            if index != NOWHERE and self._deaths[index] >= _DEATHS_IN_A_SAMPLE:
                self._shared.fatal.add(index)
        if self._deaths[NOWHERE] >= _DEATHS_ELSEWHERE:
            raise RuntimeError(
                f"Workers have died {_DEATHS_ELSEWHERE} times in a row, and not inside any one sample. "
                "They may be running out of memory: lower num_workers or batch_size. If not, run collate_fn "
                "alone."
            ) from error
        return bool(dead)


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
        if CONTEXT.get_start_method() == "fork":
            reopen_files()
            if not self.keeps_connections:
                cut_connections()
        watch_for_hangs.__wrapped__()
        if self.users:
            self.users(number)


def _as_it_is(message: Any) -> WorkerMessage:
    return message
