"""A map-style dataset: what planning learns from its samples, and how each worker's build is checked."""

import time
from collections.abc import Callable
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any

import numpy as np

from ray_torchsource._columns.layout import Carry
from ray_torchsource._core.advice import on_threads
from ray_torchsource._core.fingerprint import Fingerprint, differences, fingerprint
from ray_torchsource._core.seeding import RandomStream, held_generators
from ray_torchsource._ray.read.building import Build
from ray_torchsource._ray.read.crashes import without_crashes
from ray_torchsource._ray.read.plan import PROBES, TRIAL_BYTES, TRIAL_ROWS, TRIAL_SECONDS, Plan, Trial
from ray_torchsource._reading.indexed import Chunk, Fetcher, Probe, has_getitems, probe
from ray_torchsource._reading.options import ReadOptions
from ray_torchsource._reading.streams import Split

_SLOW_PROBES_SECONDS = 0.5  # Past this, three probes are enough.
SECOND_LOOKS = 10
_IN_TURN = "a sample depends on those fetched before it. Make __getitem__ go by its index alone."


def look_at_indexed(plan: Plan, built: Build, rebuild: Callable[[], Build], options: ReadOptions) -> Plan:
    length, trial, dataset = len(built.dataset), Trial(options), without_crashes(built.dataset)
    if options.verify and not isinstance(options.unpack, Carry):  # A job's folder has its own stamps.
        plan = replace(plan, listings=built.entries)
    with RandomStream(0):
        started = time.perf_counter()
        plan = take_probes(plan, built, trial)
        probe_seconds = (time.perf_counter() - started) / max(1, 2 * len(plan.probes))
        plan = replace(plan, sliced=built.gather is not None, batched=_gives_lists(dataset, plan))
        size = 1 if plan.reuses_samples else np.clip(TRIAL_SECONDS / 4 / max(probe_seconds, 1e-6), 1, 128)
        size = max(1, min(int(size), TRIAL_BYTES // trial.bytes_per_row))
        # The first comes alone, to be seen before a later one can overwrite it.
        cuts = pairwise(chain([0], range(1, length, size), [length]))
        chunks = (list(range(start, stop)) for start, stop in cuts if start < stop)
        trial.time(Fetcher(dataset, batched=plan.batched).chunks(chunks))
    plan = trial.fill(plan)
    if options.io_threads > 1 or (plan.batched and not getattr(built.dataset, "fetches_singly", False)):
        plan = replace(plan, steady_rows=TRIAL_ROWS)  # Samples that are made side by side share no buffer.
    if plan.sliced:  # Only copied, at some gigabytes a second.
        copying = 2e-8 + plan.bytes_per_row / 2e9
        return replace(plan, seconds_per_row=copying, cpu_seconds_per_row=copying)
    if not plan.repeatable and length > 1 and _goes_by_turn(rebuild, length):
        return replace(plan, in_turn=True, probes={}, split=Split(plan.split.kind, 1, _IN_TURN))
    advice = on_threads(plan.name, plan.seconds_per_row, plan.cpu_seconds_per_row, options.io_threads)
    return replace(plan, advice=advice)


def take_probes(plan: Plan, built: Build, trial: Trial | None = None) -> Plan:
    dataset = without_crashes(built.dataset)
    last, deadline = len(dataset) - 1, time.perf_counter() + _SLOW_PROBES_SECONDS
    # The ends and the middle come first, since slow samples leave no time for more.
    spread = [0, last, *(last * eighths // PROBES for eighths in (4, 2, 6, 1, 3, 5))] if last >= 0 else []
    probes: dict[int, Fingerprint] = {}
    unstable: set[str] = set()
    draws, reuses, before = frozenset[str](), False, None
    for number, index in enumerate(dict.fromkeys(spread)):
        if number >= 3 and time.perf_counter() > deadline:
            break
        first = probe(dataset, index, built.own_generators)
        own = held_generators(built.dataset) if first.fingerprint is not None and not probes else {}
        if own.keys() - built.own_generators.keys():
            built.own_generators, plan = own, replace(plan, warm_index=index)
            first = probe(dataset, index, own)
        if first.fingerprint is None:
            continue
        if before is not None:
            reuses |= bool(differences(before.fingerprint or {}, fingerprint(before.sample)))
        if trial:
            trial.add(Chunk([index], [first.sample]))
        before = probe(dataset, index, built.own_generators)
        unstable |= differences(first.fingerprint, before.fingerprint or {})
        probes[index], draws = first.fingerprint, draws | first.draws
    stable = {i: {path: leaf for path, leaf in p.items() if path not in unstable} for i, p in probes.items()}
    return replace(
        plan, probes=stable, draws=draws, repeatable=bool(probes) and not unstable, reuses_samples=reuses
    )


def _goes_by_turn(rebuild: Callable[[], Build], length: int) -> bool:
    """Whether some field changes from fetch to fetch in the same way, whichever indices are asked for."""

    def fetched(indices: range) -> list[Fingerprint]:
        built = rebuild()
        dataset = without_crashes(built.dataset)
        return [probe(dataset, index, built.own_generators).fingerprint or {} for index in indices[:PROBES]]

    upwards, downwards = fetched(range(length)), fetched(range(length)[::-1])
    varying = {path for sample in upwards for path in differences(upwards[0], sample)}
    by_index = {path for pair in zip(upwards, downwards, strict=True) for path in differences(*pair)}
    return bool(varying - by_index)


def checked_build(plan: Plan, rebuild: Callable[[], Build], *, verify: bool) -> Build:
    built = rebuild()
    if len(built.dataset) != plan.length:
        raise disagreement(plan, f"one has {plan.length} samples and another {len(built.dataset)}")
    warmed(plan, built)
    if not verify:
        return built
    steady = [_check_probe(built, plan, index, expected) for index, expected in plan.probes.items()]
    if plan.repeatable and all(steady):
        return built
    del built  # The probes may have altered it.
    return warmed(plan, rebuild())


def warmed(plan: Plan, built: Build) -> Build:
    if plan.warm_index is not None and plan.repeatable:
        probe(built.dataset, plan.warm_index, {})
    return built


def _check_probe(built: Build, plan: Plan, index: int, expected: Fingerprint) -> bool:
    """Raises if the sample is steadily another than the plan's. Returns whether it matched at once."""

    def look() -> Probe:
        return probe(built.dataset, index, built.own_generators)

    first = look().fingerprint
    if first is None or not (differing := differences(expected, first)):
        return True  # A sample that fails here is the read's to retry or skip.
    # A rare augmentation, from a generator that we cannot reach, can have repeated by chance in planning.
    for _ in range(SECOND_LOOKS):
        again = look().fingerprint or first
        differing -= differences(first, again) | differences(again, first)
        if not differing:
            return False
    raise disagreement(plan, f"they differ at index {index}, in {min(differing)}")


def disagreement(plan: Plan, how: str) -> ValueError:
    return ValueError(
        f"The workers built different {plan.name} datasets: {how}. Samples would be lost or repeated. "
        "If its files or its code have changed since the read was planned, call from_torch again. "
        "Otherwise make the factory give the same dataset in every process: sort whatever comes from "
        "os.listdir, glob or a set, and give each node the same files. If values differ on purpose, pass "
        "verify=False."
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
