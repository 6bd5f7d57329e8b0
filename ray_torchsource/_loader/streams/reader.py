"""One reader of a stream: it seeds its share, cuts it into batches, and takes it up again after a resume."""

import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from ray_torchsource._core.permutation import mix
from ray_torchsource._core.seeding import GENERATORS, RandomStream, seed_all
from ray_torchsource._loader import state
from ray_torchsource._loader.agreement import Proof
from ray_torchsource._loader.carried import Carried, Turn, plain
from ray_torchsource._loader.log import say_once
from ray_torchsource._loader.own_state import has_state
from ray_torchsource._loader.state import HEAD
from ray_torchsource._loader.streams.base import Setting, Start, Stream, Task
from ray_torchsource._loader.streams.marks import Check, Drawn, Mark, Resume, Tap
from ray_torchsource._reading.sameness.contents import is_opaque
from ray_torchsource._reading.sameness.sample_digests import MASK, digest, field_digests
from ray_torchsource._reading.stream_reader import GoodSamples
from ray_torchsource._reading.streams.set_up import SetUp

# Each of the first batches gets a mark. After those, marks take at most this share of the time.
_ALWAYS_MARKED = 256
_MARKING_SHARE = 0.01


class Run(NamedTuple):
    """A batch's samples, or the error that reading them raised, and what the reader has to tell of them."""

    samples: list[Any]
    error: Exception | None = None
    check: Check | None = None
    mark: Mark | None = None
    bad: tuple[Any, ...] = ()
    proofs: tuple[Proof, ...] = ()


class End(NamedTuple):
    """What a reader has to tell after its last batch."""

    bad: tuple[Any, ...] = ()
    proofs: tuple[Proof, ...] = ()
    # Of a stream that splits itself: a digest of all its samples, in any order. It is 0 if all were alike.
    total: int = 0
    carried: Any = None


