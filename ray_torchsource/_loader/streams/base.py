"""What each kind of stream tells a reader: which samples are that reader's, and how to get them."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

from ray_torchsource._core.permutation import mix
from ray_torchsource._datasets.kinds import pass_on_epoch
from ray_torchsource._loader import epochs
from ray_torchsource._loader.agreement import Proof
from ray_torchsource._loader.state import Place
from ray_torchsource._reading.reuse import ReuseGuard
from ray_torchsource._reading.sameness.sample_digests import field_digests

_GATE_SECONDS = 0.0005


class Form(IntEnum):
    """How a stream is read, by what it has shown of itself. The numbers are stored."""

    UNKNOWN = 0
    ONE_READER = 1  # Its workers would all give the same samples.
    SPLIT_BY_INIT = 2  # Its worker_init_fn divides it, and knows nothing of the ranks.
    NO_WORKER_INFO = 3  # Its workers may give the same samples, so one reads it as if it had none.
    EVERY_WORKER = 4  # It cannot be read so.
    WHOLE_ON_EACH_RANK = 5  # The user's code in it may take a share by rank.


class Task(NamedTuple):
    """What a reader needs for one pass. All are integers, to fit in shared memory."""

    seed: int
    epoch: int
    rank: int
    # This rank's number among the `sharers` ranks that share out the stream. It is 0 of 1 for its own data.
    share: int
    sharers: int
    worker: int = 0
    workers: int = 1
    holds_for: int = 0  # The number of ranks to hold samples back for, or 0.
    form: int = Form.UNKNOWN
    tells_epoch: int = 1  # Whether to call the stream's `set_epoch`.
    compares: int = 0  # Whether the ranks can compare what they read.

    @property
    def reader(self) -> int:
        """Neighbours are on different ranks, so the first few readers are spread evenly."""
        return self.worker * self.sharers + self.share

    @property
    def readers(self) -> int:
        return self.workers * self.sharers

    @property
    def epoch_seed(self) -> int:
        """The same in all readers."""
        return mix(self.seed, self.epoch)


class Asked(NamedTuple):
    """What a stream, or its worker_init_fn, did to learn its share."""

    id: bool = False
    num_workers: bool = False
    init_counted: bool = False
    init_changed: bool = False  # A number or a list of the stream's.
    init_cut: bool = False  # The length of such a list.


class Start(NamedTuple):
    """What a reader found at the start of its shard. The digests are 0 or empty if that was nothing."""

    shard: int
    first: int = 0  # Of the first few samples.
    opaque: bool = False  # They show no value by which to tell them apart.
    init_counted: bool = False
    sample: int = 0  # Of the very first, which all readers make under one seed.
    fields: tuple[int, ...] = ()  # Of each field of the first few.
    telling: tuple[bool, ...] = ()  # Whether that field differs among them.
    asked: Asked = Asked()
    is_idle: bool = False
    follows_seed: bool = False
    is_unrepeatable: bool = False  # It begins with other samples each time, so a state cannot resume it.
    carried: Any = None  # What the stream has carried over from earlier passes.
    has_failed_trial: bool = False


@dataclass
class Opening:
    """One reader's share of a stream. The reader seeds it by `shard`, and keeps one in `copies` samples."""

    samples: Callable[[], Iterator[Any]] | None  # None for a reader that has nothing to do.
    shard: int
    copy: int = 0
    copies: int = 1
    around: AbstractContextManager[Any] = field(default_factory=nullcontext)  # While samples are made.
    # It takes its own share, so what it draws up to its first sample must be the same in all shards.
    splits_itself: bool = False
    asked: Callable[[], Asked] = Asked
    has_begun: Callable[[], None] = lambda: None  # Called after the first sample.
    follows_seed: bool = False
    is_on_trial: bool = False  # It is shown no worker, and may fail for that.
    proofs: list[Proof] = field(default_factory=list)  # Steps inside the stream add theirs.


