"""Calling a user's factory, so that every worker gets the same dataset."""

import getpass
import inspect
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from ray_torchsource._core.seeding import RandomStream
from ray_torchsource._datasets.kinds import AnyDataset, check_dataset
from ray_torchsource._datasets.streams import Shard

_SHARD_PARAMETERS = {"shard_index", "num_shards"}


class Factory:
    """A user's factory, and an identity by which workers know their builds of it."""

    def __init__(self, function: Callable[..., AnyDataset]) -> None:
        self.id = uuid.uuid4().hex
        self._function = function
        self.takes_shard = _takes_shard(function)

    @property
    def marker(self) -> Path:
        """A file that exists once this machine has built the dataset."""
        return Path(tempfile.gettempdir(), f"ray-torchsource-{getpass.getuser()}", f"{self.id}.built")

    def build(self, shard: Shard | None = None) -> Any:
        """The first build on a machine runs alone, since it may download or unpack files."""
        if not self.marker.exists():
            with FileLock(self.marker.with_suffix(".lock")):
                if not self.marker.exists():
                    dataset = self._call(shard)
                    self.marker.touch()
                    return dataset
        return self._call(shard)

    def _call(self, shard: Shard | None) -> Any:
        arguments = {}
        if self.takes_shard and shard:
            arguments = {"shard_index": shard.index, "num_shards": shard.count}
        # Constant whatever the read's seed is, so that an unseeded random_split agrees between reads too.
        with RandomStream(0):
            try:
                dataset = self._function(**arguments)
            except Exception as error:
                error.add_note("The dataset factory raised this. It must be able to run on every worker.")
                raise
        check_dataset(dataset, "The factory returned")
        return dataset


def _takes_shard(factory: Callable[..., AnyDataset]) -> bool:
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
