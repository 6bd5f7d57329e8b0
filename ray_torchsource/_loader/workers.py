"""Reading a stream in DataLoader workers, and joining their last, short batches."""

import os
import pickle
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, repeat
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, default_convert, get_worker_info

from ray_torchsource._core.permutation import mix
from ray_torchsource._core.seeding import seed_all
from ray_torchsource._core.torch_compat.workers import WorkerError, iterate_as_worker
from ray_torchsource._loader.draws import Draws
from ray_torchsource._loader.lockstep import hold_back, try_pack
from ray_torchsource._loader.marks import Drawn, has_state
from ray_torchsource._loader.readers import Assignment, Reader, Run, ShardStart, Stream
from ray_torchsource._loader.remote import remote_workers
from ray_torchsource._loader.skipping import Budget
from ray_torchsource._loader.source import Options, Piece, attempt, iterate, rebuild, unchanged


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
        return self._collate_fn(list(samples) if self._grouped else samples[0])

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
    def __init__(self, loader: DataLoader, stream: Stream, batching: Batching, options: Options) -> None:
        self.count = options.remote_workers or loader.num_workers
        self._original, self._batching, self._max_errors = loader, batching, options.max_errors
        self._name = type(stream.dataset).__name__
        self._dataset = _WorkerDataset(stream, batching, loader.worker_init_fn, skips=options.max_errors > 0)
        self._remote = (
            remote_workers(loader, self._dataset, self.count, is_stream=True)
            if options.remote_workers
            else None
        )
        self.restart()

    def restart(self) -> None:
        """The next pass gets new workers, which run the worker_init_fn anew."""
        if self._remote:
            self._remote.refresh()
        self._loader = rebuild(self._original, self._dataset, worker_init_fn=self._dataset.init_worker)

    def start(self, task: Assignment, marks: dict[int, bytes]) -> tuple[list[ShardStart], Iterator[Piece]]:
        key = mix(task.seed, task.epoch, task.rank)
        if self._remote:
            messages = self._remote.messages((task, marks), key)
        else:
            if marks:  # They reach only workers that start now.
                self.restart()
            self._dataset.announce(task, marks)
            messages = iterate(self._loader, key)
            self._dataset.marks = {}
        # torch asks its workers in turn, so their starts come first.
        starts, skipped = zip(*(message.content for message in islice(messages, self.count)), strict=True)
        messages = _as_if_read(messages, skipped) if marks else messages
        return list(starts), self._joined(messages, key, task.holds_for > 0)

    def _joined(self, messages: Iterator[Any], key: int, holds: bool) -> Iterator[Piece]:
        tails: list[Any] = []
        size, position, budget = self._batching.size, 0, Budget(self._name, self._max_errors)
        while True:
            try:
                message = next(messages)
            except StopIteration:
                break
            except Exception as error:  # A timeout or a dead worker: no step was used up.
                if self._remote:  # Its generator has ended, and the pass must not seem to.
                    raise
                yield Piece(position=position, error=error)
                continue
            mark = None
            if type(message) is _Noted:
                message, mark, too_many = message.message, message.mark, budget.spend(message.bad)
                if too_many:
                    yield Piece(position=position, error=too_many)
                    raise too_many
            if type(message) is not _Message:
                yield Piece(message, size, position := position + 1, mark=mark)
            elif type(content := message.content) is WorkerError:
                yield Piece(position=(position := position + 1), error=content.unwrap())
            elif type(content) is tuple:
                yield Piece(content[0], content[1], position := position + 1)
            elif content is None:
                continue
            elif holds:
                yield Piece(content, loose=True)
            else:
                tails += pickle.loads(content)
        collate = self._batching.seeded(key)
        for start in range(0, len(tails), size):
            if self._batching.keeps(samples := tails[start : start + size]):
                batch, failure = attempt(collate, samples, position := position + 1)
                yield Piece(batch, len(samples), position, error=failure)


