"""DataLoader's workers and its collate function."""

import itertools
import math
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty
from types import ModuleType
from typing import Any

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data._utils import signal_handling
from torch.utils.data._utils import worker as _worker
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map
from torch.utils.data._utils.pin_memory import pin_memory

from ray_torchsource._core.collecting import children_leave_garbage
from ray_torchsource._core.system import at_fork

_DYING_SECONDS = 0.5
_STRETCH_SECONDS = 0.2


class EmulatedWorker:
    """What `get_worker_info()` gives a stream. It notes whether the stream asks for its share.

    Attributes:
        asked: Which of "id" and "num_workers" have been read.
        when_asked: It is called each time that one of them is.
    """

    def __init__(self, index: int, count: int, seed: int, dataset: object) -> None:
        self._index = index
        self.count = count
        self.seed = seed
        self.dataset = dataset
        self.asked: set[str] = set()
        self.when_asked: Callable[[], None] | None = None

    @property
    def id(self) -> int:
        self._note("id")
        return self._index

    @property
    def num_workers(self) -> int:
        self._note("num_workers")
        return self.count

    def _note(self, name: str) -> None:
        self.asked.add(name)
        if self.when_asked:
            self.when_asked()


class iterate_with(Iterator[Any]):
    """Iterates with `module.name` set to `value` while a sample is being made, and only then.

    It is no generator, since one of those could not go on after a sample's error.
    """

    def __init__(self, samples: Iterable[Any], module: ModuleType, name: str, value: object) -> None:
        self._samples, self._names, self._name, self._value = samples, vars(module), name, value
        self._iterator: Iterator[Any] | None = None

    def __next__(self) -> Any:
        names, name = self._names, self._name
        outside, names[name] = names[name], self._value
        try:
            if self._iterator is None:
                self._iterator = iter(())  # If __iter__ raises, the stream has ended.
                self._iterator = iter(self._samples)
            return next(self._iterator)
        finally:
            names[name] = outside


class Replaced:
    """Inside `with`, some attributes have other values. It is cheap enough to enter for every batch."""

    def __init__(self, *changes: tuple[object, str, object]) -> None:
        self._changes = [(vars(owner), name, value) for owner, name, value in changes]
        self._outside: list[object] = []

    def __enter__(self) -> None:
        self._outside = [names[name] for names, name, _ in self._changes]
        for names, name, value in self._changes:
            names[name] = value

    def __exit__(self, *_: object) -> None:
        for (names, name, _inside), value in zip(self._changes, self._outside, strict=True):
            names[name] = value


def worker_info_as(worker: object) -> tuple[object, str, object]:
    """For `Replaced`: `get_worker_info()` gives `worker`."""
    return _worker, "_worker_info", worker


def as_the_only_worker(dataset: object) -> Replaced:
    """Inside `with`, `get_worker_info()` is that of a DataLoader over `dataset` with one worker."""
    return Replaced(worker_info_as(EmulatedWorker(0, 1, torch.initial_seed(), dataset)))


def iterate_as_worker(samples: Iterable[Any], worker: EmulatedWorker | None) -> Iterator[Any]:
    """Iterates while `get_worker_info()` gives `worker`; the consumer still sees the real answer."""
    return iterate_with(samples, _worker, "_worker_info", worker)


def pinned(batch: Any) -> Any:
    """As a DataLoader's thread pins a batch."""
    return pin_memory(batch)


def register_collate(sample_type: type, collate: Any) -> None:
    """Makes torch's default collate hand batches of `sample_type` to `collate`."""
    default_collate_fn_map[sample_type] = collate


def show_in_worker_info(dataset: object) -> None:
    """Makes `get_worker_info().dataset` the user's, in a worker that runs a wrapper of ours."""
    object.__setattr__(get_worker_info(), "dataset", dataset)


def _drop_video_converters() -> None:
    """PyAV caches a converter for each thread, with a pool of threads that a fork leaves behind.

    A worker would wait for that pool for ever, as it uses a converter or frees one. PyAV makes new ones.
    """
    frames: Any = sys.modules.get("av.video.frame")
    if hasattr(frames, "_thread_local"):
        frames._thread_local = threading.local()


at_fork(before=_drop_video_converters)


