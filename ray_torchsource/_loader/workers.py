"""Reading a stream in DataLoader workers, and joining their last, short batches."""

import os
import pickle
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, default_convert, get_worker_info

from ray_torchsource._core.permutation import mix
from ray_torchsource._core.seeding import seed_all
from ray_torchsource._core.torch_compat import WorkerError, iterate_as_worker
from ray_torchsource._loader.draws import Draws
from ray_torchsource._loader.lockstep import hold_back, try_pack
from ray_torchsource._loader.readers import Assignment, Reader, Run, ShardStart, Stream
from ray_torchsource._loader.source import Piece, attempt, iterate, rebuild, unchanged


class Batching:
    """A DataLoader's rules for turning samples into batches."""

    def __init__(self, batch_size: int | None, drop_last: bool, collate_fn: Callable[[Any], Any]) -> None:
        self.size = batch_size or 1
        self.drop_last = drop_last
        self._grouped = batch_size is not None
        self._collate_fn = collate_fn

    def keeps(self, run: Run) -> bool:
        return not self.drop_last or isinstance(run, Exception) or len(run) == self.size

    def collate(self, samples: list[Any]) -> Any:
        return self._collate_fn(samples if self._grouped else samples[0])

    def seeded(self, key: int) -> Callable[[list[Any], int], Any]:
        """Collates in the loop's process, under a seed for each step, so that a replay need not collate."""
        if self._collate_fn in (default_collate, default_convert, unchanged):
            return lambda samples, _: self.collate(samples)
        draws = Draws(self._collate_fn)
        return lambda samples, step: draws.call(self.collate, samples, mix(key, step))


def marked(runs: Iterator[Run], holds_for: int) -> Iterator[tuple[Run, bool]]:
    if not holds_for:
        return ((run, False) for run in runs)
    return hold_back(runs, holds_for, lambda run: 0 if isinstance(run, Exception) else len(run))


class Workers:
    def __init__(self, loader: DataLoader, stream: Stream, batching: Batching) -> None:
        self.count = loader.num_workers
        self._original, self._batching = loader, batching
        self._dataset = _WorkerDataset(stream, batching, loader.worker_init_fn)
        self.restart()

    def restart(self) -> None:
        """The next pass gets new workers, which run the worker_init_fn anew."""
        self._loader = rebuild(self._original, self._dataset, worker_init_fn=self._dataset.init_worker)

    def start(self, task: Assignment) -> tuple[list[ShardStart], Iterator[Piece]]:
        self._dataset.announce(task)
        key = mix(task.seed, task.epoch, task.rank)
        messages = iterate(self._loader, key)
        # torch asks its workers in turn, so their starts come first.
        starts = [message.content for message in islice(messages, self.count)]
        return starts, self._joined(messages, key, task.holds_for > 0)

    def _joined(self, messages: Iterator[Any], key: int, holds: bool) -> Iterator[Piece]:
        tails: list[Any] = []
        size, position = self._batching.size, 0
        while True:
            try:
                message = next(messages)
            except StopIteration:
                break
            except Exception as error:  # A timeout or a dead worker: no step was used up.
                yield Piece(position=position, error=error)
                continue
            if type(message) is not _Message:
                yield Piece(message, size, position := position + 1)
            elif type(content := message.content) is WorkerError:
                yield Piece(position=(position := position + 1), error=content.unwrap())
            elif type(content) is tuple:
                yield Piece(content[0], content[1], position := position + 1)
            elif holds:
                yield Piece(content, loose=True)
            else:
                tails += pickle.loads(content)
        collate = self._batching.seeded(key)
        for start in range(0, len(tails), size):
            if self._batching.keeps(samples := tails[start : start + size]):
                batch, failure = attempt(collate, samples, position := position + 1)
                yield Piece(batch, len(samples), position, error=failure)


class _Message:
    """Anything but a full batch: a worker's `ShardStart`, an error, a short batch, or pickled samples."""

    def __init__(self, content: Any) -> None:
        self.content = content


class _WorkerDataset(IterableDataset):
    """What each worker iterates over."""

    def __init__(self, stream: Stream, batching: Batching, init: Callable[[int], None] | None) -> None:
        self._stream, self._batching, self._init = stream, batching, init
        self._shared = torch.zeros(len(Assignment._fields), dtype=torch.int64, device="cpu")
        self._owner: int | None = None
        self._counted = False

    def announce(self, task: Assignment) -> None:
        # Persistent workers keep their copy of this object, so only shared memory reaches them. It is a
        # rank's own: a launcher that forks or pickles the loader must not share it among ranks.
        if self._owner != (owner := os.getpid()):
            self._shared, self._owner = self._shared.clone().share_memory_(), owner
        self._shared.numpy().view("u8")[:] = [int(number) % 2**64 for number in task]

    def init_worker(self, number: int) -> None:
        if self._init is None:
            return
        task, real = self._task(), _worker_info()
        index, count = (task.index, task.count) if task.split_by_init else (number, real.num_workers)
        worker: Any = _InitInfo(index, count, real.seed, self._stream.dataset)
        next(iterate_as_worker(map(self._init, [index]), worker))
        self._counted = worker.counted

    def _task(self) -> Assignment:
        task, worker = Assignment(*self._shared.numpy().view("u8").tolist()), _worker_info()
        return task._replace(index=worker.id * task.count + task.index, count=worker.num_workers * task.count)

    def __iter__(self) -> Iterator[Any]:
        task, worker, batching = self._task(), _worker_info(), self._batching
        # Anew for each pass, or a persistent worker's draws would depend on the passes before.
        seed_all(mix(task.seed, task.epoch, task.rank, worker.id, 0))
        reader = Reader(self._stream, task, batching.size)
        yield _Message(reader.start._replace(init_counted=self._counted))
        for run, held in marked(iter(reader), task.holds_for):
            if isinstance(run, Exception):
                yield _Message(WorkerError(run))
                continue
            short = len(run) < batching.size
            # Samples that only their collate_fn makes picklable stay a batch, as in a bare DataLoader.
            if (held or (short and worker.num_workers > 1)) and (tail := try_pack(run)):
                yield _Message(tail)
            elif batching.keeps(run):
                batch, error = attempt(batching.collate, run)
                yield (
                    _Message(WorkerError(error)) if error else _Message((batch, len(run))) if short else batch
                )


def _worker_info() -> Any:
    worker = get_worker_info()
    assert worker is not None
    return worker


class _InitInfo:
    """`get_worker_info()` in a worker_init_fn. One that divides the data must ask for `num_workers`."""

    def __init__(self, index: int, count: int, seed: int, dataset: object) -> None:
        self.id, self._count, self.seed, self.dataset = index, count, seed, dataset
        self.counted = False

    @property
    def num_workers(self) -> int:
        self.counted = True
        return self._count
