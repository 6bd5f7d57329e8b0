"""A stream on one rank: starting its readers, comparing them with the other ranks', and resuming them."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import chain, repeat
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterDataPipe

from ray_torchsource._core.checks import is_instance
from ray_torchsource._core.permutation import mix
from ray_torchsource._loader import state
from ray_torchsource._loader.carried import plain
from ray_torchsource._loader.epochs import has_epochs
from ray_torchsource._loader.lockstep import Lockstep, try_pack
from ray_torchsource._loader.log import say_once
from ray_torchsource._loader.meeting import failed_elsewhere
from ray_torchsource._loader.memory import Memory
from ray_torchsource._loader.ranks import Ranks
from ray_torchsource._loader.source import (
    Channels,
    Options,
    Pass,
    Piece,
    Source,
    attempt,
    count_steps,
    length_of,
)
from ray_torchsource._loader.state import UNKNOWN, Order, Place, Saved
from ray_torchsource._loader.streams.base import Form, Setting, Start, Stream, Task
from ray_torchsource._loader.streams.batching import Batching, with_held
from ray_torchsource._loader.streams.marks import Resume
from ray_torchsource._loader.streams.plain import UntouchedStream
from ray_torchsource._loader.streams.reader import Reader, Run
from ray_torchsource._loader.streams.reports import Reports
from ray_torchsource._loader.streams.standing import Standing
from ray_torchsource._loader.streams.workers import SKIPPED, Workers

Gather = Callable[[Any], list[Any]]


class StreamedSource(Source):
    """`loader` lends its workers, if it has any."""

    order = Order.STREAM

    def __init__(
        self, stream: Stream, batching: Batching, options: Options, memory: Memory, loader: DataLoader | None
    ) -> None:
        self._stream = stream
        self._batching = batching
        self._options = options
        self._memory = memory
        self._stream_memory = memory.of_stream(stream.dataset)
        self._workers = None
        if loader is not None and (loader.num_workers or options.remote_workers):
            self._workers = Workers(loader, stream, batching, options, self._stream_memory)
        # Workers that start anew begin each pass with a copy of this process's stream.
        self._readers_last = self._workers is None or getattr(loader, "persistent_workers", False)
        self._standing = Standing(-1)
        self._name = type(stream.dataset).__name__
        self._first_length = length_of(stream.dataset)
        self._form: int = Form.UNKNOWN
        self._is_settled = False  # Whether the ranks have agreed on a first form.
        self.already_split = stream.already_split

    def with_epochs(self) -> list[Any]:
        return [self._stream.dataset] if has_epochs(self._stream.dataset) else []

    def is_shared(self, ranks: Ranks) -> bool:
        # Ranks with data of their own and no wish for equal steps have nothing to tell each other.
        return not (self.already_split and self._options.uneven == "exact")

    def needs_lockstep(self, ranks: Ranks) -> bool:
        return self.is_shared(ranks)

    def steps(self, ranks: Ranks) -> int:
        length, size, drop_last = self._length(), self._batching.size, self._batching.drop_last
        uneven = "exact" if ranks.group is None else self._uneven()
        if ranks.count > 1:
            is_evened = uneven == "auto" and not drop_last
            if self.already_split or not (is_evened or self._stream.is_dealt_by_sample()):
                return UNKNOWN
            # In evaluation, only reading tells which ranks have a batch for a last step that is not full.
            may_be_short = length % ranks.count and (size == 1 or length < 2 * ranks.count)
            is_unknown = drop_last or (may_be_short and not self._options.has_fillers)
            if uneven == "auto" and self._options.evaluates and is_unknown:
                return UNKNOWN
        return count_steps(length, ranks, uneven, size, drop_last)

    def save(self, place: Place, seed: int, ranks: Ranks) -> dict[str, Any]:
        numbers: dict[str, Any] = self._data(ranks) | self._layout(ranks)
        standing = self._standing_at(place, ranks)
        return numbers | {"form": int(self._form)} | standing.as_fields(place)

    def restore(self, saved: Saved, ranks: Ranks) -> Place:
        state.check_data(saved, self._data(ranks))
        state.check_layout(saved, self._layout(ranks))
        self._standing = standing = Standing.from_fields(saved)
        if all(saved.fields.get(name) == value for name, value in self._layout(ranks).items()):
            self._form = saved.fields.get("form", self._form)
        elif self._workers or saved.fields.get("workers"):
            standing.carried = {}  # They are of other readers.
        if not self._readers_last or (self._workers is None and not saved.place.begun):
            # What the user does to their stream from now on comes after this, as it did in the first run.
            resume = standing.resume_of(ranks.index, 0, are_copies=self._are_copies())
            if resume.carried is not None:
                self._stream_memory.set_to(resume.carried, only_alike=not resume.is_own)
            standing.carried = {}
        if self._workers:
            self._workers.restart()
        return saved.place

    def lead(self, place: Place) -> Any:
        if not self._are_copies():
            return None
        return self._stream_memory.generators_at(place.epoch)

    def follow(self, place: Place, lead: Any) -> None:
        if lead and self._are_copies():
            self._stream_memory.adopt_generators(place.epoch, lead)

    def describe(self, place: Place, seed: int, ranks: Ranks) -> tuple[dict[str, Any], Any]:
        return ({} if self.already_split else self._layout(ranks) | self._stream.describe(seed)), None

    def compare(self, contents: list[Any]) -> None:
        """The readers compare their samples as they go by."""

    def start(self, place: Place, seed: int, ranks: Ranks, channels: Channels) -> Pass:
        self._check_remote(ranks)
        channel, uneven, batching = channels.lockstep, self._uneven(), self._batching
        gather: Gather = channel.gather if channel else lambda value: [value]
        if self._form == Form.UNKNOWN and not self._is_settled and ranks.count > 1:
            self._form = self._stream.first_form(ranks.index, gather)
            self._is_settled = channel is not None
        task = self._task(place, seed, ranks, channels)
        before = self._standing_at(place, ranks)
        board = None if self.already_split else channels.board
        reports = Reports(
            self._name, ranks.index, self._options.max_errors, board, are_copies=self._are_copies()
        )
        resumes = before.resumes(ranks.index, self._worker_count() or 1, are_copies=self._are_copies())
        starts, items = _on_all_ranks(gather, lambda: self._begin(task, resumes, reports))
        if (form := self._stream.revised(task, starts, gather)) != task.form:
            self._form = form
            del items
            if self._workers:
                self._workers.restart()
            return self.start(place, seed, ranks, channels)
        is_whole = len(starts) == ranks.count
        first = self._stream.first(starts, place) if is_whole else 0
        ranks_heard = range(ranks.count) if is_whole else [ranks.index]
        self._standing = standing = before.continued(dict(zip(ranks_heard, starts, strict=True)), reports)
        if any(start.is_unrepeatable for rank in starts for start in rank):
            self._say_unrepeatable()
            place = Place(place.epoch, place.position)
        elif place.begun:
            replayed, items = _on_all_ranks(gather, lambda: _passed_over(items, place))
            if is_whole and max(replayed) < place.position:
                raise ValueError(
                    f"This state was saved after {place.position} batches, but the stream ends after "
                    f"{max(replayed)}. It is from other data; call set_epoch({place.epoch + 1}) to go on "
                    "with the next epoch."
                )
        if self._workers:
            pieces: Iterator[Piece] = (piece for piece in items if piece.batch is not SKIPPED)
        else:
            pieces = self._collated(items, task, place.position)
        follows_seed = any(start.follows_seed for start in starts[0]) and not self.already_split
        if channel is None or uneven == "exact":
            return Pass(_alone(pieces, standing, reports, ranks.index), first, follows_seed)
        reports.is_in_lockstep = True
        lockstep = Lockstep(
            channel,
            uneven,
            batching.size,
            batching.drop_last,
            batching.seeded(mix(seed, place.epoch, ranks.index, 1)),
            note=standing.marks.note,
            keeps_whole_batches=self._options.evaluates,
            has_fillers=self._options.has_fillers,
            news=reports.news,
            hear=reports.hear,
        )
        return Pass(lockstep.run(pieces, place, 1), first, follows_seed)

    def _task(self, place: Place, seed: int, ranks: Ranks, channels: Channels) -> Task:
        sharers = Ranks() if self.already_split else ranks
        is_evened = channels.lockstep is not None and self._uneven() == "auto"
        holds = is_evened and self._batching.size > 1
        holds &= self._options.evaluates or not self._batching.drop_last
        return Task(
            seed=seed,
            epoch=place.epoch,
            rank=ranks.index,
            share=sharers.index,
            sharers=sharers.count,
            holds_for=ranks.count * holds,
            form=self._form,
            tells_epoch=self._memory.epochs.epoch_for(self._stream.dataset, place.epoch) is not None,
            compares=channels.board is not None,
        )

    def _begin(
        self, task: Task, resumes: dict[int, Resume], reports: Reports
    ) -> tuple[list[Start], Iterator[Any]]:
        """Opens the stream. Its items are the workers' pieces, or else runs that are yet to be collated."""
        self._stream.before_workers(task)
        if self._workers:
            return self._workers.start(task, resumes, reports)
        size, skips = self._batching.size, self._options.max_errors > 0
        reader = Reader(self._stream, task, Setting(), self._stream_memory, size, skips=skips)
        reported = self._reported(reader, resumes.get(0, Resume()), reports, task)
        start = next(reported)
        return [start], chain(repeat(Run([]), reader.skipped), reported)

    def _reported(self, reader: Reader, resume: Resume, reports: Reports, task: Task) -> Iterator[Any]:
        """The reader's `Start`, and then its runs. Dropping the iterator closes the reader."""
        with closing(reader):
            yield reader.begin(resume)
            for run in reader:
                if (run.bad or run.proofs) and (too_many := reports.take(run.bad, run.proofs)):
                    yield Run([], too_many)
                elif run.error or task.holds_for or self._batching.keeps(run.samples):
                    yield run
        reports.ended(0, reader.end)
        if too_many := reports.take(reader.end.bad, reader.end.proofs):
            yield Run([], too_many)

    def _collated(self, runs: Iterator[Run], task: Task, position: int) -> Iterator[Piece]:
        collate = self._batching.seeded(mix(task.seed, task.epoch, task.rank))
        for step, (run, held) in enumerate(with_held(runs, task.holds_for), position + 1):
            if run.error is not None:
                yield Piece(error=run.error)
            elif held and (packed := try_pack(run.samples)):
                yield Piece(packed, loose=True)
            elif run.samples and self._batching.keeps(run.samples):
                note = 0, run.check, run.mark and pickle.dumps(run.mark)
                batch, error = attempt(collate, run.samples, step)
                yield Piece(batch, len(run.samples), step, 0, error, 0, False, note)

    def _standing_at(self, place: Place, ranks: Ranks) -> Standing:
        """Where the readers stood at `place`, as far as this rank knows."""
        standing = self._standing.at(place)
        is_in_this_process = not self._readers_last or (self._workers is None and standing.epoch_is_new)
        if is_in_this_process:
            own = plain(self._stream_memory.values())
            others = standing.carried if self._readers_last else {}
            standing.carried = others | {(ranks.index, 0): own}
            standing.is_in_place = True
        return standing

    def _length(self) -> int:
        # In mid-pass, a pipe has the length of its share.
        is_pipe = isinstance(self._stream.dataset, IterDataPipe)
        return self._first_length if is_pipe else length_of(self._stream.dataset)

    def _uneven(self) -> str:
        return self._options.uneven

    def _are_copies(self) -> bool:
        return (
            self._stream.is_dealt_by_sample() and not self.already_split and self._form != Form.SPLIT_BY_INIT
        )

    def _worker_count(self) -> int:
        return self._workers.count if self._workers else 0

    def _data(self, ranks: Ranks) -> dict[str, int]:
        length = UNKNOWN if self.already_split and ranks.count > 1 else self._length()
        return {"order": int(Order.STREAM), "length": length, "already_split": int(self.already_split)}

    def _layout(self, ranks: Ranks) -> dict[str, int]:
        layout = {"ranks": ranks.count, "workers": self._worker_count(), "batch_size": self._batching.size}
        if ranks.count > 1:
            layout["auto"] = int(self._options.uneven == "auto")
        return layout

    def _check_remote(self, ranks: Ranks) -> None:
        is_split_by_node = is_instance(self._stream.dataset, "datasets", "IterableDataset")
        asks_rank = isinstance(self._stream, UntouchedStream) and not is_split_by_node
        if self._options.remote_workers and asks_rank and ranks.count > 1:
            raise ValueError(
                f'With sharding="none", {self._name} takes its own share by rank, and a remote worker has '
                'no rank. Have it shard by get_worker_info() alone, and pass sharding="worker_info".'
            )

    def _say_unrepeatable(self) -> None:
        say_once(
            f"{self._name} gives other samples each time that it is opened, so nothing is passed over on "
            "resuming. That is right for a queue. If it shuffles by the clock, this epoch's samples come "
            "again: shuffle with the `random` module, or with a generator that it holds."
        )


