"""Reading with several threads, for samples that wait for a disk or a network."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

from ray_torchsource._reading.samples import Chunk

# More than one, so that neither a slow fetch at the head nor a block's end leaves the threads idle.
_TURNS_PER_THREAD = 3


def read_in_threads(
    read: Callable[[list[int]], list[Any]], index_chunks: Iterable[list[int]], threads: int, turn: int
) -> Generator[Chunk, None, None]:
    """Keeps `threads` calls of `read` in flight, across chunks too, and gives the chunks in order.

    A thread takes `turn` samples at a time.
    """
    pool = ThreadPoolExecutor(threads, thread_name_prefix="rts-io")
    try:
        started = (
            (chunk, pool.submit(read, chunk[at : at + turn]))
            for chunk in index_chunks
            for at in range(0, len(chunk), turn)
        )
        window = deque(islice(started, _TURNS_PER_THREAD * threads))
        samples: list[Any] = []
        while window:
            chunk, future = window.popleft()
            window.extend(islice(started, 1))
            samples += future.result()
            if len(samples) == len(chunk):
                yield Chunk(chunk, samples)
                samples = []
    finally:
        pool.shutdown(cancel_futures=True)


def chunks_in_flight(size: int, threads: int, turn: int) -> int:
    """The most chunks of `size` samples that `read_in_threads` works on at once."""
    return _TURNS_PER_THREAD * threads * min(turn, size) // size + 2
