"""Workers on other machines: what the loader asks of them, and what runs inside one."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple, Protocol

import torch

from ray_torchsource._core.fingerprint import checksum
from ray_torchsource._core.hangs import watch_for_hangs
from ray_torchsource._core.seeding import seed_all
from ray_torchsource._core.torch_compat.workers import become_worker
from ray_torchsource._scoring.process import bound_kept_memory, keep_freed_memory


class Settings(NamedTuple):
    """The DataLoader's own."""

    ahead: int
    timeout: float
    pinned: bool
    persistent: bool
    is_stream: bool


class Remote(Protocol):
    """Gives what a DataLoader with `count` workers would, in the same order."""

    count: int

    def results(self, requests: Iterator[Any], seed: int) -> Iterator[Any]:
        """`dataset[request]` for each."""

    def messages(self, start: Any, seed: int, later: Callable[[Any], Any] | None) -> Iterator[Any]:
        """The items of each worker's dataset, once that is assigned `start`, in turn.

        With `later`, the other workers wait for worker 0's first item, and `later` makes their start of it.
        """

    def refresh(self) -> None:
        """The next pass sends the dataset again."""


class Ended:
    """A worker's stream has no more messages."""


class Served:
    """The inner DataLoader's dataset, in a process that is set up as torch sets up a worker."""

    def __init__(self, dataset: Any, number: int, count: int, seed: int) -> None:
        self._dataset, self._pass = dataset, ""
        # As torch derives it from the generator that the loader has seeded.
        base = int(torch.empty((), dtype=torch.int64).random_(generator=torch.Generator().manual_seed(seed)))
        self._number, self._is_started = number, False
        torch.set_num_threads(1)
        seed_all(base + number)
        become_worker(number, count, base + number, dataset)
        watch_for_hangs()
        keep_freed_memory()

    def _start(self) -> None:
        if not self._is_started:
            self._dataset.init_worker(self._number)
            self._is_started = True

    def fetch(self, request: Any) -> Any:
        self._start()
        result = self._dataset[request]
        bound_kept_memory()
        return result

    def message(self, this_pass: str, start: Any, number: int, before: int | None) -> tuple[Any, int]:
        """Also returns the message's checksum. A worker that takes over in mid-pass reads up to `number`
        first, and must find the checksum `before` just ahead of it.
        """
        if this_pass != self._pass:
            self._dataset.assign(start)
            self._start()
            self._pass, self._messages = this_pass, iter(self._dataset)
            if number and _checksum(next(islice(self._messages, number - 1, None), None)) != before:
                raise RuntimeError(
                    "A remote worker was lost, and its stream gives other samples when it is read again, so "
                    "some would be lost or repeated. Take its order from the global generators or a seed."
                )
        bound_kept_memory()
        return (message := next(self._messages, Ended())), _checksum(message)


def _checksum(message: Any) -> int:
    return checksum(getattr(message, "content", None))