def start_workers(loader: DataLoader[Any]) -> Iterator[Any]:
    """As `iter(loader)`, but a worker's death is raised only while that iterator waits for a batch.

    Torch raises it from a signal handler, in whatever the main thread is doing at that moment.
    """
    try:
        with _deaths_ignored(), children_leave_garbage():
            batches: Any = iter(loader)
            _stop_watching(batches)
    except Exception as error:
        if not dead_workers(loader._iterator, error):
            raise
        stop_workers(loader._iterator)  # A persistent worker has died since the last pass.
        loader._iterator = None
        return start_workers(loader)
    if hasattr(batches, "_workers") and not isinstance(batches._data_queue, _WatchedQueue):
        batches._data_queue = _WatchedQueue(batches._data_queue, batches._workers)
    return batches


@contextmanager
def _deaths_ignored() -> Iterator[None]:
    if not _can_hear_of_deaths():
        yield
        return
    signal_handling._set_SIGCHLD_handler()
    torchs_handler = signal.signal(signal.SIGCHLD, lambda *_: None)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, torchs_handler)


def _can_hear_of_deaths() -> bool:
    return hasattr(signal, "SIGCHLD") and threading.current_thread() is threading.main_thread()


class _WatchedQueue:
    """The queue of a DataLoader's batches. Torch's signal handler knows the workers only during `get`.

    Nothing but a signal ends the wait for a batch whose worker died when it had sent half of it.
    """

    _keys = itertools.count(1)

    def __init__(self, queue: Any, workers: list[Any]) -> None:
        self._queue = queue
        self._workers = workers

    def get(self, timeout: float) -> Any:
        if not _can_hear_of_deaths():
            return self._wait(timeout)
        key = next(self._keys)
        signal_handling._set_worker_pids(key, tuple(worker.pid for worker in self._workers))
        try:
            return self._wait(timeout)
        finally:
            signal_handling._remove_worker_pids(key)

    def _wait(self, timeout: float) -> Any:
        """In short stretches, since the signal may go to another thread, and then wakes nobody."""
        stretches = math.ceil(timeout / _STRETCH_SECONDS)
        for _ in range(stretches):
            if not all(worker.is_alive() for worker in self._workers):
                raise RuntimeError("A DataLoader worker has exited unexpectedly.")
            with suppress(Empty):
                return self._queue.get(timeout=timeout / stretches)
        raise Empty


def _stop_watching(batches: Any) -> None:
    if getattr(batches, "_worker_pids_set", False):
        signal_handling._remove_worker_pids(id(batches))
        batches._worker_pids_set = False


def stop_workers(batches: Any) -> None:
    """Ends a DataLoader iterator's workers now. Torch would wait five seconds for each that is busy."""
    if not hasattr(batches, "_workers") or batches._shutdown:
        return
    _stop_watching(batches)
    batches._shutdown = True
    if hasattr(batches, "_pin_memory_thread_done_event"):
        batches._pin_memory_thread_done_event.set()
    for worker in batches._workers:
        worker.kill()
    for worker, queue in zip(batches._workers, batches._index_queues, strict=True):
        worker.join()
        queue.cancel_join_thread()
        queue.close()


def dead_workers(batches: Any, error: Exception) -> list[int]:
    """The numbers of the workers that have died, of a DataLoader's iterator that has raised `error`."""
    workers = getattr(batches, "_workers", ())
    if isinstance(error, ConnectionError | EOFError | FileNotFoundError):
        # A batch's tensors are fetched from its worker, which fails a moment before its end can be seen.
        for worker in workers:
            worker.join(_DYING_SECONDS)
    return [number for number, worker in enumerate(workers) if worker.exitcode is not None]


def become_worker(number: int, count: int, seed: int, dataset: Any) -> None:
    """Makes this process a DataLoader's worker for good, but one whose batches need no shared memory."""
    _worker._worker_info = _worker.WorkerInfo(id=number, num_workers=count, seed=seed, dataset=dataset)
    default_collate_fn_map[torch.Tensor] = _stack_in_own_memory


def _stack_in_own_memory(batch: Any, **options: Any) -> Any:
    return next(iterate_as_worker(map(partial(collate_tensor_fn, **options), [batch]), None))


class WorkerError:
    """An exception, in a form that leaves a worker as torch's own do."""

    def __init__(self, error: Exception) -> None:
        worker: Any = get_worker_info()
        info: Any = type(error), error, error.__traceback__
        self._wrapper = ExceptionWrapper(info, where=f"in DataLoader worker process {worker.id}")

    def unwrap(self) -> Exception:
        try:
            self._wrapper.reraise()
        except Exception as error:
            return error.with_traceback(None)
        raise AssertionError
