"""Encoding pieces of text on Ray, in order."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain, islice

from ray_torchsource._core.cores import cores
from ray_torchsource._jobs.tokenize.encoder import Encoder, Results

# About what a few cores encode in the time that Ray takes to start.
HEAD_PIECES = 64


def on_ray(encoder: Encoder, pieces: Iterator[list[str]], *, num_workers: int | None) -> Results:
    """Threads here encode the first pieces while Ray starts, so a small input never waits for it."""
    head = list(islice(pieces, HEAD_PIECES + 1))
    with ExitStack() as stack:
        threads = ThreadPoolExecutor(min(num_workers or cores(), cores()))
        stack.callback(threads.shutdown, cancel_futures=True)
        first = threads.map(encoder, head[:HEAD_PIECES])
        if len(head) <= HEAD_PIECES:
            yield from first
            return
        from ray_torchsource._ray.session import map_in_order, ray_for_a_command

        stack.enter_context(ray_for_a_command(log_to_driver=False))
        yield from first
        yield from map_in_order(encoder, chain(head[HEAD_PIECES:], pieces), num_workers)
