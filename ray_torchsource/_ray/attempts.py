"""Where the earlier attempts of a task died, since Ray would retry it without end."""

import json
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b

from ray_torchsource._core.seeding import RandomStream
from ray_torchsource._ray import compat

# A lost node or a killed worker rarely strikes one place this often, and what kills its process always does.
DEATHS_IN_A_BATCH = 3
_current = threading.local()


class Attempt:
    """A first attempt leaves no notes, and so costs nothing. Each later one notes the place that it is in."""

    def __init__(self, task: str, number: int) -> None:
        self.task, self.number = task, number
        self._key = f"task:{task}:place"
        self._place: str | None = None
        self.blocks: Counter[str] = Counter()
        noted = compat.recall(self._key) if number else None
        died_at, deaths = json.loads(noted or b"[null, {}]")
        self.died_at: str | None = died_at
        self.deaths: Counter[str] = Counter(deaths)
        if self.died_at is not None:
            self.deaths[self.died_at] += 1
            self.move_to(None)

    @classmethod
    def current(cls) -> "Attempt":
        task, number = compat.task_attempt()
        known = getattr(_current, "attempt", None)
        if known is None or (known.task, known.number) != (task, number) or not task:
            _current.attempt = cls(task, number)
        return _current.attempt

    def move_to(self, place: str | None) -> None:
        self._place = place
        if self.number:
            compat.note(self._key, json.dumps([place, self.deaths]).encode())

    def enter(self, place: str, advice: str) -> None:
        """Begins work on one batch, or refuses it if it has ended too many processes."""
        if self.deaths[place] >= DEATHS_IN_A_BATCH:
            raise RuntimeError(
                f"{place} has ended its process {self.deaths[place]} times, by a crash or by running out of "
                f"memory. {advice}"
            )
        self.move_to(place)

    @contextmanager
    def doing(self, place: str, advice: str) -> Iterator[None]:
        outer = self._place
        self.enter(place, advice)
        yield
        self.move_to(outer)

    @contextmanager
    def on_block(self, stage: str, fix: str) -> Iterator[RandomStream]:
        """Goes around a stage's work on its next block. Ray splices a retried task's output unchecked, so
        it also gives random draws that are the same in each attempt, and differ in each task.
        """
        self.blocks[stage] += 1
        place = f"The stage '{stage}', on block {self.blocks[stage]} of its task,"
        with self.doing(place, f"{fix} If that does not help, run its code alone on the data."):
            yield RandomStream(
                int.from_bytes(blake2b(f"{self.task} {place}".encode(), digest_size=8).digest())
            )

    def forget(self) -> None:
        if self.number:
            compat.note(self._key, None)
