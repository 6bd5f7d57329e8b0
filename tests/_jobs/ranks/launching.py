"""Running a job as a rank: in this process, or in a fork that goes on beside it."""

import contextlib
import multiprocessing
import os
import time
from unittest import mock

import torch

from ray_torchsource._core.storage import locate
from ray_torchsource._store.place import Place
from tests._jobs.data import Logged, linear, predict

FORK = multiprocessing.get_context("fork")


class Rows(Logged):
    """`values` has a number for each id. The model `linear` gives three times that."""

    def __init__(self, values, log=None):
        self.items = list(values.items())
        self.log = log

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        key, value = self.items[index]
        self.note(key)
        if value is None:
            raise OSError(f"cannot open {key}")
        return {"id": key, "x": torch.full((2,), float(value))}


def id_of(dataset, index):
    return dataset.items[index][0]


def value_of(dataset, index):
    return dataset.items[index][1]


# How a job knows its samples: by a listing alone, by their keys alone, or only by fetching them.
KEYING = {"listed": {"key": id_of, "stamp": value_of}, "digests": {"key": id_of}, "fetched": {"key": "id"}}


def counting(count):
    return {n: n for n in range(count)}


def tripled(values):
    return {key: [3.0 * value] for key, value in values.items() if value is not None}


def as_rank(rank, ranks):
    return mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(ranks))


def score(rank, ranks, data, out, model=None, **options):
    with as_rank(rank, ranks):
        return predict(model or linear(), data, out, **{"engine": "ranks", "num_workers": 0, **options})


def launch(ranks, data, out, **options):
    """All ranks, one after the other."""
    return [score(rank, ranks, data, out, **options) for rank in range(ranks)]


def names(out):
    return set(Place(*locate(out)).listing())


def is_tidy(out):
    return {name[:5] for name in names(out)} == {"part-", "_SUCC", ".job."}


def _answer(function, answering):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    try:
        answering.send(function())
    except Exception as error:
        answering.send(f"{type(error).__name__}: {error}")


class Fork:
    """Calls a function in another process. `outcome` waits for what it returns, or for its error's text."""

    def __init__(self, function, context=FORK):
        self._answer, answering = context.Pipe(duplex=False)
        self.process = context.Process(target=_answer, args=(function, answering))
        self.process.start()
        answering.close()

    def outcome(self):
        """None if it was killed."""
        deadline = time.monotonic() + 120
        while self.process.exitcode is None:  # `join` alone would also wait for the process's orphans.
            if time.monotonic() > deadline:
                self.process.kill()
                raise TimeoutError("The forked job hangs.")
            self.process.join(0.01)
        with self._answer, contextlib.suppress(EOFError):
            return self._answer.recv() if self._answer.poll() else None


class Gate:
    """Holds a forked job at a place of the test's choice."""

    def __init__(self):
        self._reached = FORK.Event()
        self._has_stopped = FORK.Event()
        self._opened = FORK.Event()

    def stop_here(self):
        self._has_stopped.set()
        self._reached.set()
        assert self._opened.wait(60)

    def pass_by(self):
        self._reached.set()

    def wait(self):
        """Returns whether the job has stopped, and not passed by."""
        assert self._reached.wait(60)
        return self._has_stopped.is_set()

    def open(self):
        self._opened.set()


def before_first(owner, method, action, when=lambda *given: True):
    """In a fork: calls `action` before the first call of a method whose arguments `when` accepts."""
    real = getattr(owner, method)
    pending = [action]

    def patched(self, *given, **options):
        if pending and when(*given):
            pending.pop()()
        return real(self, *given, **options)

    setattr(owner, method, patched)


def is_a_part(_staged, name):
    return name.startswith("part-")


@contextlib.contextmanager
def held_at_its_first_part(function):
    """A forked job that stands still until the block ends. Its outcome is then in the list."""
    gate = Gate()
    outcomes = []
    fork = Fork(lambda: (before_first(Place, "publish", gate.stop_here, is_a_part), function())[1])
    try:
        gate.wait()
        yield outcomes
    finally:
        gate.open()
        outcomes.append(fork.outcome())
