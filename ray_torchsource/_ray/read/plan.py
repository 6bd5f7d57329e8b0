"""What a read knows of its dataset, and the trial conversion that finds its columns and their cost."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from ray_torchsource._columns.builder import BlockBuilder
from ray_torchsource._columns.layout import Carry, Layout, is_structured
from ray_torchsource._core.errors import SampleError
from ray_torchsource._core.timing import uncrowded_clock
from ray_torchsource._ray.blocks.ray_types import to_block
from ray_torchsource._reading.basket import Basket
from ray_torchsource._reading.options import ReadOptions
from ray_torchsource._reading.reuse import ReuseGuard
from ray_torchsource._reading.sameness.builds import Description
from ray_torchsource._reading.samples import Chunk, is_good
from ray_torchsource._reading.streams import Shard, Split
from ray_torchsource._reading.streams.seeded import Draws

PROBES = 8
TRIAL_SECONDS = 0.2
TRIAL_ROWS = 2048
TRIAL_BYTES = 16 * 2**20


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The defaults are the safe assumptions about a dataset that nobody has looked at."""

    name: str
    split: Split
    length: int | None = None  # None for a stream.
    layout: Layout | None = None
    schema: pa.Schema | None = None
    structured: bool | None = None  # Whether a None is a failed sample.
    seconds_per_row: float = 0.0
    cpu_seconds_per_row: float = 0.0
    bytes_per_row: float = 1.0
    probes: Description = field(default_factory=Description)
    draws: frozenset[str] = frozenset()  # The generators that the probes drew from.
    repeatable: bool = False  # The same probe gave the same answer twice.
    reuses_samples: bool = True  # Fetching a sample changed an earlier one.
    steady_rows: int = 1  # This many samples can be held at once.
    batched: bool = False  # __getitems__ gives a list of samples.
    sliced: bool = False
    in_turn: bool = False  # A sample depends on those fetched before it, so one task fetches them in order.
    warm_index: int | None = None  # Fetching this sample makes generators that the build lacks.
    listings: dict[str, int] = field(default_factory=dict)  # The planner's `entry_digests`.
    live: bool = False  # A stream that nobody has taken a sample from.
    is_endless: bool = False  # A stream that could be split, and whose code shows that it never ends.
    stream_draws: Draws | None = None  # None if no look has shown them.
    heads: dict[Shard, Description] = field(default_factory=dict)  # How some shards begin.
    process: object = None  # Workers that share it with the planner list a set in its order.
    advice: tuple[str, ...] = ()

    def lines_of_advice(self) -> list[str]:
        one_task = [f"{self.name} is read in one task: {self.split.reason}"] if self.split.reason else []
        return [*one_task, *self.advice]


def undecodable(error: SampleError) -> bool:
    """PIL decodes an image only as it is converted, so that is where a damaged file shows."""
    return isinstance(error.__cause__, OSError)


class Trial:
    """Converts a few samples as the read will, to learn their columns and their cost."""

    def __init__(self, options: ReadOptions) -> None:
        self._builder: BlockBuilder | Basket = Basket()
        if not isinstance(options.unpack, Carry):
            self._builder = BlockBuilder(
                column_names=options.column_names, unpack=options.unpack, index_column=options.index_column
            )
        self._structured: bool | None = None
        self._guard = ReuseGuard()
        self._costs: list[tuple[float, float]] = []

    @property
    def bytes_per_row(self) -> int:
        return max(1, self._builder.nbytes // max(1, self._builder.rows))

    def add(self, chunk: Chunk) -> None:
        good = [(i, s) for i, s in zip(*chunk, strict=True) if is_good(s)]
        if good:
            self._structured = is_structured(good[0][1])
            try:
                self._builder.add([sample for _, sample in good], [index for index, _ in good])
            except SampleError as error:
                if not undecodable(error):  # The read may skip such a sample.
                    raise

    def time(self, chunks: Iterable[Chunk]) -> None:
        deadline, fetched = time.perf_counter() + TRIAL_SECONDS, 0
        wall, cpu = uncrowded_clock(), time.process_time()
        for chunk in chunks:
            self._guard.look(chunk.good())
            self.add(chunk)
            rows, now = len(chunk.indices), uncrowded_clock()
            self._costs.append(((now - wall) / rows, (time.process_time() - cpu) / rows))
            wall, cpu, fetched = now, time.process_time(), fetched + rows
            # The first chunk pays for opening files, so a second is timed however late it is.
            late = time.perf_counter() > deadline and len(self._costs) > 1
            if late or fetched >= TRIAL_ROWS or self._builder.nbytes > TRIAL_BYTES:
                return

    def fill(self, plan: Plan) -> Plan:
        reuses = plan.reuses_samples or self._guard.reuses
        plan = replace(plan, reuses_samples=reuses, steady_rows=self._guard.steady)
        if self._costs:
            wall, cpu = np.median(self._costs[1:] or self._costs, axis=0).tolist()
            plan = replace(plan, seconds_per_row=wall, cpu_seconds_per_row=cpu)
        if not self._builder.rows:
            return plan
        if isinstance(self._builder, Basket):
            return replace(plan, structured=self._structured, bytes_per_row=self.bytes_per_row)
        block = to_block(self._builder.finish())
        return replace(
            plan,
            layout=self._builder.layout,
            schema=block.schema,
            structured=self._structured,
            bytes_per_row=max(1.0, block.nbytes / block.num_rows),
        )
