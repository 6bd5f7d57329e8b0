"""Reading a stream in DataLoader workers, and joining their last, short batches."""

import io
import os
import pickle
from collections import deque
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from itertools import islice, repeat
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from ray_torchsource._core.held import held
from ray_torchsource._core.permutation import mix
from ray_torchsource._core.seeding import seed_all
from ray_torchsource._core.torch_compat.workers import (
    EmulatedWorker,
    Replaced,
    WorkerError,
    pinned,
    worker_info_as,
)
from ray_torchsource._loader.carried import Carried
from ray_torchsource._loader.lockstep import try_pack
from ray_torchsource._loader.own_state import has_state
from ray_torchsource._loader.source import Options, Piece, attempt, iterate, rebuild
from ray_torchsource._loader.state import OtherSamples
from ray_torchsource._loader.streams.base import Asked, Form, Gate, Setting, Start, Stream, Task
from ray_torchsource._loader.streams.batching import Batching, with_held
from ray_torchsource._loader.streams.marks import Drawn, Resume
from ray_torchsource._loader.streams.reader import Reader, Run
from ray_torchsource._loader.streams.reports import Reports

# What a worker's message holds.
_BATCH, _TAIL, _ERROR, _REFUSAL, _DROPPED, _START, _END = range(7)

# In a resumed pass, it stands for each batch that a worker has passed over.
SKIPPED = object()


@dataclass
class _Message:
    """A worker's item. `news` holds the bad samples and the proofs that came with a batch."""

    kind: int
    worker: int
    content: Any = None
    size: int = 0
    note: Any = None
    news: Any = None

    def error(self) -> Exception:
        """The exception that it holds. A refusal of ours comes as it is, without the worker's traceback."""
        return self.content.unwrap() if isinstance(self.content, WorkerError) else self.content

    def pin_memory(self) -> "_Message":
        """torch calls this in place of going through all that the message holds."""
        if self.kind != _BATCH:
            return self
        return replace(self, content=pinned(self.content))


class Workers:
    """The workers of one rank."""

    def __init__(
        self, loader: DataLoader, stream: Stream, batching: Batching, options: Options, memory: Carried
    ) -> None:
        self.count = options.remote_workers or loader.num_workers
        self._original = loader
        self._batching = batching
        self._is_gated = stream.needs_gate and self.count > 1
        skips = options.max_errors > 0
        self._dataset = _WorkerDataset(stream, batching, loader.worker_init_fn, memory, skips=skips)
        self._remote = options.remote_for(loader, self._dataset, is_stream=True)
        self.restart()

    def restart(self) -> None:
        """The next pass gets new workers, which run the worker_init_fn anew."""
        if self._remote:
            self._remote.refresh()
        self._loader = rebuild(self._original, self._dataset, worker_init_fn=self._dataset.init_worker)

    def start(
        self, task: Task, resumes: dict[int, Resume], reports: Reports
    ) -> tuple[list[Start], Iterator[Piece]]:
        key = mix(task.seed, task.epoch, task.rank)
        if self._remote:

            def later(first: _Message) -> Any:
                splits = first.kind == _START and any(first.content[0].asked)
                return task, resumes, Gate.SPLITS if splits else Gate.ALONE

            messages = self._remote.messages(
                (task, resumes, Gate.UNDECIDED), key, later if self._is_gated else None
            )
        else:
            if resumes:  # They reach only workers that start now.
                self.restart()
            self._dataset.announce(task, resumes)
            messages = iterate(self._loader, key)
            self._dataset.resumes = {}
        # torch asks its workers in turn, so their starts come first.
        firsts = list(islice(messages, self.count))
        for message in firsts:
            if message.kind != _START:
                raise message.error()
        starts, skipped = zip(*(message.content for message in firsts), strict=True)
        messages = _as_if_read(messages, skipped) if any(skipped) else messages
        return list(starts), self._joined(messages, key, task.holds_for > 0, reports)

    def _joined(self, messages: Iterator[Any], key: int, holds: bool, reports: Reports) -> Iterator[Piece]:
        tails: list[Any] = []
        size, position = self._batching.size, 0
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
            if message is SKIPPED:
                yield Piece(SKIPPED, position=(position := position + 1))
                continue
            news = message.news
            if message.kind == _END:
                news = message.content.bad, message.content.proofs
                reports.ended(message.worker, message.content)
            elif message.kind == _REFUSAL:
                raise message.error()
            if news and (too_many := reports.take(*news)):
                yield Piece(position=position, error=too_many)
                raise too_many
            if message.kind == _BATCH:
                yield Piece(message.content, message.size, position := position + 1, mark=message.note)
            elif message.kind == _ERROR:
                yield Piece(position=(position := position + 1), error=message.error())
            elif message.kind == _TAIL and holds:
                yield Piece(message.content, loose=True)
            elif message.kind == _TAIL:
                tails += pickle.loads(message.content)
        collate = self._batching.seeded(key)
        for start in range(0, len(tails), size):
            if self._batching.keeps(samples := tails[start : start + size]):
                batch, failure = attempt(collate, samples, position := position + 1)
                yield Piece(batch, len(samples), position, error=failure)


def _as_if_read(messages: Iterator[_Message], skipped: Sequence[int]) -> Iterator[Any]:
    """The order of a whole pass, with SKIPPED for each batch that a worker has passed over."""
    waiting: list[deque[_Message]] = [deque() for _ in skipped]
    workers = list(range(len(skipped)))
    turn = min(skipped)
    yield from repeat(SKIPPED, len(workers) * turn)
    while workers:
        for worker in list(workers):
            if turn < skipped[worker]:
                yield SKIPPED
                continue
            while not waiting[worker]:
                message = next(messages)
                waiting[message.worker].append(message)
            message = waiting[worker].popleft()
            if message.kind == _END:
                workers.remove(worker)
            yield message
        turn += 1


