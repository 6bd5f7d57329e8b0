"""The map-style builds that a worker keeps between tasks, each checked against its plan."""

import threading
from collections import OrderedDict
from functools import cached_property

from ray_torchsource._core.fingerprint import Fingerprint, differences
from ray_torchsource._datasets.factory import Factory
from ray_torchsource._datasets.indexed import probe
from ray_torchsource._datasets.kinds import MapStyle
from ray_torchsource._datasets.stacked import Gather, find_gather
from ray_torchsource._ray.read.planning import Plan

_CACHED = 2  # A training and a validation set.
_SECOND_LOOKS = 10


class Build:
    def __init__(self, dataset: MapStyle, pass_id: str | None = None) -> None:
        self.dataset = dataset
        self.pass_id = pass_id

    @cached_property
    def gather(self) -> Gather | None:
        return find_gather(self.dataset)


_builds: OrderedDict[str, Build] = OrderedDict()
_lock = threading.RLock()


def keep(factory: Factory, build: Build) -> None:
    with _lock:
        _make_room()
        _builds[factory.id] = build


def forget(factory: Factory) -> None:
    with _lock:
        _builds.pop(factory.id, None)


def get_build(factory: Factory, plan: Plan, pass_id: str, *, verify: bool) -> Build:
    """This worker's build. One whose samples do not repeat may be altered by reading, so lasts one pass."""
    with _lock:
        build = _builds.pop(factory.id, None)
        if build is None or not (plan.repeatable or build.pass_id == pass_id):
            del build
            _make_room()
            build = Build(_checked_build(factory, plan, verify), pass_id)
        _builds[factory.id] = build
        return build


def _make_room() -> None:
    while len(_builds) >= _CACHED:
        _builds.popitem(last=False)


def _checked_build(factory: Factory, plan: Plan, verify: bool) -> MapStyle:
    dataset = factory.build()
    if len(dataset) != plan.length:
        raise _disagreement(plan, f"one has {plan.length} samples and another {len(dataset)}")
    if not verify:
        return dataset
    steady = [_check_probe(dataset, plan, index, expected) for index, expected in plan.probes.items()]
    if plan.repeatable and all(steady):
        return dataset
    del dataset  # The probes may have altered it.
    return factory.build()


def _check_probe(dataset: MapStyle, plan: Plan, index: int, expected: Fingerprint) -> bool:
    """Raises if the sample is steadily another than the plan's. Returns whether it matched at once."""
    first = probe(dataset, index, {}).fingerprint
    if first is None or not (differing := differences(expected, first)):
        return True  # A sample that fails here is the read's to retry or skip.
    # A rare augmentation, from a generator of the dataset's own, can have repeated by chance in planning.
    for _ in range(_SECOND_LOOKS):
        again = probe(dataset, index, {}).fingerprint or first
        differing -= differences(first, again) | differences(again, first)
        if not differing:
            return False
    raise _disagreement(plan, f"they differ at index {index}, in {min(differing)}")


def _disagreement(plan: Plan, how: str) -> ValueError:
    return ValueError(
        f"The workers built different {plan.name} datasets: {how}. Samples would be lost or repeated. "
        "Make the factory give the same dataset in every process: sort whatever comes from os.listdir, glob "
        "or a set, and give each node the same files. If values differ on purpose, pass verify=False."
    )
