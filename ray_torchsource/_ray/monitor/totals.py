"""Rows and seconds: how workers send them, and how a server adds them up."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import ray

from ray_torchsource._core.timing import Totals, this_process
from ray_torchsource._ray.monitor.host import Client, JobServer

# A retry follows its first attempt closely, so only the latest keys need remembering.
MAX_KEYS = 100_000


@dataclass(frozen=True)
class Add:
    """One block's totals."""

    rows: int
    seconds: Mapping[str, float]
    key: Hashable | None = None
    worker: Hashable = None


@dataclass(frozen=True)
class GetTotals:
    """Is answered with `Totals`."""


class TotalsServer(JobServer):
    """Adds up what a job's workers report."""

    def __init__(self) -> None:
        self._totals = Totals()
        self._keys: OrderedDict[Hashable, None] = OrderedDict()
        self.register(Add, self._add)
        self.register(GetTotals, lambda _: replace(self._totals))  # A copy, without its list of workers.

    def _add(self, message: Add) -> None:
        self._totals.add(message.seconds, message.worker, just_now=True)
        if message.key not in self._keys:
            self._totals.rows += message.rows
        if message.key is not None:
            self._keys[message.key] = None
            self._keys.move_to_end(message.key)
        if len(self._keys) > MAX_KEYS:
            self._keys.popitem(last=False)


class Reporter:
    """What a worker holds to send its totals, with the seconds that a `Stopwatch` gave."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._last: ray.ObjectRef | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Reporter, (self._client,)

    def send(self, rows: int, seconds: Mapping[str, float], *, key: Hashable | None = None) -> None:
        """Sends one block's totals without waiting. A repeated `key` counts its rows once."""
        self._last = self._client.submit(Add(rows, dict(seconds), key, this_process()))

    def flush(self) -> None:
        """Waits until what was sent has arrived."""
        last, self._last = self._last, None
        if last is not None:
            ray.get(last)
