"""Calling a factory on a worker, and keeping its builds between the tasks of one pass."""

import tempfile
import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import ray
from filelock import FileLock

from ray_torchsource._core.collecting import collecting_rarely
from ray_torchsource._core.freshness import note_modules
from ray_torchsource._core.seeding import Generators, held_generators
from ray_torchsource._ray import compat
from ray_torchsource._ray.attempts import Attempt
from ray_torchsource._ray.worker import ON_EDITED_CODE
from ray_torchsource._reading.factory import Factory
from ray_torchsource._reading.sameness.entries import entry_digests
from ray_torchsource._reading.stacked import Gather, find_gather
from ray_torchsource._reading.streams import Shard

_CACHED = 2  # A training and a validation set.


@dataclass
class Build:
    """The dataset that one call of a factory gave, and what has been worked out about it."""

    dataset: Any

    @cached_property
    def gather(self) -> Gather | None:
        return find_gather(self.dataset)

    @cached_property
    def entries(self) -> dict[str, int]:
        return entry_digests(self.dataset)

    @cached_property
    def own_generators(self) -> Generators:
        return held_generators(self.dataset)


def built_here(factory: Factory) -> str:
    """The note that says that this node has built the dataset."""
    return f"built:{factory.id}:{ray.get_runtime_context().get_node_id() if ray.is_initialized() else ''}"


def build(factory: Factory, shard: Shard) -> Build:
    """The first build on a machine runs alone, since it may download or unpack files."""
    if not compat.recall(marker := built_here(factory)):
        lock = Path(tempfile.gettempdir(), f"ray-torchsource-{factory.id}.lock")
        with FileLock(lock):
            try:
                if not compat.recall(marker):
                    built = _call_factory(factory, shard)
                    compat.note(marker, b"yes")
                    return built
            finally:
                lock.unlink(missing_ok=True)
    return _call_factory(factory, shard)


def _call_factory(factory: Factory, shard: Shard) -> Build:
    advice = "Run it alone to see why, or give each task more memory."
    with Attempt.current().doing("The dataset factory", advice), collecting_rarely():
        dataset = factory.build(shard)
    note_modules()
    return Build(dataset)


# For each factory's id, its latest pass's id and build. The one that was used longest ago comes first.
_builds: OrderedDict[str, tuple[str, Build]] = OrderedDict()
_lock = threading.RLock()
ON_EDITED_CODE.append(_builds.clear)


def cached(factory: Factory, pass_id: str, make: Callable[[], Build]) -> Build:
    """This worker's build for one pass. The next pass builds again, since the data may have changed."""
    with _lock:
        if factory.id in _builds and _builds[factory.id][0] != pass_id:
            del _builds[factory.id]
        if factory.id not in _builds:
            # Room is made first, since a dataset may take much of the worker's memory.
            while len(_builds) >= _CACHED:
                _builds.popitem(last=False)
            _builds[factory.id] = (pass_id, make())
        _builds.move_to_end(factory.id)
        return _builds[factory.id][1]


def forget(factory: Factory) -> None:
    with _lock:
        _builds.pop(factory.id, None)
