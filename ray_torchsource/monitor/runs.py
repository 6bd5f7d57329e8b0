"""Each run's records, in bounded memory."""

import sqlite3
import time
from collections import Counter, OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ray import cloudpickle

RUNS_IN_MEMORY = 8
FORGET_AFTER_SECONDS = 7 * 24 * 3600


@dataclass
class Run:
    agreed: dict[Hashable, Any] = field(default_factory=dict)
    skipped: set[Hashable] = field(default_factory=set)
    indices: Counter[int] = field(default_factory=Counter)


class Runs:
    """Keeps the latest runs in memory, and parks the others in a temporary file.

    Nobody reports that a run has ended, and a silent one may only be paused, as a training epoch is
    during validation. Dropping its records would leave its replays unchecked.
    """

    def __init__(self) -> None:
        self._recent: OrderedDict[str, Run] = OrderedDict()
        self._any_parked = False

    def __getitem__(self, name: str) -> Run:
        if name not in self._recent:
            self._recent[name] = self._unpark(name) or Run()
            if len(self._recent) > RUNS_IN_MEMORY:
                self._park(*self._recent.popitem(last=False))
        self._recent.move_to_end(name)
        return self._recent[name]

    @cached_property
    def _parked(self) -> sqlite3.Connection:
        # With an empty name SQLite makes a file that vanishes with the process, even a killed one.
        database = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        database.execute("CREATE TABLE runs (name TEXT PRIMARY KEY, since REAL, records BLOB)")
        database.execute("CREATE INDEX by_age ON runs (since)")
        return database

    def _park(self, name: str, run: Run) -> None:
        now = time.monotonic()
        self._parked.execute("DELETE FROM runs WHERE since < ?", (now - FORGET_AFTER_SECONDS,))
        self._parked.execute("REPLACE INTO runs VALUES (?, ?, ?)", (name, now, cloudpickle.dumps(run)))
        self._any_parked = True

    def _unpark(self, name: str) -> Run | None:
        if not self._any_parked:
            return None
        row = self._parked.execute("SELECT records FROM runs WHERE name = ?", (name,)).fetchone()
        return cloudpickle.loads(row[0]) if row else None
