"""Looking at a dataset once, to learn what its read needs. Nothing here needs a cluster."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ray_torchsource._columns.builder import BlockBuilder
from ray_torchsource._columns.layout import Layout, is_structured
from ray_torchsource._core.fingerprint import Fingerprint, differences, fingerprint
from ray_torchsource._core.seeding import RandomStream
from ray_torchsource._datasets.factory import Factory
from ray_torchsource._datasets.indexed import Chunk, Failure, Fetcher, has_getitems, probe, stream_chunks
from ray_torchsource._datasets.kinds import AnyDataset, is_map_style
from ray_torchsource._datasets.options import ReadOptions
from ray_torchsource._datasets.stacked import find_gather
from ray_torchsource._datasets.streams import Shard, Split, find_split, read_shard
from ray_torchsource._ray.blocks.ray_types import to_block

_PROBES = 8
_SLOW_PROBES_SECONDS = 0.5  # Past this, three probes are enough.
_TRIAL_SECONDS = 0.2
_TRIAL_ROWS = 1024
_TRIAL_BYTES = 16 * 2**20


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
    probes: dict[int, Fingerprint] = field(default_factory=dict)
    draws: frozenset[str] = frozenset()  # The global generators that the probes drew from.
    repeatable: bool = False  # The same probe gave the same answer twice.
    reuses_samples: bool = True  # Fetching a sample changed the one before it.
    batched: bool = False  # __getitems__ gives a list of samples.
    sliced: bool = False
    advice: tuple[str, ...] = ()


def make_plan(factory: Callable[..., AnyDataset], options: ReadOptions, *, shards: int = 1) -> Plan:
    """Plans a read of what `factory` builds, in this process."""
    return plan_and_build(Factory(factory), options, shards)[0]


def plan_and_build(factory: Factory, options: ReadOptions, shards: int) -> tuple[Plan, Any]:
    """Returns the plan, and the dataset that it looked at. `shards` is a stream's likely task count."""
    shard = Shard(0, 1 if options.sharding == "none" else options.num_shards or shards)
    dataset = factory.build(shard)
    plan = outline(dataset, options, by_factory=factory.takes_shard)
    with RandomStream(0):
        if plan.length is not None:
            return _look_at_map(plan, dataset, options), dataset
        return _look_at_stream(plan, dataset, options), dataset


def outline(dataset: Any, options: ReadOptions, *, by_factory: bool = False) -> Plan:
    """What can be known without fetching a sample."""
    name = type(dataset).__name__
    map_style = is_map_style(dataset) and not by_factory
    options.check_kind(name, map_style=map_style)
    if map_style or by_factory:
        kind = "map-style dataset" if map_style else "stream, sharded by its factory"
        split = Split(kind, 1 if options.sharding == "none" else None, None)
    else:
        split = find_split(dataset, options.sharding)
    advice = (f"{name} is read in one task: {split.reason}",) if split.reason else ()
    return Plan(name=name, split=split, length=len(dataset) if map_style else None, advice=advice)


def whole_stream(dataset: Any, shard: Shard) -> Iterator[Any]:
    """All that a dataset holds, for one that its factory has sharded, or that is not split."""
    if is_map_style(dataset):
        return (dataset[index] for index in range(len(dataset)))
    return read_shard(dataset, shard, "none")


