"""How many tasks, blocks and chunks a read is cut into. All follow from the plan, if there is one."""

import math
import time
from collections.abc import Iterator
from itertools import repeat

from ray_torchsource._columns.builder import BlockBuilder
from ray_torchsource._ray.read.plan import TRIAL_SECONDS, Plan
from ray_torchsource._reading.basket import Basket
from ray_torchsource._reading.options import ReadOptions
from ray_torchsource._reading.reuse import ReuseGuard
from ray_torchsource._reading.samples import Chunk

# Each task boundary idles a core for up to 0.1 s.
TASK_SECONDS = 5.0
BLOCK_SECONDS = 1.0
_FIRST_BLOCKS_SECONDS = 0.25, 0.25, 0.5
BLOCK_BYTES = 64 * 2**20
# Ray stores every task before it runs the first.
_MAX_TASKS = 1000
_MAX_SCORED_TASKS = 50_000  # For 12 TiB of samples, beside whose scoring that takes no time.
# In order, all but the oldest task's output waits in the object store.
_ORDERED_TASK_BYTES = 256 * 2**20
# A model's outputs have no known size, and a write holds those of a whole task.
_WRITTEN_TASK_ROWS = 4096
_CHUNK_ROWS = 256
_CHUNK_BYTES = 2**20
_BATCHED_CHUNK_BYTES = 4 * 2**20
_LONG_CHUNK_SECONDS = 0.02
_LIVE_CHUNK_SECONDS = 0.1
_TURN_SECONDS = 0.025
_THREAD_HANDOVER_SECONDS = 5e-5


def seconds_per_row(plan: Plan, options: ReadOptions) -> float:
    if options.io_threads == 1 or plan.sliced:
        return max(plan.seconds_per_row, 1e-9)
    return max(plan.seconds_per_row / options.io_threads, plan.cpu_seconds_per_row + _THREAD_HANDOVER_SECONDS)


