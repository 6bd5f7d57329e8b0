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


def sharing_cores(segments: Iterable[Segment], workers: WorkerPlan) -> Generator[Segment, None, None]:
    """Gives the consumer fewer threads while it waits for `segments`, and more while it does not.

    A thread that waits for the model's next step spins, and so takes a core from the workers.
    """
    most, source = torch.get_num_threads(), iter(segments)
    began, waited = None, 0.0
    try:
        while True:
            asked = time.perf_counter()
            if (segment := next(source, None)) is None:
                return
            # The wait for the first rows is the workers' start.
            if not workers.count or (began is None and segment.rows is None):
                yield segment
                continue
            now = time.perf_counter()
            began, waited = (now, 0.0) if began is None else (began, waited + now - asked)
            if now - began > _SECONDS:
                share, threads = waited / (now - began), torch.get_num_threads()
                step = max(1, threads // 3) * (-1 if share > _STARVED else share < _FED)
                torch.set_num_threads(min(most, max(1, threads + step)))
                began, waited = now, 0.0
            yield segment
    finally:
        torch.set_num_threads(most)