class _Trial:
    """Converts a few samples as the read will, to learn their columns and their cost."""

    def __init__(self, options: ReadOptions) -> None:
        self._builder = BlockBuilder(
            column_names=options.column_names, unpack=options.unpack, index_column=options.index_column
        )
        self._structured: bool | None = None
        self._costs: list[tuple[float, float]] = []

    @property
    def bytes_per_row(self) -> int:
        return max(1, self._builder.nbytes // max(1, self._builder.rows))

    def add(self, chunk: Chunk) -> None:
        good = [(i, s) for i, s in zip(*chunk, strict=True) if s is not None and not isinstance(s, Failure)]
        if good:
            self._structured = is_structured(good[0][1])
            self._builder.add([sample for _, sample in good], [index for index, _ in good])

    def time(self, chunks: Iterable[Chunk]) -> None:
        deadline, fetched = time.perf_counter() + _TRIAL_SECONDS, 0
        wall, cpu = time.perf_counter(), time.process_time()
        for chunk in chunks:
            self.add(chunk)
            rows, now = len(chunk.indices), time.perf_counter()
            self._costs.append(((now - wall) / rows, (time.process_time() - cpu) / rows))
            wall, cpu, fetched = now, time.process_time(), fetched + rows
            # The first chunk pays for opening files, so a second is timed however late it is.
            late = now > deadline and len(self._costs) > 1
            if late or fetched >= _TRIAL_ROWS or self._builder.nbytes > _TRIAL_BYTES:
                return

    def fill(self, plan: Plan) -> Plan:
        if self._costs:
            wall, cpu = np.median(self._costs[1:] or self._costs, axis=0).tolist()
            plan = replace(plan, seconds_per_row=wall, cpu_seconds_per_row=cpu)
        if not self._builder.rows:
            return plan
        block = to_block(self._builder.finish())
        return replace(
            plan,
            layout=self._builder.layout,
            schema=block.schema,
            structured=self._structured,
            bytes_per_row=max(1.0, block.nbytes / block.num_rows),
        )


def _look_at_map(plan: Plan, dataset: Any, options: ReadOptions) -> Plan:
    length, trial = len(dataset), _Trial(options)
    started = time.perf_counter()
    plan = _take_probes(plan, dataset, trial)
    probe_seconds = (time.perf_counter() - started) / max(1, 2 * len(plan.probes))
    plan = replace(plan, sliced=find_gather(dataset) is not None, batched=_gives_lists(dataset, plan))
    size = 1 if plan.reuses_samples else int(np.clip(_TRIAL_SECONDS / 4 / max(probe_seconds, 1e-6), 1, 128))
    size = max(1, min(size, _TRIAL_BYTES // trial.bytes_per_row))
    index_chunks = (list(range(start, min(start + size, length))) for start in range(0, length, size))
    trial.time(Fetcher(dataset, batched=plan.batched).chunks(index_chunks))
    plan = trial.fill(plan)
    if plan.sliced:  # Only copied, at some gigabytes a second.
        copying = 2e-8 + plan.bytes_per_row / 2e9
        return replace(plan, seconds_per_row=copying, cpu_seconds_per_row=copying)
    return replace(plan, advice=_advise_threads(plan, options))


def _take_probes(plan: Plan, dataset: Any, trial: _Trial) -> Plan:
    last, deadline = len(dataset) - 1, time.perf_counter() + _SLOW_PROBES_SECONDS
    # The ends and the middle come first, since slow samples leave no time for more.
    spread = [0, last, *(last * eighths // _PROBES for eighths in (4, 2, 6, 1, 3, 5))] if last >= 0 else []
    probes: dict[int, Fingerprint] = {}
    unstable: set[str] = set()
    draws, reuses, before = frozenset[str](), False, None
    for number, index in enumerate(dict.fromkeys(spread)):
        if number >= 3 and time.perf_counter() > deadline:
            break
        first = probe(dataset, index, {})
        if first.fingerprint is None:
            continue
        if before is not None:
            reuses |= bool(differences(before.fingerprint or {}, fingerprint(before.sample)))
        trial.add(Chunk([index], [first.sample]))
        before = probe(dataset, index, {})
        unstable |= differences(first.fingerprint, before.fingerprint or {})
        probes[index], draws = first.fingerprint, draws | first.draws
    stable = {i: {path: leaf for path, leaf in p.items() if path not in unstable} for i, p in probes.items()}
    return replace(
        plan, probes=stable, draws=draws, repeatable=bool(probes) and not unstable, reuses_samples=reuses
    )


def _gives_lists(dataset: Any, plan: Plan) -> bool:
    """Some `__getitems__` return a collated batch instead, which is of no use here."""
    if not (plan.probes and has_getitems(dataset)):
        return False
    try:
        samples = dataset.__getitems__([next(iter(plan.probes))] * 3)
    except Exception:
        return False
    fields = next(iter(plan.probes.values())).keys()
    is_list = isinstance(samples, list | tuple) and len(samples) == 3
    return is_list and all(fingerprint(sample).keys() >= fields for sample in samples)


def _advise_threads(plan: Plan, options: ReadOptions) -> tuple[str, ...]:
    ratio = plan.seconds_per_row / max(plan.cpu_seconds_per_row, 1e-6)
    if options.io_threads > 1 or plan.seconds_per_row < 1e-3 or ratio < 4:
        return ()
    return (
        f"{plan.name} waits for {1 - 1 / ratio:.0%} of each sample's {plan.seconds_per_row * 1e3:.1f} ms. "
        f"If its __getitem__ is thread-safe, pass io_threads={min(64, 2 ** round(np.log2(ratio)))}.",
    )


def _look_at_stream(plan: Plan, dataset: Any, options: ReadOptions) -> Plan:
    trial, reuses = _Trial(options), False

    def watched() -> Iterator[Chunk]:
        nonlocal reuses
        before: tuple[Any, Fingerprint] | None = None
        for chunk in stream_chunks(whole_stream(dataset, Shard(0, 1)), 1):
            position, sample = chunk.indices[0], chunk.samples[0]
            if isinstance(sample, Failure):
                return  # The read meets it again, and reports it.
            if position < _PROBES:
                reuses |= before is not None and bool(differences(before[1], fingerprint(before[0])))
                before = sample, fingerprint(sample)
            yield chunk

    trial.time(watched())
    return trial.fill(replace(plan, reuses_samples=reuses))
