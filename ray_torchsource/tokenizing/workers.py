"""Encoding pieces of text on Ray, in order."""

import logging
import os
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain, islice
from typing import Any

from ray_torchsource.tokenizing.encoder import Encoded, Encoder

Results = Generator[Encoded, None, None]
Workers = Callable[[Encoder, Iterator[list[str]]], Results]

# About what a few cores encode in the time that Ray takes to start.
HEAD_PIECES = 64


def on_ray(encoder: Encoder, pieces: Iterator[list[str]], *, num_workers: int | None) -> Results:
    """Threads here encode the first pieces while Ray starts, so a small input never waits for it."""
    head = list(islice(pieces, HEAD_PIECES + 1))
    with ExitStack() as stack:
        threads = ThreadPoolExecutor(min(num_workers or _cores(), _cores()))
        stack.callback(threads.shutdown, cancel_futures=True)
        first = threads.map(encoder, head[:HEAD_PIECES])
        if len(head) <= HEAD_PIECES:
            yield from first
            return
        ray = _connect(stack)
        yield from first
        yield from _tasks(ray, encoder, chain(head[HEAD_PIECES:], pieces), num_workers)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _connect(stack: ExitStack) -> Any:
    import ray

    if not ray.is_initialized():
        # With no address, Ray would join whichever cluster last ran on this machine.
        address = os.environ.get("RAY_ADDRESS") or "local"
        ray.init(address, include_dashboard=False, log_to_driver=False, logging_level=logging.WARNING)
        stack.callback(ray.shutdown)
    return ray


def _tasks(ray: Any, encoder: Encoder, pieces: Iterator[list[str]], num_workers: int | None) -> Results:
    encode, shared = ray.remote(num_cpus=1)(_encode), ray.put(encoder)
    waiting: deque[Any] = deque()
    running: list[Any] = []
    limit = 0
    for number, piece in enumerate(pieces):
        if number % 256 == 0:
            # Two tasks for each CPU keep all busy, and ask a cluster that scales for more.
            limit = num_workers or 2 * max(1, int(ray.cluster_resources().get("CPU", 0)))
        while len(running) >= limit:
            _, running = ray.wait(running)
        running.append(encode.remote(shared, piece))
        waiting.append(running[-1])
        while waiting and (waiting[0] not in running or len(waiting) > 4 * limit):
            yield ray.get(waiting.popleft())
    while waiting:
        yield ray.get(waiting.popleft())


def _encode(encoder: Encoder, texts: list[str]) -> Encoded:
    return encoder(texts)
