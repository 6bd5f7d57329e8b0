"""Sharing the cores between the model's threads and the workers that fetch."""

import contextlib
import os
import time
from collections.abc import Generator, Iterable, Iterator

import torch

from ray_torchsource._core.cores import cpu_quota
from ray_torchsource._jobs.local.workers import WorkerPlan
from ray_torchsource._jobs.segments import Segment

_SECONDS = 0.3
_STARVED, _FED = 0.15, 0.03  # Shares of its time that the model waits for samples.


@contextlib.contextmanager
def threads_within_quota() -> Iterator[None]:
    """Torch starts a thread for each of the host's cores, and a container's quota then throttles them all."""
    before = torch.get_num_threads()
    quota = cpu_quota()
    if quota is None or quota >= before or "OMP_NUM_THREADS" in os.environ:
        yield
        return
    torch.set_num_threads(quota)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class ThreadShare:
    """Torch's threads during one pass. Each replica of the model uses as many as the job's own thread has.

    Attributes:
        total: Those that torch had before, and has again after `close`.
        replicas: How many divide them.
    """

    def __init__(self) -> None:
        self.total = torch.get_num_threads()
        self.replicas = 1

    def divide(self, replicas: int) -> None:
        if replicas != self.replicas:
            self.replicas = replicas
            torch.set_num_threads(self.total // replicas)

    def close(self) -> None:
        torch.set_num_threads(self.total)

    def beside(self, workers: WorkerPlan, segments: Iterable[Segment]) -> Generator[Segment, None, None]:
        """Gives the consumer fewer threads while it waits for `segments`, and more while it does not.

        A thread that waits for the model's next step spins, and so takes a core from the workers.
        """
        source = iter(segments)
        began = None
        waited = 0.0
        while True:
            asked = time.perf_counter()
            if (segment := next(source, None)) is None:
                return
            now = time.perf_counter()
            if began is not None:
                waited += now - asked
            elif segment.rows is not None:  # The wait for the first rows is the workers' start.
                began = now
            if workers.count and began is not None and now - began > _SECONDS:
                self._adjust(waited / (now - began))
                began = now
                waited = 0.0
            yield segment

    def _adjust(self, waiting_share: float) -> None:
        threads = torch.get_num_threads()
        step = max(1, threads // 3)
        if waiting_share > _STARVED:
            wanted = max(1, threads - step)
        elif waiting_share < _FED:
            wanted = min(self.total // self.replicas, threads + step)
        else:
            return
        if wanted != threads:
            torch.set_num_threads(wanted)
