"""Streams: divided among ranks and workers, checked at their start, and resumed by replay."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from ray_torchsource._core.permutation import mix
from ray_torchsource._loader.lockstep import failed_elsewhere, in_lockstep
from ray_torchsource._loader.ranks import Ranks
from ray_torchsource._loader.readers import Reader, ShardStart, Stream
from ray_torchsource._loader.source import Options, Pass, Source, count_steps, length_of, say_once
from ray_torchsource._loader.state import UNKNOWN, Order, Place, check_replay
from ray_torchsource._loader.workers import Batching, Workers


class StreamedSource(Source):
    """`loader` lends its workers, if it has any."""

    def __init__(
        self, stream: Stream, batching: Batching, options: Options, loader: DataLoader | None
    ) -> None:
        self._stream = stream
        self._batching = batching
        self._options = options
        self._workers = (
            Workers(loader, stream, batching, options.seed)
            if loader is not None and loader.num_workers
            else None
        )
        self._length = length_of(stream.dataset)

    def data(self, ranks: Ranks) -> dict[str, int]:
        split = self._stream.already_split
        length = UNKNOWN if split and ranks.count > 1 else self._length
        return {"order": int(Order.STREAM), "length": length, "already_split": int(split)}

    def layout(self, ranks: Ranks) -> dict[str, int]:
        workers = self._workers.count if self._workers else 0
        return {"ranks": ranks.count, "workers": workers, "batch_size": self._batching.size}

    def steps(self, ranks: Ranks) -> int:
        if ranks.count > 1 and (self._stream.already_split or self._stream.max_shards != 1):
            return UNKNOWN
        size, drop_last = self._batching.size, self._batching.drop_last

        def steps_of(index: int) -> int:
            return count_steps(self._length, Ranks(index, ranks.count), "exact", size, drop_last)

        if self._options.uneven == "exact" or ranks.group is None:
            return steps_of(ranks.index)
        return steps_of(0 if self._options.uneven == "pad" else ranks.count - 1)

    def start(self, place: Place, ranks: Ranks) -> Pass:
        # Ranks with data of their own and no wish for equal steps have nothing to tell each other.
        peers = Ranks() if self._stream.already_split and self._options.uneven == "exact" else ranks
        try:
            unsplit = 0 if peers.group is None else self._stream.unsplit_start(self._options.seed)
            starts, batches, replayed = self._replay(place, ranks)
        except Exception:
            peers.gather(None)
            raise
        reports = peers.gather((starts, replayed, unsplit))
        if None in reports:
            raise failed_elsewhere(reports.index(None))
        all_starts, all_replayed, all_unsplit = zip(*reports, strict=True)
        if all(all_unsplit) and len(set(all_unsplit)) > 1:
            raise ValueError(
                f"{type(self._stream.dataset).__name__} holds other samples on each rank, and "
                'sharding="worker_info" would split it again and lose some. If it shards itself by rank '
                'too, pass sharding="none".'
            )
        first = self._compare(all_starts)
        if len(reports) < ranks.count:
            return Pass(batches, 1, 0)
        check_replay(place, first)
        if (longest := max(all_replayed)) < place.position:
            raise ValueError(
                f"This state was saved after {place.position} batches, but the stream ends after {longest}. "
                f"It is from other data; call set_epoch({place.epoch + 1}) to go on with the next epoch."
            )
        return Pass(in_lockstep(batches, ranks, self._options.uneven), 1, first)

    def _replay(self, place: Place, ranks: Ranks) -> tuple[list[ShardStart], Iterator[Any], int]:
        """Opens the stream and passes over the batches before `place`. Also returns how many there were."""
        dealt_to = Ranks() if self._stream.already_split else ranks
        if ranks.index == 0:
            self._advise(dealt_to.count * (self._workers.count if self._workers else 1))
        self._stream.before_workers(place.epoch)
        if self._workers:
            starts, batches = self._workers.start(place.epoch, ranks.index, dealt_to)
            return starts, batches, _skip(batches, place.position)
        reader = Reader(
            self._stream,
            seed=self._options.seed,
            epoch=place.epoch,
            rank=ranks.index,
            index=dealt_to.index,
            count=dealt_to.count,
            size=self._batching.size,
        )
        runs = filter(self._batching.keeps, reader)
        replayed = _skip(runs, place.position)
        return [reader.start], map(self._batching.collate, runs), replayed

    def _advise(self, readers: int) -> None:
        if (copies := readers // self._stream.shards(readers)) > 1:
            say_once(
                f"{type(self._stream.dataset).__name__} cannot safely be split {readers} ways at its source, "
                f"so each sample is read {copies} times and used once. To read it once, give it more "
                'sources, or pass sharding="worker_info" if it shards itself by get_worker_info().'
            )

    def _compare(self, starts_by_rank: Sequence[list[ShardStart]]) -> int:
        """Checks that copies of a shard begin alike, and returns one digest of all shards."""
        name = type(self._stream.dataset).__name__
        firsts: dict[tuple[int, int], int] = {}
        for rank, starts in enumerate(starts_by_rank):
            for start in starts:
                shard = (rank if self._stream.already_split else 0, start.shard)
                if firsts.setdefault(shard, start.first) != start.first:
                    raise ValueError(
                        f"{name} begins with other samples in each process, so they cannot share out one "
                        'stream. If it shards itself by get_worker_info(), pass sharding="worker_info". If '
                        'it is already split, pass sharding="none". If it has a random generator of its own, '
                        "give that the same seed everywhere."
                    )
        own = {first for (rank, _), first in firsts.items() if rank == 0}
        if self._stream.already_split and (0, 1) in firsts and len(own) == 1 and own != {0}:
            say_once(
                f'With sharding="none", all workers of {name} begin with the same samples, so each sample '
                "may arrive once per worker. Shard by get_worker_info() in __iter__, or use one worker."
            )
        return (mix(*firsts.values()) >> 33) + 1


def _skip(items: Iterator[Any], count: int) -> int:
    return sum(1 for _ in islice(items, count))
