"""Rows and seconds: how workers send them, and how a server adds them up."""

import os
import socket
import time
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import ray

from ray_torchsource._core.report import Totals
from ray_torchsource._core.timing import queued_per_cpu_second
from ray_torchsource._ray.monitor.host import Client, JobServer

# A retry follows its first attempt closely, so only the latest keys and workers need remembering.
MAX_KEYS = 100_000
MAX_WORKERS = 10_000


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
        self._keys: OrderedDict[Hashable, float] = OrderedDict()
        self._last_heard: dict[str, OrderedDict[Hashable, float]] = {}
        self.register(Add, self._add)
        self.register(GetTotals, lambda _: self._totals)

    def _add(self, message: Add) -> None:
        totals, now = self._totals, time.monotonic()
        if message.key not in self._keys:
            totals.rows += message.rows
        if message.key is not None:
            _remember(self._keys, message.key, now, MAX_KEYS)
        began = now - sum(s for phase, s in message.seconds.items() if not phase.startswith("getitem_"))
        for phase, seconds in message.seconds.items():
            if seconds <= 0:
                continue
            totals.seconds[phase] = totals.seconds.get(phase, 0.0) + seconds
            heard = self._last_heard.setdefault(phase, OrderedDict())
            _remember(heard, message.worker, now, MAX_WORKERS)
            # Whoever reported while this block was being made was at work beside its worker.
            at_once = sum(1 for _ in takewhile(lambda at: at >= began, reversed(heard.values())))
            totals.workers[phase] = max(totals.workers.get(phase, 1), at_once)


def _remember(latest: OrderedDict[Hashable, float], key: Hashable, now: float, limit: int) -> None:
    latest[key] = now
    latest.move_to_end(key)
    if len(latest) > limit:
        latest.popitem(last=False)


class Reporter:
    """What a worker holds to send its totals.

    The phases are "factory", "getitem", "getitem_cpu" (the CPU part of "getitem"), "conversion",
    "preprocessing", "copies" and "model".
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._last: ray.ObjectRef | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Reporter, (self._client,)

    def send(self, rows: int, seconds: Mapping[str, float], *, key: Hashable | None = None) -> None:
        """Sends one block's totals without waiting. A repeated `key` counts its rows once."""
        seconds = dict(seconds)
        if "getitem_cpu" in seconds:
            seconds["getitem_queued"] = seconds["getitem_cpu"] * queued_per_cpu_second()
        self._last = self._client.submit(Add(rows, seconds, key, (socket.gethostname(), os.getpid())))

    def flush(self) -> None:
        """Waits until what was sent has arrived."""
        last, self._last = self._last, None
        if last is not None:
            ray.get(last)
