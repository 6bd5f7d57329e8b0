"""Sharing the cores between the model's threads and the workers that fetch."""

import time
from collections.abc import Generator, Iterable

import torch

from ray_torchsource._jobs.segments import Segment

_SECONDS = 0.3
_STARVED, _FED = 0.15, 0.03  # Shares of its time that the model waits for samples.


def sharing_cores(segments: Iterable[Segment]) -> Generator[Segment, None, None]:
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
            if began is None and segment.rows is None:  # The wait for the first rows is the workers' start.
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
