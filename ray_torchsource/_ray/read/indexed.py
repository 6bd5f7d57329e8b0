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
from ray_torchsource._datasets.ahead import reads_ahead
from ray_torchsource._ray.read.building import Build
from ray_torchsource._ray.read.crashes import without_crashes
from ray_torchsource._ray.read.plan import PROBES, TRIAL_BYTES, TRIAL_ROWS, TRIAL_SECONDS, Plan, Trial
from ray_torchsource._reading.options import ReadOptions
from ray_torchsource._reading.reader import SampleReader, has_getitems
from ray_torchsource._reading.sameness.builds import Description
from ray_torchsource._reading.sameness.probes import probe
from ray_torchsource._reading.samples import Chunk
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
        probe_seconds = (time.perf_counter() - started) / max(1, 2 * len(plan.probes.samples))
        plan = replace(plan, sliced=built.gather is not None, batched=_gives_lists(dataset, plan))
        size = 1 if plan.reuses_samples else np.clip(TRIAL_SECONDS / 4 / max(probe_seconds, 1e-6), 1, 128)
        size = max(1, min(int(size), TRIAL_BYTES // trial.bytes_per_row))
        # The first comes alone, to be seen before a later one can overwrite it.
        cuts = pairwise(chain([0], range(1, length, size), [length]))
        chunks = (list(range(start, stop)) for start, stop in cuts if start < stop)
        reader = SampleReader(dataset, batched=plan.batched)
        trial.time(Chunk(indices, reader.read(indices)) for indices in chunks)
    plan = trial.fill(plan)
    if options.io_threads > 1 or (plan.batched and not getattr(built.dataset, "fetches_singly", False)):
        plan = replace(plan, steady_rows=TRIAL_ROWS)  # Samples that are made side by side share no buffer.
    if plan.sliced:  # Only copied, at some gigabytes a second.
        copying = 2e-8 + plan.bytes_per_row / 2e9
        return replace(plan, seconds_per_row=copying, cpu_seconds_per_row=copying)
    if not plan.repeatable and length > 1 and _goes_by_turn(rebuild, length):
        return replace(plan, in_turn=True, probes=Description(), split=Split(plan.split.kind, 1, _IN_TURN))
    if reads_ahead(built.dataset):  # It waited only because these few samples were not announced.
        return plan
    advice = on_threads(plan.name, plan.seconds_per_row, plan.cpu_seconds_per_row, options.io_threads)
    return replace(plan, advice=advice)


def take_probes(plan: Plan, built: Build, trial: Trial | None = None) -> Plan:
    """Fetches a few samples twice each, to describe the build and to see how its samples behave."""
    dataset = without_crashes(built.dataset)
    last, deadline = len(dataset) - 1, time.perf_counter() + _SLOW_PROBES_SECONDS
    # The ends and the middle come first, since slow samples leave no time for more.
    spread = [0, last, *(last * eighths // PROBES for eighths in (4, 2, 6, 1, 3, 5))] if last >= 0 else []
    probes = Description(plan.length)
    draws, reuses, before = frozenset[str](), False, None
    for number, index in enumerate(dict.fromkeys(spread)):
        if number >= 3 and time.perf_counter() > deadline:
            break
        first = probe(dataset, index, built.own_generators)
        own = held_generators(built.dataset) if first.fingerprint is not None and not probes.samples else {}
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
        probes.add(index, first.fingerprint)
        probes.add(index, before.fingerprint or {})
        draws |= first.draws
    repeatable = bool(probes.samples) and not probes.noisy
    return replace(plan, probes=probes, draws=draws, repeatable=repeatable, reuses_samples=reuses)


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
    """A new build, which is refused if it is other data than the plan's."""
    built = rebuild()
    found = Description(len(built.dataset))
    if how := Description(plan.length).difference(found):
        raise disagreement(plan, how)
    warmed(plan, built)
    if not verify:
        return built
    for index in plan.probes.samples:
        # A rare augmentation, from a generator that we cannot reach, can have repeated by chance in planning.
        for _ in range(1 + SECOND_LOOKS):
            found.add(index, probe(built.dataset, index, built.own_generators).fingerprint)
            if not plan.probes.differing_fields(found, index):
                break
        else:
            raise disagreement(plan, plan.probes.difference(found))
    if plan.repeatable and not found.noisy:
        return built
    del built  # The probes may have altered it.
    return warmed(plan, rebuild())


def warmed(plan: Plan, built: Build) -> Build:
    if plan.warm_index is not None and plan.repeatable:
        probe(built.dataset, plan.warm_index, {})
    return built


def disagreement(plan: Plan, how: str | None) -> ValueError:
    return ValueError(
        f"The workers built different {plan.name} datasets: {how}. Samples would be lost or repeated. "
        "If its files or its code have changed since the read was planned, call from_torch again. "
        "Otherwise make the factory give the same dataset in every process: sort whatever comes from "
        "os.listdir, glob or a set, and give each node the same files. If values differ on purpose, pass "
        "verify=False."
    )


def _gives_lists(dataset: Any, plan: Plan) -> bool:
    """Some `__getitems__` return a collated batch instead, which is of no use here."""
    if not (plan.probes.samples and has_getitems(dataset)):
        return False
    index, expected = next(iter(plan.probes.samples.items()))
    try:
        samples = dataset.__getitems__([index] * 3)
    except Exception:
        return False
    fields = expected.keys() - plan.probes.noisy
    is_list = isinstance(samples, list | tuple) and len(samples) == 3
    return is_list and all(fingerprint(sample).keys() >= fields for sample in samples)
