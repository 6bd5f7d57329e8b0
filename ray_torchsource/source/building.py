"""Calling a user's factory, so that every worker gets the same dataset."""

import getpass
import inspect
import tempfile
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch.utils.data import DataLoader

from ray_torchsource._reading.kinds import is_map_style
from ray_torchsource._reading.streams import Shard
from ray_torchsource._sampling.rng import RandomStream

_SHARD_PARAMETERS = {"shard_index", "num_shards"}


def is_factory(value: object) -> bool:
    """A dataset may be callable too, and is then still a dataset."""
    return callable(value) and not (is_map_style(value) or isinstance(value, Iterable))


def check_dataset(dataset: object, origin: str) -> None:
    """Refuses what is no dataset. `origin` begins the message, as in "The factory returned"."""
    if isinstance(dataset, DataLoader):
        fix = "Give its `.dataset` instead."
    elif isinstance(dataset, Mapping):
        fix = f"Give one of its values instead; its keys begin with {list(dataset)[:5]}."
    elif isinstance(dataset, str | bytes) or not (is_map_style(dataset) or isinstance(dataset, Iterable)):
        fix = "A dataset has __len__ and __getitem__, or __iter__."
    else:
        return
    raise TypeError(f"{origin} a {type(dataset).__name__}, which is not a dataset. {fix}")


class Recipe:
    """A factory, and an identity by which workers know their builds of it."""

    def __init__(self, factory: Callable[..., Any]) -> None:
        self.id = uuid.uuid4().hex
        self._factory = factory
        self.takes_shard = _takes_shard(factory)

    def build(self, shard: Shard | None = None) -> Any:
        """The first build on a machine runs alone, since it may download or unpack files."""
        folder = Path(tempfile.gettempdir()) / f"ray-torchsource-{getpass.getuser()}"
        built = folder / f"{self.id}.built"
        if not built.exists():
            with FileLock(folder / f"{self.id}.lock"):
                if not built.exists():
                    dataset = self._call(shard)
                    built.touch()
                    return dataset
        return self._call(shard)

    def _call(self, shard: Shard | None) -> Any:
        arguments = {}
        if self.takes_shard and shard:
            arguments = {"shard_index": shard.index, "num_shards": shard.count}
        # Constant whatever the read's seed is, so that an unseeded random_split agrees between reads too.
        with RandomStream(0):
            try:
                dataset = self._factory(**arguments)
            except Exception as error:
                error.add_note("The dataset factory raised this. It must be able to run on every worker.")
                raise
        check_dataset(dataset, "The factory returned")
        return dataset


def _takes_shard(factory: Callable[..., Any]) -> bool:
    try:
        parameters = inspect.signature(factory).parameters.values()
    except ValueError:  # Built-in callables, and partials of them, may have no signature.
        return False
    # A partial that fixes the shard asks for that one shard.
    offered = {p.name for p in parameters} - set(getattr(factory, "keywords", ()))
    takes_shard = offered >= _SHARD_PARAMETERS
    required = [
        p.name
        for p in parameters
        if p.default is p.empty
        and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        and not (takes_shard and p.name in _SHARD_PARAMETERS)
    ]
    if required:
        raise TypeError(
            f"A factory takes no arguments, or (shard_index, num_shards), but this one requires {required}. "
            "Give them with functools.partial or a lambda."
        )
    return takes_shard