def _as_if_read(messages: Iterator[Any], skipped: Sequence[int]) -> Iterator[Any]:
    """The order of a whole pass, with None for each batch that a worker has passed over."""
    waiting: list[deque[_Noted]] = [deque() for _ in skipped]
    workers = list(range(len(skipped)))
    yield from repeat(None, len(workers) * (turn := min(skipped)))
    while workers:
        for worker in list(workers):
            if turn < skipped[worker]:
                yield None
                continue
            while not waiting[worker]:
                waiting[(message := next(messages)).worker].append(message)
            if (message := waiting[worker].popleft()).is_last:
                workers.remove(worker)
            yield message
        turn += 1


class _Message:
    """Anything but a full batch: a worker's `ShardStart`, an error, a short batch, or pickled samples."""

    def __init__(self, content: Any) -> None:
        self.content = content


class _Noted(NamedTuple):
    """Goes around each message of a stream that has a state, or whose bad samples are skipped."""

    message: Any
    worker: int
    mark: tuple[int, bytes] | None = None
    bad: Any = ()
    is_last: bool = False


class _WorkerDataset(IterableDataset):
    """What each worker iterates over."""

    def __init__(
        self, stream: Stream, batching: Batching, init: Callable[[int], None] | None, *, skips: bool
    ) -> None:
        self._stream, self._batching, self._init, self._skips = stream, batching, init, skips
        self._shared = torch.zeros(len(Assignment._fields), dtype=torch.int64, device="cpu")
        self._owner: int | None = None
        self._counted = False
        self.marks: dict[int, bytes] = {}

    def announce(self, task: Assignment, marks: dict[int, bytes]) -> None:
        # Persistent workers keep their copy of this object, so only shared memory reaches them. It is a
        # rank's own: a launcher that forks or pickles the loader must not share it among ranks.
        if self._owner != (owner := os.getpid()):
            self._shared, self._owner = self._shared.clone().share_memory_(), owner
        self.assign((task, marks))

    def assign(self, start: tuple[Assignment, dict[int, bytes]]) -> None:
        self._shared.numpy().view("u8")[:], self.marks = (
            [int(number) % 2**64 for number in start[0]],
            start[1],
        )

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
        task, worker, marks, self.marks = self._task(), _worker_info(), self.marks, {}
        # Anew for each pass, or a persistent worker's draws would depend on the passes before.
        seed_all(mix(task.seed, task.epoch, task.rank, worker.id, 0))
        drawn = Drawn() if has_state(self._stream.dataset) else None
        resumed = pickle.loads(marks[worker.id]) if worker.id in marks else None
        reader = Reader(self._stream, task, self._batching.size, skips=self._skips, mark=resumed)
        yield _Message((reader.start._replace(init_counted=self._counted), reader.skipped))
        bad: tuple[Any, ...] = ()
        for run, held in marked(iter(reader), task.holds_for):
            mark, bad = getattr(run, "mark", None), (*bad, *getattr(run, "bad", ()))
            if mark is not None and mark is resumed:
                Drawn.restore(resumed and resumed.collating)
            note = (
                (worker.id, pickle.dumps(mark._replace(collating=drawn.states()))) if mark and drawn else None
            )
            for message in self._messages(run, held, alone=worker.num_workers == 1):
                yield _Noted(message, worker.id, note, bad) if drawn or self._skips else message
                bad = ()
        if drawn or self._skips:
            yield _Noted(_Message(None), worker.id, None, (*bad, *reader.last_bad), is_last=True)

    def _messages(self, run: Run, held: bool, *, alone: bool) -> Iterator[Any]:
        """One, or none for a short run that is dropped."""
        batching = self._batching
        if isinstance(run, Exception):
            yield _Message(WorkerError(run))
            return
        short = len(run) < batching.size
        # Samples that only their collate_fn makes picklable stay a batch, as in a bare DataLoader.
        if (held or (short and not alone)) and (tail := try_pack(list(run))):
            yield _Message(tail)
        elif batching.keeps(run):
            batch, error = attempt(batching.collate, run)
            yield _Message(WorkerError(error)) if error else _Message((batch, len(run))) if short else batch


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
