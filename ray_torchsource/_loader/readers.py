"""How a stream is divided among its readers: every worker of every rank, or the ranks themselves."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

from torch.utils.data import IterDataPipe, get_worker_info

from ray_torchsource._core.checks import is_instance
from ray_torchsource._core.fingerprint import checksum, stored_checksum
from ray_torchsource._core.permutation import mix
from ray_torchsource._core.seeding import (
    GENERATORS,
    DrawWatch,
    PythonStream,
    RandomStream,
    seed_all,
    seeded_by_others,
)
from ray_torchsource._core.torch_compat.hugging_face import is_split_by_node, reshuffles_safely
from ray_torchsource._datasets.kinds import pass_on_epoch
from ray_torchsource._datasets.streams import Shard, find_split, read_shard
from ray_torchsource._loader.contents import is_opaque
from ray_torchsource._loader.marks import Drawn, Mark, Marked, Tap, batch_checksum, has_state
from ray_torchsource._loader.skipping import GoodSamples
from ray_torchsource._loader.source import say_once
from ray_torchsource._loader.state import HEAD

# A batch's samples, or the error that reading them raised.
Run = list[Any] | Exception


class Stream(ABC):
    """`max_shards` is None for any number. With `already_split`, each rank has data of its own."""

    dataset: Any
    max_shards: int | None
    already_split: bool
    may_split_by_rank = False
    _followed = False

    @abstractmethod
    def read(self, shard: Shard, rank: int) -> Iterator[Any]: ...

    def before_workers(self, epoch: int, *, always_reshuffles: bool) -> None:  # noqa: B027
        """Runs in the rank's own process, at the start of each pass."""

    def follow(self, task: "Assignment") -> None:
        """Passes the seed and the epoch on to our datasets in this one. Version 1 left them alone."""
        if task.rules > 1:
            pass_on_epoch(self.dataset, task.seed, task.epoch)
        elif self._followed:
            pass_on_epoch(self.dataset, None, 0)
        self._followed = task.rules > 1

    def shards(self, readers: int) -> int:
        """The most shards that can each have the same number of readers."""
        most = min(readers, self.max_shards or readers)
        return next(count for count in range(most, 0, -1) if readers % count == 0)


class SplitStream(Stream):
    """Split at its source as far as that is safe."""

    def __init__(self, dataset: Any, sharding: str, *, already_split: bool) -> None:
        self.dataset = dataset
        split = find_split(dataset, sharding)
        self.max_shards = split.max_shards
        self.already_split = already_split
        self._sharding = sharding
        self.may_split_by_rank = sharding == "worker_info" and split.kind == "stream"

    def read(self, shard: Shard, rank: int) -> Iterator[Any]:
        return read_shard(self.dataset, shard, self._sharding)


class UntouchedStream(Stream):
    """Iterated as a bare DataLoader would, in sight of the real ranks and workers."""

    max_shards = None
    already_split = True

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def read(self, shard: Shard, rank: int) -> Iterator[Any]:
        self.before_workers(shard.epoch or 0, always_reshuffles=shard.always_reshuffles)
        return iter(shard.tapped(self.dataset))

    def before_workers(self, epoch: int, *, always_reshuffles: bool) -> None:
        if is_instance(self.dataset, "datasets", "IterableDataset"):
            epoch = epoch if always_reshuffles or reshuffles_safely(self.dataset) else 0
        # Hugging Face keeps its epoch in unlocked shared memory. Once it is set here, no worker writes to it.
        if hasattr(type(self.dataset), "set_epoch") and getattr(self.dataset, "epoch", None) != epoch:
            self.dataset.set_epoch(epoch)


def stream_for(dataset: Any, sharding: str) -> Stream:
    if is_instance(dataset, "datasets", "IterableDataset") and is_split_by_node(dataset):
        return UntouchedStream(dataset)
    if sharding != "none":
        return SplitStream(dataset, sharding, already_split=False)
    # These do not divide themselves among workers: a DataLoader does it for them.
    if isinstance(dataset, IterDataPipe):
        return SplitStream(dataset, "auto", already_split=True)
    return UntouchedStream(dataset)


class Assignment(NamedTuple):
    """What reader `index` of `count` needs for one pass. All are integers, to fit in shared memory."""

    seed: int
    epoch: int
    rules: int
    rank: int
    index: int  # type: ignore[assignment]
    count: int  # type: ignore[assignment]
    holds_for: int  # The number of ranks to hold samples back for, or 0.
    split_by_init: int


class ShardStart(NamedTuple):
    """What a reader found at the start of its shard. `first` is 0 if that was nothing."""

    shard: int
    first: int
    opaque: bool
    init_counted: bool = False