def _passed_over(items: Iterator[Any], place: Place) -> tuple[int, Iterator[Any]]:
    """Reads up to `place`. It returns how many batches there were, and the items after them.

    Only errors that the first run also met are passed over.
    """
    count = 0
    errors = 0
    held_back = []  # A worker that ends early sends these, and they are no step.
    while count < place.position and (item := next(items, None)) is not None:
        if getattr(item, "loose", False):
            held_back.append(item)
            continue
        count += 1
        if item.error is not None and (errors := errors + 1) > place.errors:
            raise item.error
    return count, chain(held_back, items)


def _on_all_ranks(gather: Gather, work: Callable[[], tuple[Any, Any]]) -> tuple[list[Any], Any]:
    """`work` gives something to tell, and something to keep. If it raises on one rank, all raise."""
    try:
        told, kept = work()
    except Exception as error:
        # A refusal is for the user to act on, whichever rank's output they read.
        gather(_Failure(str(error) if isinstance(error, state.OtherSamples) else None))
        raise
    heard = gather(told)
    for rank, theirs in enumerate(heard):
        if isinstance(theirs, _Failure):
            raise (
                failed_elsewhere(rank)
                if theirs.refusal is None
                else ValueError(f"On rank {rank}: {theirs.refusal}")
            )
    return heard, kept


class _Failure(NamedTuple):
    """What a rank tells the others in place of its result."""

    refusal: str | None


def _alone(pieces: Iterator[Piece], standing: Standing, reports: Reports, rank: int) -> Iterator[Piece]:
    """For a rank that does not wait for the others at each step."""
    note = standing.marks.note
    reports.is_at_first_batch = True
    for piece in pieces:
        note(rank, piece.position, piece.mark)
        yield piece
        reports.is_at_first_batch = False
    reports.is_at_first_batch = False
    reports.finish()
