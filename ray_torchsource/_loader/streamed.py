"""Streams: divided among ranks and workers, checked at their start, and resumed by state or by replay."""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice, repeat
from typing import Any

from torch.utils.data import DataLoader

from ray_torchsource._core.checks import is_instance
from ray_torchsource._core.permutation import mix
from ray_torchsource._loader import state
from ray_torchsource._loader.channel import Channel
from ray_torchsource._loader.lockstep import Lockstep, try_pack
from ray_torchsource._loader.marks import Marks, has_state
from ray_torchsource._loader.meeting import failed_elsewhere
from ray_torchsource._loader.ranks import Ranks
from ray_torchsource._loader.readers import Assignment, Reader, Run, ShardStart, Stream, UntouchedStream
from ray_torchsource._loader.skipping import Budget
from ray_torchsource._loader.source import (
    Options,
    Pass,
    Piece,
    Source,
    attempt,
    count_steps,
    length_of,
    say_once,
)
from ray_torchsource._loader.state import UNKNOWN, Order, Place
from ray_torchsource._loader.unsplit import check_unsplit, look_unsplit
from ray_torchsource._loader.workers import Batching, Workers, marked


class StreamedSource(Source):
    """`loader` lends its workers, if it has any."""

    order = Order.STREAM

    def __init__(
        self, stream: Stream, batching: Batching, options: Options, loader: DataLoader | None
    ) -> None:
        self._stream = stream
        self._batching = batching
        self._options = options
        has_workers = loader is not None and (loader.num_workers or options.remote_workers)
        self._workers = (
            Workers(loader, stream, batching, options) if loader is not None and has_workers else None
        )
        self._marks = Marks() if has_state(stream.dataset) else None
        self._marked_epoch = -1
        self._length = length_of(stream.dataset)
        self._name = type(stream.dataset).__name__
        self._split_by_init = False
        self._may_split_by_rank = stream.may_split_by_rank
        self.already_split = stream.already_split

    def is_shared(self, ranks: Ranks) -> bool:
        # Ranks with data of their own and no wish for equal steps have nothing to tell each other.
        return not (self.already_split and self._options.uneven == "exact")

    def needs_lockstep(self, ranks: Ranks) -> bool:
        return self.is_shared(ranks)

    def steps(self, ranks: Ranks) -> int:
        if ranks.count > 1 and (self.already_split or self._stream.max_shards != 1):
            return UNKNOWN
        uneven = "exact" if ranks.group is None else self._options.uneven
        return count_steps(self._length, ranks, uneven, self._batching.size, self._batching.drop_last)

    def save(self, place: Place, seed: int, ranks: Ranks) -> dict[str, Any]:
        numbers: dict[str, Any] = self._data(ranks) | self._layout(place, ranks)
        if self._marks is not None:
            is_current = place.begun and place.epoch == self._marked_epoch
            numbers["marks"] = self._marks.as_text(place.position) if is_current else ""
        return numbers

    def restore(self, saved: Mapping[str, Any], place: Place, seed: int, ranks: Ranks) -> Place:
        state.check_data(saved, place, self._data(ranks))
        state.check_layout(saved, place, self._layout(place, ranks))
        if self._marks is not None:
            self._marks, self._marked_epoch = Marks.from_text(saved.get("marks", "")), place.epoch
        return place

    def describe(self, place: Place, seed: int, ranks: Ranks) -> tuple[dict[str, Any], Any]:
        terms = {} if self.already_split else self._layout(place, ranks)
        return terms, look_unsplit(self._stream.dataset, seed) if self._may_split_by_rank else None

    def compare(self, contents: list[Any]) -> None:
        if None not in contents:
            check_unsplit(self._name, contents)
        self._may_split_by_rank = False

    def start(self, place: Place, seed: int, ranks: Ranks, channel: Channel | None) -> Pass:
        uneven, batching = self._options.uneven_at(place), self._batching
        dealt_to = Ranks() if self.already_split else ranks
        holds = channel is not None and uneven == "auto" and batching.size > 1 and not batching.drop_last
        task = Assignment(
            seed, place.epoch, place.rules, ranks.index, dealt_to.index, dealt_to.count,
            holds_for=ranks.count * holds, split_by_init=self._split_by_init,
        )  # fmt: skip
        if (
            self._options.remote_workers
            and isinstance(self._stream, UntouchedStream)
            and ranks.count > 1
            and not is_instance(self._stream.dataset, "datasets", "IterableDataset")
        ):
            raise ValueError(
                f'With sharding="none", {self._name} takes its own share by rank, and a remote worker has '
                'no rank. Have it shard by get_worker_info() alone, and pass sharding="worker_info".'
            )
        marks = self._marks_at(place, ranks.index)
        gather = channel.gather if channel else lambda value: [value]
        try:
            starts, pieces, replayed = self._replay(place, task, marks)
        except Exception:
            gather(None)
            raise
        if None in (reports := gather((starts, replayed))):
            raise failed_elsewhere(reports.index(None))
        all_starts, all_replayed = zip(*reports, strict=True)
        if self._workers and self._init_splits(all_starts):
            self._split_by_init = True
            self._workers.restart()
            del pieces
            return self.start(place, seed, ranks, channel)
        first = self._compare(all_starts)
        if ranks.index == 0 and not self._split_by_init:
            self._advise(dealt_to.count * len(starts))
        in_lockstep = channel is not None and uneven != "exact"
        note = None if self._marks is None else self._marks.note
        if note and not in_lockstep:
            pieces = (note(ranks.index, piece.position, piece.mark) or piece for piece in pieces)  # type: ignore[func-returns-value]
        if len(reports) < ranks.count:
            return Pass(pieces, 0)
        state.check_replay(place, first)
        if (longest := max(all_replayed)) < place.position:
            raise ValueError(
                f"This state was saved after {place.position} batches, but the stream ends after {longest}. "
                f"It is from other data; call set_epoch({place.epoch + 1}) to go on with the next epoch."
            )
        if channel and in_lockstep:
            collate = batching.seeded(mix(seed, place.epoch, ranks.index, 1))
            pieces = Lockstep(channel, uneven, batching.size, batching.drop_last, collate, note).run(
                pieces, place, 1
            )
        return Pass(pieces, first)

    def _marks_at(self, place: Place, rank: int) -> dict[int, bytes]:
        """This rank's, by worker. Later marks are of a pass that is over, and are forgotten."""
        if self._marks is None:
            return {}
        found = (
            list(self._marks.at(place.position)) if place.begun and place.epoch == self._marked_epoch else []
        )
        self._marks, self._marked_epoch = Marks(), place.epoch
        for owner, worker, step, mark in found:
            self._marks.note(owner, step, (worker, mark))
        return {worker: mark for owner, worker, _, mark in found if owner == rank}

    def _replay(
        self, place: Place, task: Assignment, marks: dict[int, bytes]
    ) -> tuple[list[ShardStart], Iterator[Piece], int]:
        """Opens the stream and passes over the batches before `place`. Also returns how many there were."""
        self._stream.before_workers(place.epoch, always_reshuffles=place.rules == 1)
        if self._workers:
            starts, pieces = self._workers.start(task, marks)
            return starts, pieces, _skip((piece.error for piece in pieces), place)
        mark, most = pickle.loads(marks[0]) if marks else None, self._options.max_errors
        reader = Reader(self._stream, task, self._batching.size, skips=most > 0, mark=mark)
        runs: Iterator[Any] = _within_budget(reader, Budget(self._name, most)) if most else iter(reader)
        runs = chain(repeat(None, reader.skipped), filter(self._batching.keeps, runs))
        replayed = _skip(runs, place)
        return [reader.start], self._collated(runs, task, place.position), replayed

    def _collated(self, runs: Iterator[Run], task: Assignment, position: int) -> Iterator[Piece]:
        collate = self._batching.seeded(mix(task.seed, task.epoch, task.rank))
        for step, (run, held) in enumerate(marked(runs, task.holds_for), position + 1):
            if isinstance(run, Exception):
                yield Piece(error=run)
            elif held and (packed := try_pack(list(run))):
                yield Piece(packed, loose=True)
            else:
                mark = getattr(run, "mark", None)
                batch, error = attempt(collate, run, step)
                yield Piece(batch, len(run), step, 0, error, mark=mark and (0, pickle.dumps(mark)))

    def _data(self, ranks: Ranks) -> dict[str, int]:
        length = UNKNOWN if self.already_split and ranks.count > 1 else self._length
        return {"order": int(Order.STREAM), "length": length, "already_split": int(self.already_split)}

    def _layout(self, place: Place, ranks: Ranks) -> dict[str, int]:
        workers = self._workers.count if self._workers else 0
        layout = {"ranks": ranks.count, "workers": workers, "batch_size": self._batching.size}
        if place.rules > 1 and ranks.count > 1:
            layout["auto"] = int(self._options.uneven == "auto")
        return layout

    def _advise(self, readers: int) -> None:
        if (copies := readers // self._stream.shards(readers)) > 1:
            say_once(
                f"{self._name} cannot safely be split {readers} ways at its source, "
                f"so each sample is read {copies} times and used once. To read it once, give it more "
                'sources, or pass sharding="worker_info" if it shards itself by get_worker_info().'
            )

    def _init_splits(self, starts_by_rank: Sequence[list[ShardStart]]) -> bool:
        """Whether the worker_init_fn gave each worker a share, and the same on every rank."""
        firsts = {tuple(start.first for start in starts) for starts in starts_by_rank}
        starts = starts_by_rank[0]
        is_copied = not (self._split_by_init or self.already_split) and self._stream.max_shards == 1
        return is_copied and starts[0].init_counted and len(firsts) == 1 and len(set(firsts.pop())) > 1

    def _compare(self, starts_by_rank: Sequence[list[ShardStart]]) -> int:
        """Checks that copies of a shard begin alike, and returns one digest of all shards."""
        firsts: dict[tuple[int, int], int] = {}
        for rank, starts in enumerate(starts_by_rank):
            for start in starts:
                shard = (rank if self.already_split else 0, start.shard)
                unproven = rank and start.opaque and shard in firsts and not self.already_split
                if unproven or firsts.setdefault(shard, start.first) != start.first:
                    how = "shows no value that could be compared" if unproven else "begins with other samples"
                    raise ValueError(
                        f"{self._name} {how} in each process, so they cannot share out one stream. If it "
                        'shards itself by get_worker_info(), pass sharding="worker_info". If each rank has '
                        'its own share already, pass sharding="none". If a worker_init_fn shards it, divide '
                        "by get_worker_info().num_workers there. If it has a random generator of its own, "
                        "give that the same seed everywhere."
                    )
        own = {first for (rank, _), first in firsts.items() if rank == 0}
        if self.already_split and (0, 1) in firsts and len(own) == 1 and own != {0}:
            say_once(
                f'With sharding="none", all workers of {self._name} begin with the same samples, so each '
                "sample may arrive once per worker. Shard by get_worker_info(), or use one worker."
            )
        return (mix(*firsts.values()) >> 33) + 1


def _within_budget(reader: Reader, budget: Budget) -> Iterator[Run]:
    for run in reader:
        yield budget.spend(getattr(run, "bad", ())) or run
    if error := budget.spend(reader.last_bad):
        yield error


def _skip(items: Iterator[Any], place: Place) -> int:
    """Passes over `place.position` items. Only errors that the first run also met are passed over."""
    count = errors = 0
    for item in islice(items, place.position):
        count += 1
        if isinstance(item, Exception) and (errors := errors + 1) > place.errors:
            raise item
    return count