class Reader:
    """One reader's samples, in lists of `size`. Only the last list can be short.

    Where readers outnumber shards, several read copies of one shard, and each keeps every n-th sample.
    `skipped` is the number of lists that it has passed over by going on from a mark.
    """

    def __init__(
        self, stream: Stream, task: Assignment, size: int, *, skips: bool, mark: Mark | None
    ) -> None:
        self._stream, self._task, self._size, self._skips = stream, task, size, skips
        self.skipped = 0
        self.last_bad: tuple[Any, ...] = ()  # The bad samples after its last list.
        if mark is not None:
            with suppress(Exception):
                if self._resume(mark):
                    return
            say_once(
                f"The state_dict of {type(stream.dataset).__name__} does not bring back the same samples, as "
                "when a shuffle buffer is not in it. So the epoch is read again up to the saved position."
            )
        self._begin()

    def _open(self, mark: Mark | None) -> Callable[[], Iterator[Any]]:
        """Its result is to be called inside the reader's generators."""
        stream, (seed, epoch, rules, rank, *_), task = self._stream, self._task, self._task
        self._shards = shards = task.count if task.split_by_init else stream.shards(task.count)
        self._copy, self._shard = divmod(task.index, shards)
        self._copies = task.count // shards
        self._seed = mix(seed, epoch, self._shard, rank + 1 if stream.already_split else 0)
        self._randomness = RandomStream(self._seed, per_batch=True, share_python=self._copies == 1)
        # Where Python's generator is left in place, it must not be the training loop's.
        self._python = PythonStream(self._seed) if get_worker_info() is None else nullcontext()
        stream.follow(task)
        self._tap, self._good = Tap(mark) if has_state(stream.dataset) else None, None
        self._failures, self._ahead, self._number = list[Exception](), list[Run](), 0
        part = (0, 1) if task.split_by_init else (self._shard, shards)

        def samples() -> Iterator[Any]:
            self._drawn = Drawn() if self._tap else None
            # islice and chain call __iter__ again, which rewinds a stream that is its own iterator.
            found: Iterator[Any] = map(
                next, repeat(stream.read(Shard(*part, seed, epoch, rules == 1, self._tap), rank))
            )
            self._good = GoodSamples(found) if self._skips else None
            return self._good or found

        return samples

    def _begin(self) -> None:
        opener, task, stream = self._open(None), self._task, self._stream
        with self._python, self._randomness:
            # What a stream draws before it takes its own share must be the same in all shards.
            common, common_seed = None, mix(task.seed, task.epoch)
            if task.rules > 1 and self._shards > 1 and (stream.may_split_by_rank or task.split_by_init):
                seed_all(common_seed)
                common = DrawWatch()
            samples = opener()
            try:
                head = list(islice(samples, 1))
                if common:  # As on Ray, but for a generator that the stream has seeded itself.
                    theirs = seeded_by_others(common_seed, common.drawn())
                    seed_all(self._seed, {name: g for name, g in GENERATORS.items() if name not in theirs})
                head += islice(samples, min(HEAD, self._size * self._copies) - 1)
            except Exception as error:
                if self._copies > 1:
                    raise
                head, self._failures = [], [error]
        first = 0 if not head else stored_checksum(head) if task.rules == 1 else checksum(head) + 1
        self.start = ShardStart(self._shard, first, self._copies > 1 and is_opaque(head))
        self._samples: Iterator[Any] = chain(head, samples)

    def _resume(self, mark: Mark) -> bool:
        opener, self.start = self._open(mark), ShardStart(*mark.start)
        with self._python, self._randomness:
            self._samples = opener()
            Drawn.restore(mark.draws)
            run = self._take()
        if not (run and self._tap and self._tap.stream is not None and batch_checksum(run) == mark.checksum):
            return False
        self._ahead, self.skipped, self._number = [run := Marked(run)], mark.number, mark.number + 1
        run.mark = mark
        return True

    def _take(self) -> list[Any]:
        return list(islice(self._samples, self._copy, self._size * self._copies, self._copies))

    def _take_marked(self) -> Marked:
        tap, mark = self._tap, None
        # The first list's samples have been read already.
        if tap and self._drawn and self._number and has_state(tap.stream):
            with suppress(Exception):  # Without a mark, it resumes by replay.
                mark = Mark(
                    self._number,
                    tuple(self.start),
                    copy.deepcopy(tap.stream.state_dict()),
                    self._drawn.states(),
                )
        run = Marked(self._take())
        if mark is not None and len(run) == self._size:
            run.mark = mark._replace(checksum=batch_checksum(run))
        if self._good:  # Every copy meets every bad sample, and one of them answers for it.
            run.bad, self._good.bad = (
                tuple(b for b in self._good.bad if b.at % self._copies == self._copy),
                [],
            )
        return run

    def __iter__(self) -> Iterator[Run]:
        yield from self._ahead
        while self._failures:
            self._number += 1
            yield self._failures.pop()
        take = self._take_marked if self._tap or self._good else self._take
        while True:
            try:
                # All copies stop at the same places, since exchanging NumPy's generator drops a cached draw.
                with self._python, self._randomness:
                    run: Run = take()
            except Exception as error:
                run = error
            self._number += 1
            if not run:
                self.last_bad = getattr(run, "bad", ())
                return
            yield run
            if (
                isinstance(run, Exception) and self._copies > 1
            ):  # This copy may no longer be level with the others.
                return
