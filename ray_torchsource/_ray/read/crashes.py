"""Finding the sample that ends its process, over the attempts of one task."""

import json
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from ray_torchsource._core.errors import ProcessDied
from ray_torchsource._datasets.kinds import MapStyle
from ray_torchsource._ray.attempts import DEATHS_IN_A_BATCH, Attempt
from ray_torchsource._reading.crashes import DEATHS_IN_A_SAMPLE, CrashLog
from ray_torchsource._reading.reader import SampleReader

_SAMPLE, _CHUNKS, _STRETCH = "sample ", "chunks ", "stretch "
_STRETCH_SAMPLES = 256


def _deaths(attempt: Attempt, kind: str) -> dict[Any, int]:
    places = ((place.removeprefix(kind), n) for place, n in attempt.deaths.items() if place.startswith(kind))
    return {int(place) if place.isdecimal() else place: deaths for place, deaths in places}


def fatal_samples(attempt: Attempt, name: str, dataset: Callable[[], MapStyle]) -> set[int]:
    """Fetches the last death's suspects one by one, and returns those that have ended enough processes."""
    died_at, alone = attempt.died_at or "", _deaths(attempt, _SAMPLE)
    suspects = [index for index, deaths in alone.items() if deaths < DEATHS_IN_A_SAMPLE]
    if died_at.startswith(_CHUNKS):
        in_flight = json.loads(died_at.removeprefix(_CHUNKS))
        if attempt.deaths[died_at] >= DEATHS_IN_A_BATCH + len(alone.keys() & set(in_flight)):
            raise RuntimeError(
                f"Fetching the {len(in_flight)} samples of {name} from {in_flight[0]} on ends the process "
                "every time, though none does alone. It may be running out of memory: lower io_threads, or "
                "raise num_cpus so that fewer tasks run at once."
            )
        suspects += [index for index in in_flight if index not in alone]
    reader = SampleReader(dataset() if suspects else None)
    for index in suspects:
        attempt.move_to(f"{_SAMPLE}{index}")
        reader.read([index])
    attempt.move_to(None)
    return {index for index, deaths in alone.items() if deaths >= DEATHS_IN_A_SAMPLE}


def noted_chunks(attempt: Attempt, chunks: Iterable[list[int]], in_flight: int) -> Iterator[list[int]]:
    """Notes the latest chunks as each is handed out. Threads work on `in_flight` of them at once."""
    latest: deque[list[int]] = deque(maxlen=in_flight)
    for chunk in chunks:
        latest.append(chunk)
        attempt.move_to(_CHUNKS + json.dumps([index for each in latest for index in each]))
        yield chunk


def noted_stream(attempt: Attempt, samples: Iterator[Any]) -> Iterator[Any]:
    """Notes each stretch of a stream, and each sample of a stretch in which a process has died."""
    position, alone, stretches = 0, _deaths(attempt, _SAMPLE), _deaths(attempt, _STRETCH)
    while True:
        stretch, offset = divmod(position, _STRETCH_SAMPLES)
        if alone.get(position, 0) >= DEATHS_IN_A_SAMPLE:
            raise ProcessDied
        if stretch in stretches or not offset:
            attempt.move_to(f"{_SAMPLE}{position}" if stretch in stretches else f"{_STRETCH}{stretch}")
        try:
            yield next(samples)
        except StopIteration:
            return
        position += 1


class ExpansionsCrashLog(CrashLog):
    """Notes each stretch of a sample's expansion, which is what it adds to one segment.

    Only the deadly stretch is refused, so the task first yields the very blocks that it did before.
    """

    def __init__(self) -> None:
        super().__init__()
        self._attempt = Attempt.current()
        self._stretches: Counter[int] = Counter()
        self._noted = ExitStack()

    def enter(self, index: Any) -> None:
        if not self._attempt.number:
            return
        self.leave()
        self._stretches[index] += 1
        place = f"expansion {index}, stretch {self._stretches[index]}"
        if self._attempt.deaths[place] >= DEATHS_IN_A_SAMPLE:
            raise ProcessDied
        self._noted.enter_context(self._attempt.doing(place, ""))

    def leave(self) -> None:
        self._noted.close()


def without_crashes(dataset: MapStyle) -> MapStyle:
    """For planning, which fetches few samples and can do without any that it has died in."""
    return _Noted(dataset, attempt) if (attempt := Attempt.current()).number else dataset


class _Noted:
    def __init__(self, dataset: MapStyle, attempt: Attempt) -> None:
        self._dataset, self._attempt = dataset, attempt

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        if self._attempt.deaths[place := f"probe {index}"]:
            raise ProcessDied
        with self._attempt.doing(place, ""):
            return self._dataset[index]