class _WorkerDataset(IterableDataset):
    """What each worker iterates over."""

    def __init__(
        self,
        stream: Stream,
        batching: Batching,
        init: Callable[[int], None] | None,
        memory: Carried,
        *,
        skips: bool,
    ) -> None:
        self._stream = stream
        self._batching = batching
        self._init = init
        self._memory = memory
        self._skips = skips
        self._shared = torch.zeros(len(Task._fields) + 1, dtype=torch.int64, device="cpu")
        self._owner: int | None = None
        self._asked = Asked()
        self.resumes: dict[int, Resume] = {}

    def announce(self, task: Task, resumes: dict[int, Resume]) -> None:
        # Persistent workers keep their copy of this object, so only shared memory reaches them. It is a
        # rank's own: a launcher that forks or pickles the loader must not share it among ranks.
        if self._owner != (owner := os.getpid()):
            self._shared, self._owner = self._shared.clone().share_memory_(), owner
        self.assign((task, resumes, Gate.UNDECIDED))

    def assign(self, start: tuple[Task, dict[int, Resume], int]) -> None:
        task, self.resumes, gate = start
        self._cells()[:] = [int(number) % 2**64 for number in (*task, gate)]

    def init_worker(self, number: int) -> None:
        if self._init is None:
            return
        task, dataset = self._task(), self._stream.dataset
        index, count = task.worker, task.workers
        if task.form == Form.SPLIT_BY_INIT:
            index, count = task.reader, task.readers
        elif task.form == Form.ONE_READER and not index:
            count = 1
        view = EmulatedWorker(index, count, _worker_info().seed, dataset)
        numbers, lengths = _numbers_and_lengths(dataset)
        with Replaced(worker_info_as(view)):
            self._init(index)
        after = _numbers_and_lengths(dataset)
        self._asked = Asked(
            init_counted="num_workers" in view.asked,
            init_changed=after != (numbers, lengths),
            init_cut=any(after[1].get(path, length) != length for path, length in lengths.items()),
        )

    def __iter__(self) -> Iterator[_Message]:
        task, resumes, self.resumes = self._task(), self.resumes, {}
        gate = Gate(self._cells()) if task.workers > 1 else None
        # Anew for each pass, or a persistent worker's draws would depend on the passes before.
        seed_all(mix(task.seed, task.epoch, task.rank, task.worker, 0))
        drawn = Drawn() if has_state(self._stream.dataset) else None
        setting = Setting(gate=gate, init=self._asked)
        reader = Reader(self._stream, task, setting, self._memory, self._batching.size, skips=self._skips)
        try:
            try:
                start = reader.begin(resumes.get(task.worker, Resume()))
            finally:
                if gate and not task.worker:
                    gate.decide(splits=False)  # Unless it has decided, the others must not wait for ever.
            yield _Message(_START, task.worker, (start, reader.skipped))
            for run, is_held in with_held(iter(reader), task.holds_for):
                yield self._message(run, task, drawn, is_held=is_held)
        except Exception as error:
            is_ours = isinstance(error, OtherSamples)
            yield _Message(_REFUSAL, task.worker, error if is_ours else WorkerError(error))
        finally:
            reader.close()
        yield _Message(_END, task.worker, reader.end)

    def _message(self, run: Run, task: Task, drawn: Drawn | None, *, is_held: bool) -> _Message:
        batching, worker = self._batching, task.worker
        news = (run.bad, run.proofs) if run.bad or run.proofs else None
        if run.error is not None:
            return _Message(_ERROR, worker, WorkerError(run.error), news=news)
        mark = None
        if run.mark is not None and drawn is not None:
            Drawn.restore(run.mark.collating)  # It has some only if the reader has gone on from it.
            mark = pickle.dumps(run.mark._replace(collating=drawn.states()))
        is_short = len(run.samples) < batching.size
        # Samples that only their collate_fn makes picklable stay a batch, as in a bare DataLoader.
        if (is_held or (is_short and task.workers > 1)) and (tail := try_pack(run.samples)):
            return _Message(_TAIL, worker, tail, news=news)
        if not batching.keeps(run.samples):
            return _Message(_DROPPED, worker, news=news)
        batch, error = attempt(batching.collate, run.samples)
        if error is not None:
            return _Message(_ERROR, worker, WorkerError(error), news=news)
        return _Message(_BATCH, worker, batch, len(run.samples), (worker, run.check, mark), news)

    def _cells(self) -> Any:
        return self._shared.numpy().view("u8")

    def _task(self) -> Task:
        worker = _worker_info()
        return Task(*self._cells()[:-1].tolist())._replace(worker=worker.id, workers=worker.num_workers)


def _numbers_and_lengths(dataset: object) -> tuple[dict[str, Any], dict[str, int]]:
    """By path, what a worker_init_fn can divide a stream with. Opening a file changes none of them."""
    numbers, lengths = {}, {}
    inner = ((path, value) for path, value, _ in held(dataset) if isinstance(value, Dataset))
    for path, holder in ("", dataset), *inner:
        for name, value in getattr(holder, "__dict__", {}).items():
            if isinstance(value, int | str | slice | os.PathLike):
                numbers[f"{path}.{name}"] = value
            elif isinstance(value, Iterator | Dataset) and not isinstance(value, io.IOBase):
                numbers[f"{path}.{name}"] = id(value)
            elif isinstance(value, Sized) and getattr(value, "shape", None) != ():
                lengths[f"{path}.{name}"] = len(value)
    return numbers, lengths


def _worker_info() -> Any:
    worker = get_worker_info()
    assert worker is not None
    return worker