def task_count(plan: Plan, options: ReadOptions, slots: int, *, ordered: bool = False) -> int:
    """The tasks that suit `slots` running at once: whole waves, so that all slots end together."""
    if plan.length is None:
        return limit_tasks(plan, options, slots * (2 if plan.split.max_shards is None else 4))
    wanted = plan.length * seconds_per_row(plan, options) / TASK_SECONDS
    if ordered:
        wanted = max(wanted, plan.length * plan.bytes_per_row / _ORDERED_TASK_BYTES)
    waves = max(2, min(round(wanted / slots), max(8, _MAX_TASKS // slots)))
    return limit_tasks(plan, options, waves * slots)


def tasks_for_a_write(plan: Plan, tasks: int) -> int:
    """A multiple of `tasks`, so that the waves stay whole."""
    wanted = (plan.length or 0) / _WRITTEN_TASK_ROWS
    return tasks * max(1, min(math.ceil(wanted / tasks), _MAX_TASKS // tasks))


def tasks_for_a_model(plan: Plan, tasks: int) -> int:
    """As `tasks_for_a_write`, and so many that those which wait their turn fit the object store."""
    wanted = min((plan.length or 0) * plan.bytes_per_row / _ORDERED_TASK_BYTES, _MAX_SCORED_TASKS)
    return max(tasks_for_a_write(plan, tasks), tasks * round(wanted / tasks))


def limit_tasks(plan: Plan, options: ReadOptions, asked: int) -> int:
    """The tasks that there are when `asked` are asked for."""
    count = options.num_shards or asked
    return max(1, min(count, plan.split.max_shards or count, count if plan.length is None else plan.length))


def chunk_rows(plan: Plan, options: ReadOptions) -> int:
    """Samples fetched before they are copied: few enough to still be in the processor's cache."""
    if plan.sliced:
        return block_rows(plan, options)
    if plan.reuses_samples:
        return 1
    # `__getitems__` may fetch a chunk's samples side by side.
    most_bytes = _BATCHED_CHUNK_BYTES if plan.batched else _CHUNK_BYTES
    usual = min(_CHUNK_ROWS, int(most_bytes / plan.bytes_per_row), block_rows(plan, options))
    return long_chunk_rows(plan, options) or max(1, min(usual, plan.steady_rows))


def long_chunk_rows(plan: Plan, options: ReadOptions) -> int | None:
    """For samples so small and quick that a chunk's fixed cost, about 0.1 ms, would show."""
    rows = min(plan.steady_rows, int(_LONG_CHUNK_SECONDS / seconds_per_row(plan, options)))
    is_small = plan.bytes_per_row * _CHUNK_ROWS <= _CHUNK_BYTES
    return rows if plan.length is not None and is_small and rows > _CHUNK_ROWS else None


def turn_rows(plan: Plan, options: ReadOptions) -> int:
    """Samples that one of `io_threads` fetches in a row. Handing over each alone costs more than it."""
    by_time = _TURN_SECONDS / max(plan.seconds_per_row, 1e-6)
    return max(1, int(min(by_time, BLOCK_BYTES / plan.bytes_per_row / options.io_threads)))


def block_rows(plan: Plan, options: ReadOptions) -> int:
    """A block ends at this many rows or at BLOCK_BYTES, whichever comes first."""
    return math.ceil(min(BLOCK_SECONDS / seconds_per_row(plan, options), BLOCK_BYTES / plan.bytes_per_row))


def rows_of_blocks(plan: Plan, options: ReadOptions, *, is_awaited: bool) -> Iterator[int]:
    """For each block of a task in turn. Where a consumer awaits its first batch, the first are short."""
    rows = block_rows(plan, options)
    for seconds in _FIRST_BLOCKS_SECONDS if is_awaited else ():
        yield min(rows, math.ceil(seconds / seconds_per_row(plan, options)))
    yield from repeat(rows)


def ray_block_bytes(plan: Plan, options: ReadOptions, tasks: int) -> int:
    """The size at which Ray should pass on what a task has yielded, rather than wait for more.

    Later stages share the setting, so it is small only where a task's end would come too late.
    """
    brief = (
        plan.length is not None and plan.length * seconds_per_row(plan, options) < 2 * TASK_SECONDS * tasks
    )
    block_bytes = BLOCK_BYTES if brief else block_rows(plan, options) * plan.bytes_per_row
    # Ray passes on a block over this size, and cuts one over 1.5 times it.
    return max(1, int(0.8 * block_bytes))


class LiveSizes:
    """Chunks and blocks for a stream that was not planned, from its rate so far.

    `end` is where an earlier attempt cut the block that is being filled.
    """

    def __init__(self, builder: BlockBuilder | Basket, limit: int | None) -> None:
        self._guard = ReuseGuard()
        self._builder, self._limit = builder, limit or math.inf
        self._asked = self._size = 0
        self._row_bytes = 1.0
        self._chunk_began = time.monotonic()
        self.begin_block(None)

    def begin_block(self, end: int | None) -> None:
        self._end, self._deadline = end, time.monotonic() + (BLOCK_SECONDS if self._asked else TRIAL_SECONDS)

    def watched(self, chunk: Chunk) -> Chunk:
        if self._guard.steady < _CHUNK_ROWS:
            self._guard.look(chunk.good())
        return chunk

    def next_chunk(self) -> int:
        now, builder = time.monotonic(), self._builder
        self._row_bytes = max(1.0, builder.nbytes / builder.rows) if builder.rows else self._row_bytes
        by_time = self._size * min(2.0, _LIVE_CHUNK_SECONDS / max(now - self._chunk_began, 1e-6))
        most = min(_CHUNK_ROWS, _CHUNK_BYTES / self._row_bytes, by_time, self._limit - self._asked)
        most = 1 if self._guard.is_starting else min(most, self._guard.steady)
        self._size = max(1, int(min(most, math.inf if self._end is None else self._end - self._asked)))
        self._asked, self._chunk_began = self._asked + self._size, now
        return self._size

    def is_full(self, builder: BlockBuilder | Basket) -> bool:
        if self._end is not None:
            return self._asked >= self._end
        return (
            builder.nbytes >= BLOCK_BYTES or self._asked == self._limit or time.monotonic() > self._deadline
        )
