"""A `DataLoader`'s workers, started again whenever one dies, until the sample that kills it is known."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from ray_torchsource._core.seeding import in_turn
from ray_torchsource._core.torch_compat.workers import dead_workers, start_workers, stop_workers
from ray_torchsource._reading.crashes import WorkersCrashLog


class RestartingWorkers(Iterator[Any]):
    """Iterates over a `DataLoader`, and over a new one after each death.

    Args:
        loader_for_the_rest: Makes a loader of all that has not been delivered yet. It is told whether a
            worker has just died.
        crashes: Where the workers note what they fetch.
        start: `start_workers`, or a function around it.
    """

    def __init__(
        self,
        loader_for_the_rest: Callable[[bool], DataLoader[Any]],
        crashes: WorkersCrashLog,
        start: Callable[[DataLoader[Any]], Iterator[Any]] = start_workers,
    ) -> None:
        self._start_workers = start
        self._loader_for_the_rest = loader_for_the_rest
        self._crashes = crashes
        self._batches: Any = None
        self._start(is_restart=False)

    def _start(self, *, is_restart: bool) -> None:
        loader = self._loader_for_the_rest(is_restart)
        # A worker must not begin with generators that another thread has swapped for a moment.
        with in_turn():
            self._batches = self._start_workers(loader)

    def __next__(self) -> Any:
        while True:
            try:
                batch = next(self._batches)
            except StopIteration:
                raise
            except Exception as error:
                dead = dead_workers(self._batches, error)
                if not dead:
                    raise
                self.stop()
                self._crashes.blame(dead, error)
                self._start(is_restart=True)
            else:
                self._crashes.note_progress()
                return batch

    def stop(self) -> None:
        """Ends the workers now."""
        stop_workers(self._batches)
