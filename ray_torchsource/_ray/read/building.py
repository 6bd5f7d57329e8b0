"""Calling a factory on a worker, and keeping its builds between tasks for as long as they are current."""

import tempfile
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import ray
from filelock import FileLock

from ray_torchsource._core.collecting import collecting_rarely
from ray_torchsource._core.freshness import Sources, note_modules, traced_sources
from ray_torchsource._core.seeding import Generators, held_generators
from ray_torchsource._datasets.entries import entry_digests
from ray_torchsource._datasets.factory import Factory
from ray_torchsource._datasets.stacked import Gather, find_gather
from ray_torchsource._datasets.streams import Shard
from ray_torchsource._ray import compat
from ray_torchsource._ray.attempts import Attempt
from ray_torchsource._ray.worker import ON_EDITED_CODE

_CACHED = 2  # A training and a validation set.


@dataclass
class Build:
    """`pass_id` is the last pass for which it was found current."""

    dataset: Any
    sources: Sources
    pass_id: str | None = None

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
                    built = _traced(factory, shard)
                    compat.note(marker, b"yes")
                    return built
            finally:
                lock.unlink(missing_ok=True)
    return _traced(factory, shard)


def _traced(factory: Factory, shard: Shard) -> Build:
    advice = "Run it alone to see why, or give each task more memory."
    with (
        Attempt.current().doing("The dataset factory", advice),
        traced_sources() as sources,
        collecting_rarely(),
    ):
        dataset = factory.build(shard)
    note_modules()
    sources.traced |= factory.is_snapshot
    return Build(dataset, sources)


_builds: OrderedDict[Hashable, Build] = OrderedDict()
_lock = threading.RLock()
ON_EDITED_CODE.append(_builds.clear)


def cached(key: Hashable, pass_id: str | None, make: Callable[[], Build], *, lasting: bool) -> Build:
    """This worker's build. A `lasting` one serves later passes too, unless what it read may have changed."""
    with _lock:
        built = _builds.pop(key, None)
        if built is None or not (built.pass_id == pass_id or (lasting and built.sources.are_current())):
            del built
            while len(_builds) >= _CACHED:
                _builds.popitem(last=False)
            built = make()
        built.pass_id, _builds[key] = pass_id, built
        return built


def forget(key: Hashable) -> None:
    with _lock:
        _builds.pop(key, None)
