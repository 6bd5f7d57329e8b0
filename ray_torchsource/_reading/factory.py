"""Calling a user's factory, so that every worker gets the same dataset."""

import copy
import inspect
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from ray_torchsource._core.consuming import WouldConsume, harmlessly
from ray_torchsource._core.seeding import RandomStream
from ray_torchsource._datasets.kinds import AnyDataset, check_dataset
from ray_torchsource._datasets.tables.frames import frame_as_dataset
from ray_torchsource._reading.sameness.beginnings import NOT_BEGUN, Earlier
from ray_torchsource._reading.streams import Shard

_SHARD_PARAMETERS = {"shard_index", "num_shards"}


class Factory:
    """A user's factory, and an identity by which workers know their builds of it."""

    def __init__(self, function: Callable[..., AnyDataset]) -> None:
        self.id = uuid.uuid4().hex
        self.name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        self._function = function
        self.is_snapshot = getattr(function, "is_snapshot", False) is True  # Its data can never change.
        self._takes = _parameters_to_fill(function)
        self.takes_shard, self.takes_epoch = "shard_index" in self._takes, "epoch" in self._takes

    def build(self, shard: Shard) -> Any:
        offered = {"shard_index": shard.index, "num_shards": shard.count, "epoch": shard.epoch or 0}
        # Constant whatever the read's seed is, so that an unseeded random_split agrees between reads too.
        with RandomStream(0):
            try:
                dataset = self._function(**{name: offered[name] for name in self._takes})
            except Exception as error:
                error.add_note("The dataset factory raised this. It must be able to run on every worker.")
                raise
        dataset = frame_as_dataset(dataset)
        check_dataset(dataset, "The factory returned")
        return dataset

    def for_a_look(self) -> "Factory":
        """A twin for builds that are thrown away. One that would take samples raises `WouldConsume`."""
        twin = copy.copy(self)
        if self.takes_shard:
            twin._function = lambda **arguments: harmlessly(partial(self._function, **arguments))
        return twin

    def earlier_attempt(self, shard: Shard, first: int) -> Earlier:
        """What is known of an attempt to read `shard` that noted `first`. Finding out takes no sample."""
        if first != NOT_BEGUN and self.takes_shard:
            try:
                with suppress(Exception):  # The real build meets it again.
                    self.for_a_look().build(shard)
            except WouldConsume:
                return Earlier(first, build_may_consume=True)
        return Earlier(first, build_may_consume=False)


def _parameters_to_fill(function: Callable[..., AnyDataset]) -> set[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # Built-in callables, and partials of them, may have no signature.
        return set()
    # A partial that fixes the shard asks for that one shard.
    offered = {p.name for p in parameters} - set(getattr(function, "keywords", ()))
    filled = (_SHARD_PARAMETERS if offered >= _SHARD_PARAMETERS else set()) | (offered & {"epoch"})
    required = [
        p.name
        for p in parameters
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in filled
    ]
    if required:
        raise TypeError(
            "A factory may take (shard_index, num_shards) and epoch, but this one requires "
            f"{required}. Give them with functools.partial or a lambda."
        )
    return filled
