"""A DataLoader's workers as Ray actors. They take requests in turn, and a lost one is replaced."""

import logging
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import ray
from ray.exceptions import ObjectLostError, RayActorError, RayTaskError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ray_torchsource._columns.pickling import Pickled, pickle_with_buffers
from ray_torchsource._core.device import can_pin_memory
from ray_torchsource._loader.remote import Ended, Remote, Served, Settings
from ray_torchsource._ray.driver_only import use_drivers_modules
from ray_torchsource._ray.session import cluster_cpus, ensure_ray, free_resources
from ray_torchsource._ray.stored_dataset import StoredDataset, pickle_dataset, store

logger = logging.getLogger(__name__)

_ROOM_SECONDS = 10
_SETTLING_SECONDS = 2
_DEATHS_IN_A_BATCH = 3


class _Worker:
    def load(self, stored: StoredDataset, number: int, count: int, seed: int) -> None:
        use_drivers_modules()
        self._served = Served(stored.load(), number, count, seed)

    def call(self, method: str, *arguments: Any) -> Pickled:
        return pickle_with_buffers(getattr(self._served, method)(*arguments))


class RemoteWorkers(Remote):
    """Nothing starts until the first pass, since a launcher may yet fork or pickle the loader."""

    def __init__(self, dataset: Any, count: int, settings: Settings) -> None:
        self.count, self._dataset, self._settings = count, dataset, settings
        self._actors: list[Any] = []
        self._stored: StoredDataset | None = None
        pickle_dataset(dataset)
        if ray.is_initialized():
            self._check_room()

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteWorkers, (self._dataset, self.count, self._settings)

    def refresh(self) -> None:
        self._stored = None

    def results(self, requests: Iterator[Any], seed: int) -> Iterator[Any]:
        self._prepare(seed)
        waiting: deque[_Call] = deque()
        for number, request in enumerate(requests):
            waiting.append(self._send(_Call(number % self.count, number, partial(tuple, ("fetch", request)))))
            if len(waiting) > self.count * self._settings.ahead:
                yield self._take(waiting)
        while waiting:
            yield self._take(waiting)

    def messages(self, start: Any, seed: int, later: Callable[[Any], Any] | None) -> Iterator[Any]:
        self._prepare(seed)
        starts = [start] * self.count
        turns: Iterator[tuple[int, int]] = (
            (number, worker) for number in range(self._settings.ahead) for worker in range(self.count)
        )
        this_pass, ended, latest = uuid.uuid4().hex, set[int](), [None] * self.count

        def ask(worker: int, number: int) -> _Call:
            return self._send(
                _Call(worker, number, lambda: ("message", this_pass, starts[worker], number, latest[worker]))
            )

        waiting: deque[_Call] = deque()
        if later is not None:
            first, latest[0] = self._take(deque([ask(*next(turns)[::-1])]))
            starts[1:] = [later(first)] * (self.count - 1)
            turns = chain(turns, [(self._settings.ahead, 0)])
        waiting += (ask(worker, number) for number, worker in turns)
        if later is not None:
            yield first
        while waiting:
            if (call := waiting[0]).worker in ended:
                waiting.popleft()
                continue
            message, latest[call.worker] = self._take(waiting)
            if isinstance(message, Ended):
                ended.add(call.worker)
            else:
                waiting.append(ask(call.worker, call.number + self._settings.ahead))
                yield message

    def _check_room(self) -> None:
        seconds = _SETTLING_SECONDS if cluster_cpus() >= self.count else 0
        if (free := free_resources(self.count, seconds).get("CPU", 0)) < self.count:
            raise self._no_room(free)

    def _no_room(self, free: float) -> ValueError:
        return ValueError(
            f"remote_workers={self.count} needs as many free CPUs on each rank, but the Ray cluster has "
            f"{free:g} free of {ray.cluster_resources().get('CPU', 0):g}. Lower it, add nodes, or set "
            "RAY_ADDRESS to the cluster that has them."
        )

    def _prepare(self, seed: int) -> None:
        """Starts the workers. Unless they are persistent, they get the dataset again if it has changed."""
        ensure_ray()
        self._seed = seed
        if not self._actors:
            self._start()
        before = self._stored
        if before is None or not self._settings.persistent:
            self._stored = store(self._dataset, before)
        # A new worker would also begin with a new copy, and a stream may keep something from pass to pass.
        if self._stored is not before or (self._settings.is_stream and not self._settings.persistent):
            for loading in [self._load(number) for number in range(self.count)]:
                try:
                    with suppress(RayActorError):  # Its first call replaces it.
                        ray.get(loading)
                except RayTaskError as error:
                    self._stored = None
                    raise RuntimeError(
                        f"A remote worker could not load the dataset ({error.cause!r}). Its files, and the "
                        "libraries that it uses, must be on every node."
                    ) from error

    def _start(self) -> None:
        self._check_room()
        # All or none, since the other ranks ask at the same moment.
        group = placement_group([{"CPU": 1}] * self.count, "SPREAD")
        weakref.finalize(self, _release, group)
        if not group.wait(_ROOM_SECONDS):
            _release(group)
            raise self._no_room(ray.available_resources().get("CPU", 0))
        self._actors = [self._actor(1, PlacementGroupSchedulingStrategy(group, n)) for n in range(self.count)]

    def _actor(self, cpus: int, strategy: Any) -> Any:
        # A stream may list its files through a set, and must then get one order in all workers.
        env = {"runtime_env": {"env_vars": {"PYTHONHASHSEED": "0"}}} if self._settings.is_stream else {}
        return ray.remote(_Worker).options(num_cpus=cpus, scheduling_strategy=strategy, **env).remote()

    def _load(self, number: int) -> ray.ObjectRef:
        return self._actors[number].load.remote(self._stored, number, self.count, self._seed)

    def _send(self, call: "_Call") -> "_Call":
        # A future has Ray fetch the batch to this node as soon as it is made.
        call.future = self._actors[call.worker].call.remote(*call.arguments()).future()
        return call

    def _take(self, waiting: "deque[_Call]") -> Any:
        call = waiting[0]
        for _ in range(_DEATHS_IN_A_BATCH):
            try:
                answer = call.future.result(self._settings.timeout or None)
            except (RayActorError, ObjectLostError) as error:
                logger.warning(
                    "Remote worker %d was lost (%s). Another takes over.", call.worker, type(error).__name__
                )
                self._replace(call.worker)
                for lost in waiting:
                    if lost.worker == call.worker:
                        self._send(lost)
                continue
            except RayTaskError as error:
                raise error.cause from error
            except TimeoutError:
                raise RuntimeError(f"DataLoader timed out after {self._settings.timeout} seconds") from None
            waiting.popleft()
            return answer.load(pinned=self._settings.pinned and can_pin_memory())
        raise RuntimeError(
            f"One batch has ended {_DEATHS_IN_A_BATCH} remote workers, by a crash or for lack of memory. "
            "Run the loader without remote_workers to see which sample does that."
        )

    def _replace(self, number: int) -> None:
        """It reserves no CPU: the lost node's are gone, and the run must not wait for new ones."""
        ray.kill(self._actors[number])
        self._actors[number] = self._actor(0, "SPREAD")
        self._load(number)


@dataclass
class _Call:
    """`arguments` gives a method's name and its arguments, as they are when it is sent."""

    worker: int
    number: int
    arguments: Callable[[], tuple[Any, ...]]
    future: Future[Any] = field(init=False)


def _release(group: Any) -> None:
    if ray.is_initialized():
        with suppress(Exception):  # It may be of a Ray that has been shut down since.
            remove_placement_group(group)