class Reader:
    """One reader's samples, in runs of `size`. Only the last run can be short.

    `skipped` is the number of runs that it has passed over by going on from a mark.
    """

    def __init__(
        self, stream: Stream, task: Task, setting: Setting, memory: Carried, size: int, *, skips: bool
    ) -> None:
        self._stream = stream
        self._task = task
        self._setting = setting
        self._memory = memory
        self._size = size
        self._skips = skips
        self._expected: Check | None = None
        self._steady: list[bool] = []  # By field. One that is not is noise that we cannot seed.
        self._ahead: list[Run] = []
        self._turn: Turn | None = None
        self.skipped = 0
        self.end = End()

    def begin(self, resume: Resume) -> Start:
        """Opens the stream, and reads as far as is needed to tell how it begins."""
        if resume.carried is not None:
            self._memory.set_to(resume.carried, only_alike=not resume.is_own)
        self._expected = resume.check
        if resume.mark is not None:
            with suppress(Exception):
                if start := self._from_mark(pickle.loads(resume.mark)):
                    return start._replace(fields=resume.fields or ())
            say_once(
                f"The state_dict of {type(self._stream.dataset).__name__} does not bring back the same "
                "samples, as when a shuffle buffer is not in it. So the epoch is read again up to the saved "
                "position."
            )
        start, head, rest = self._from_the_start()
        if resume.fields not in (None, start.fields) and not start.has_failed_trial and not self._ahead:
            start, head, rest = self._explained(resume.fields or (), start, head, rest)
        self._samples: Iterator[Any] = chain(head, rest)
        self._start = start
        return start

    def __iter__(self) -> Iterator[Run]:
        yield from self._ahead
        while self._opening.samples is not None and self._turn is not None:
            self._turn.go_on()
            # All copies stop at the same places, since exchanging NumPy's generator drops a cached draw.
            with self._randomness, self._opening.around:
                run = self._take()
            self._check(run)
            if not (run.samples or run.error):
                total = self._total if self._sums and len(self._different) > 1 else 0
                self.end = End(run.bad, run.proofs, total, self._carried_on())
                return
            yield run
            if run.error and self._opening.copies > 1 and not self._proves:
                return  # This copy may no longer be level with the others, and nothing would show it.

    def close(self) -> None:
        """Call it for a pass that is left early."""
        if self._turn is not None:
            self._turn.end()

    def _open(self, mark: Mark | None) -> Callable[[], Iterator[Any]]:
        """Its result is to be called inside the reader's generators."""
        stream, task = self._stream, self._task
        if self._turn is not None:  # From an opening that was of no use.
            self._turn.end()
        self._turn = self._memory.begin(task.epoch)
        self._carried = self._turn.beginning
        self._tap = Tap(mark, self._memory)
        self._opening = opening = stream.open(task, self._setting._replace(tap=self._tap))
        self._seed = mix(task.seed, task.epoch, opening.shard, task.rank + 1 if stream.already_split else 0)
        # Outside a worker, Python's generator is the training loop's.
        share_python = opening.copies == 1 and get_worker_info() is not None
        self._randomness = RandomStream(self._seed, per_batch=True, share_python=share_python)
        self._proves = bool(stream.proves and task.compares and opening.copies > 1)
        self._sums = stream.proves and opening.splits_itself
        self._good: GoodSamples | None = None
        self._number = self._total = 0
        self._different: set[int] = set()  # The first few digests, until two differ.
        self._next_mark_at = 0.0
        stream.pass_on(task)

        def samples() -> Iterator[Any]:
            self._drawn = Drawn()
            # islice and chain call __iter__ again, which rewinds a stream that is its own iterator.
            found: Iterator[Any] = map(next, repeat(opening.samples() if opening.samples else iter(())))
            self._good = GoodSamples(found) if self._skips else None
            return self._guarded(self._good or found)

        return samples

    def _guarded(self, samples: Iterator[Any]) -> Iterator[Any]:
        """Copies samples that the stream may overwrite while they wait for their batch."""
        guard = self._stream.guard
        held_back = 2 * self._task.holds_for + self._size if self._task.holds_for else 0
        guard.expect((self._size + held_back) * self._opening.copies)
        return samples if guard.is_idle else map(guard.keep, samples)

    def _from_the_start(self) -> tuple[Start, list[Any], Iterator[Any]]:
        """The start, the samples that it was made from, and the rest."""
        opener = self._open(None)
        opening, head, rest = self._opening, list[Any](), iter(())
        with self._randomness, opening.around, ExitStack() as at_the_end:
            at_the_end.callback(opening.has_begun)
            if opening.splits_itself:
                seed_all(self._task.epoch_seed)
            try:
                with SetUp(GENERATORS if opening.splits_itself else {}) as set_up:
                    rest = opener()  # type: ignore[assignment]
                    head += islice(rest, 1)
                opening.has_begun()
                sample = digest(head[0]) if head and self._stream.proves else 0
                drawn = self._drawn.drawn()
                opening.splits_itself &= any(opening.asked()) or not self._stream.needs_gate
                if opening.splits_itself:
                    set_up.seed_the_rest(lambda _: self._seed)
                head += islice(rest, min(HEAD, self._size * opening.copies) - 1)
            except Exception as error:
                if opening.is_on_trial and isinstance(error, AttributeError):
                    return Start(opening.shard, has_failed_trial=True), [], iter(())
                if opening.copies > 1:
                    raise
                head, sample, drawn = [], 0, {}
                self._ahead = [Run([], error)]
                self._number = 1
        asked = opening.asked()
        self._sums &= opening.splits_itself
        each = [field_digests([sample]) for sample in head]
        start = Start(
            shard=opening.shard,
            first=self._stream.head_digest(head) if head else 0,
            opaque=opening.copies > 1 and is_opaque(head),
            init_counted=self._setting.init.init_counted,
            sample=sample,
            fields=field_digests(head),
            telling=tuple(len(set(values)) > 1 for values in zip(*each, strict=False)),
            asked=asked,
            is_idle=opening.samples is None,
            follows_seed=opening.follows_seed or bool(drawn),
            carried=plain(self._carried),
        )
        return start, head, rest

    def _explained(
        self, saved: tuple[int, ...], start: Start, head: list[Any], rest: Iterator[Any]
    ) -> tuple[Start, list[Any], Iterator[Any]]:
        """The stream begins otherwise than when the state was saved. A second opening shows why."""
        again, second_head, second_rest = self._from_the_start()
        self._steady = [one == other for one, other in zip(start.fields, again.fields, strict=False)]
        if all(self._steady) or not self._agree(saved, start.fields):
            raise state.other_samples(self._task.epoch, "begins with")
        pairs = zip(self._steady, start.telling, strict=False)
        if any(steady and (telling or len(head) == 1) for steady, telling in pairs):
            return again, second_head, second_rest
        # It may hand out each sample once, as a queue does, so both openings' samples are delivered.
        self._expected = None
        return start._replace(is_unrepeatable=True), head + second_head, rest

    def _from_mark(self, mark: Mark) -> Start | None:
        opener = self._open(mark)
        self._number = mark.number
        self._start = start = Start(*mark.start)._replace(carried=plain(self._carried))
        with self._randomness, self._opening.around:
            self._samples = opener()
            Drawn.restore(mark.draws)
            run = self._take()
            self._opening.has_begun()
        self._sums = False
        is_same = run.check is not None and run.check[1] == mark.checksum
        if self._tap.stream is None or not is_same:
            return None
        self._ahead = [run._replace(mark=mark)]
        self.skipped = mark.number
        return start._replace(asked=self._opening.asked())

    def _take(self) -> Run:
        opening, number = self._opening, self._number
        mark = self._mark() if self._tap.stream is not None and number else None
        self._number += 1
        samples: list[Any] = []
        error = None
        try:
            if self._proves or self._sums:
                self._take_with_digests(samples, number)
            else:
                samples += islice(self._samples, opening.copy, self._size * opening.copies, opening.copies)
        except Exception as raised:
            samples, error = [], raised
        check = (number, self._stream.batch_digest(samples)) if samples else None
        if mark is not None:
            mark = mark._replace(checksum=check[1]) if check and len(samples) == self._size else None
        if not (self._good or opening.proofs):
            return Run(samples, error, check, mark)
        # A thread of the stream's may add a proof at any time.
        proofs = tuple(opening.proofs.pop(0) for _ in range(len(opening.proofs)))
        return Run(samples, error, check, mark, self._own_bad_samples(), proofs)

    def _take_with_digests(self, samples: list[Any], number: int) -> None:
        """The others' samples are not kept, since there may be many ranks."""
        opening, digests = self._opening, list[int]()
        try:
            for position, sample in enumerate(islice(self._samples, self._size * opening.copies)):
                digests.append(digest(sample))
                if position % opening.copies == opening.copy:
                    samples.append(sample)
        finally:
            if self._proves:
                opening.proofs.append(Proof(f"shard{opening.shard}", number, digest(digests), opening.copies))
        self._total = (self._total + sum(digests)) & MASK
        if len(self._different) < 2:
            self._different.update(digests)

    def _mark(self) -> Mark | None:
        """The first run has none, since its samples have been read already."""
        now = time.perf_counter()
        if not has_state(self._tap.stream) or (self._number > _ALWAYS_MARKED and now < self._next_mark_at):
            return None
        try:
            own = pickle.loads(pickle.dumps(self._tap.stream.state_dict()))  # Far quicker than deepcopy.
        except Exception:  # Without a mark, it resumes by replay.
            return None
        mark = Mark(self._number, tuple(self._start[:3]), own, self._drawn.states())
        self._next_mark_at = now + (time.perf_counter() - now) / _MARKING_SHARE
        return mark

    def _own_bad_samples(self) -> tuple[Any, ...]:
        """Every copy meets every bad sample, and one of them answers for it."""
        if self._good is None:
            return ()
        bad, self._good.bad = self._good.bad, []
        return tuple(sample for sample in bad if sample.at % self._opening.copies == self._opening.copy)

    def _check(self, run: Run) -> None:
        """Refuses a resumed stream that has not come to the batch that was delivered last."""
        if self._expected is None or self._expected[0] != self._number - 1 or not run.check:
            return
        if not self._agree(self._expected[1], run.check[1]):
            raise state.other_samples(self._task.epoch, "has")

    def _agree(self, saved: Any, found: Any) -> bool:
        if not self._steady:
            return saved == found
        pairs = zip(self._steady, saved, found, strict=False)
        return len(saved) == len(found) and all(one == other for steady, one, other in pairs if steady)

    def _carried_on(self) -> Any:
        """What the stream takes into the next pass. If a copy was resumed, the user's own catches up."""
        if self._turn is not None:
            self._turn.end()
        if self._tap.beside is not self._memory:
            self._memory.restore(self._tap.beside.values())
        return plain(self._memory.values())