class Gate:
    """Tells a rank's other workers whether worker 0's stream divides itself among them.

    Args:
        cells: A task's shared memory, whose last cell is the gate's.
    """

    UNDECIDED, SPLITS, ALONE = range(3)

    def __init__(self, cells: Any) -> None:
        self._cells = cells

    def decide(self, *, splits: bool) -> None:
        if self._cells[-1] == self.UNDECIDED:
            self._cells[-1] = self.SPLITS if splits else self.ALONE

    def splits(self) -> bool:
        """Waits for the decision."""
        parent = os.getppid()
        while self._cells[-1] == self.UNDECIDED and os.getppid() == parent:
            time.sleep(_GATE_SECONDS)
        return bool(self._cells[-1] == self.SPLITS)


class Setting(NamedTuple):
    """What a reader's process adds to its task."""

    # It is shown the object that is iterated over, and gives the one to use.
    tap: Callable[[Any], Any] = lambda stream: stream
    gate: Gate | None = None
    init: Asked = Asked()


class Stream(ABC):
    """A kind of stream. With `already_split`, each rank has data of its own."""

    dataset: Any
    already_split: bool
    # Whether readers on several ranks show digests of all that they read, where they read the same.
    proves = True
    needs_gate = False

    @cached_property
    def guard(self) -> ReuseGuard:
        """It lasts from pass to pass, so that what it has learnt is not paid for again."""
        return ReuseGuard(copies_objects=False)

    @abstractmethod
    def open(self, task: Task, setting: Setting) -> Opening:
        """Takes no sample. The opening's `samples` is called under the reader's seeds."""

    def is_dealt_by_sample(self) -> bool:
        """Whether each rank gets every n-th sample, so that the stream's length gives that of each share."""
        return False

    def before_workers(self, task: Task) -> None:  # noqa: B027
        """Runs in the rank's own process, at the start of each pass."""

    def first_form(self, rank: int, gather: Callable[[Any], list[Any]]) -> int:
        """Before its first pass on several ranks, which must all give the same answer."""
        return Form.UNKNOWN

    def describe(self, seed: int) -> dict[str, int]:
        """What must be equal on all ranks that share the stream, by the name that an error gives it."""
        return {}

    def revised(
        self, task: Task, starts: Sequence[Sequence[Start]], gather: Callable[[Any], list[Any]]
    ) -> int:
        """Checks how each rank's readers begin. It returns the `Form` in which to read, and may refuse."""
        return task.form

    def first(self, starts: Sequence[Sequence[Start]], place: Place) -> int:
        """A digest for `Place.first`. Today's readers compare their own beginnings instead."""
        return 0

    def head_digest(self, samples: list[Any]) -> int:
        return mix(1, *field_digests(samples))

    def batch_digest(self, samples: list[Any]) -> Any:
        """By which a resumed reader knows a batch. A sample more or less before it changes its last."""
        return field_digests(samples[-1:])

    def pass_on(self, task: Task) -> None:
        """Gives the seed and the epoch to our own datasets inside this one."""
        pass_on_epoch(self.dataset, task.seed, task.epoch)


def within_rank(task: Task) -> tuple[Task, Opening]:
    """For a known kind of stream: the task by which to split it, and an opening without samples yet.

    Where each rank is to read all of it, only the rank's own workers share it out.
    """
    if task.form != Form.WHOLE_ON_EACH_RANK:
        return task, Opening(None, task.reader)
    return task._replace(share=0, sharers=1), Opening(None, task.worker, task.share, task.sharers)


def tell_epoch(dataset: Any, task: Task) -> None:
    if task.tells_epoch and epochs.has_epochs(dataset):
        epochs.tell(dataset, task.epoch)


def even_groups(readers: int, most: int | None) -> int:
    """The most groups, up to `most`, that can each have the same number of readers."""
    most = min(readers, most or readers)
    return next(count for count in range(most, 0, -1) if readers % count == 0)
