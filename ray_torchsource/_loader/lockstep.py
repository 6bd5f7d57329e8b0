"""Equal step counts for ranks that cannot know how many batches they have."""

import pickle
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, chain, islice, pairwise
from typing import Any, TypeVar

import torch

from ray_torchsource._core.tree import map_leaves
from ray_torchsource._loader.channel import Channel
from ray_torchsource._loader.meeting import failed_elsewhere
from ray_torchsource._loader.source import Piece, attempt, report_uneven
from ray_torchsource._loader.state import Place

T = TypeVar("T")

_EMPTY, _READY, _FAILED = range(3)
# Dropped batches are read only to be counted, and the rest of a stream can be endless.
_MOST_COUNTED = 10


def hold_back(runs: Iterator[T], ranks: int, size: Callable[[T], int]) -> Iterator[tuple[T, bool]]:
    """Marks the last runs of samples. Two samples for each rank can always even out the last steps."""
    waiting: deque[T] = deque()
    total = 0
    for run in runs:
        waiting.append(run)
        total += size(run)
        while total - size(waiting[0]) >= 2 * ranks or (len(waiting) == 1 and not total):
            total -= size(waiting[0])
            yield waiting.popleft(), False
            if not waiting:
                break
    yield from ((run, True) for run in waiting)


@dataclass
class Lockstep:
    """Before each step, the ranks tell each other who still has a batch."""

    channel: Channel
    uneven: str
    size: int
    drop_last: bool
    collate: Callable[[list[Any], int], Any]  # Samples, and their step's number.
    # Hears every rank's mark at each step, so that one rank's state serves all.
    note: Callable[[int, int, Any], None] | None = None
    keeps_whole_batches: bool = False  # Under `drop_last` too, though they do not fill a step.
    has_fillers: bool = True  # False: a rank with no batch for the last step leaves it out.
    # Makes a piece's `indices` from samples that were held back, and gives the samples without them.
    split: Callable[[list[Any]], tuple[list[Any], Any]] = lambda samples: (samples, None)
    # What this rank has to tell the others since the last round, and who hears each rank's news.
    news: Callable[[], Any] = lambda: None
    hear: Callable[[int, Any], None] = lambda rank, news: None

    def run(self, pieces: Iterator[Piece], place: Place, stride: int) -> Iterator[Piece]:
        """Goes on after `place`. `pieces` begin at its position, and each moves that on by `stride`."""
        self._loose: list[Any] = []
        self._pieces = _whole(pieces, self._loose)
        self._repeated = 0
        position, rank = place.position, self.channel.ranks.index
        while True:
            piece = next(self._pieces, None)
            flags, marks = map(list, zip(*self._gather((_flag(piece), piece and piece.mark)), strict=True))
            for other, mark in enumerate(marks if self.note else ()):
                self.note(other, position + stride, mark)  # type: ignore[misc]
            if _EMPTY in flags and (self.uneven != "pad" or set(flags) == {_EMPTY}):
                break
            position += stride
            for settled in self._settle(piece, flags):
                yield settled._replace(position=position)
        if self.uneven == "drop" and piece is not None:
            count = 1 + sum(1 for _ in islice(self._pieces, _MOST_COUNTED))
            amount = f"more than {_MOST_COUNTED}" if count > _MOST_COUNTED else str(count)
            report_uneven("drop", "drops", f"{amount} batch(es) of rank {rank}")
        elif self.uneven == "auto":
            for extra, turn in enumerate(self._handed_over([piece] if piece else []), 1):
                for settled in self._settle(turn, self.channel.gather(_flag(turn))):
                    if extra > place.extra or (settled.error and not place.errors):
                        yield settled._replace(position=position, extra=extra)
        if self._repeated and rank == 0:
            report_uneven(self.uneven, "repeats", f"{self._repeated} batch(es)")

    def _gather(self, value: Any) -> list[Any]:
        values = []
        for rank, (theirs, news) in enumerate(self.channel.gather((value, self.news()))):
            values.append(theirs)
            if news:
                self.hear(rank, news)
        return values

    def _settle(self, piece: Piece | None, flags: list[int]) -> Iterator[Piece]:
        """Any rank's error, and then a batch for every rank, if one has any."""
        rank = self.channel.ranks.index
        if _FAILED in flags:
            yield piece if piece and piece.error else Piece(error=failed_elsewhere(flags.index(_FAILED)))
        if _READY not in flags:
            return
        if not self.has_fillers:
            if piece is not None and piece.error is None:
                yield piece
            return
        if needy := [other for other, flag in enumerate(flags) if flag != _READY]:
            # Borrowing, unlike a second pass, serves a rank with no data and a stream that cannot restart.
            lender = flags.index(_READY)
            self._repeated += len(needy)
            loans = {other: [piece] for other in needy} if rank == lender else {}
            for loan in self._send(loans, [lender] * (rank in needy)):
                piece = loan._replace(repeated=loan.size)
        assert piece is not None
        yield piece

    def _handed_over(self, ready: list[Piece]) -> Iterator[Piece | None]:
        """Ranks that have run out get the others' batches, for as long as those fill a step."""
        count, wanted = self.channel.ranks.count, 1
        while True:
            ready += islice(self._pieces, max(wanted - len(ready), 0))
            reports = self._gather((len(ready), len(ready) < wanted, len(self._loose)))
            have, ended, loose = map(list, zip(*reports, strict=True))
            if sum(have) >= count:
                ready = self._moved(ready, have, [1] * count)
                yield ready.pop(0)
            elif all(ended) and self.drop_last and sum(loose):
                ready += self._whole_batches(loose)
            elif all(ended):
                break
            else:
                left = sum(n for n, done in zip(have, ended, strict=True) if done)
                wanted = max(wanted, -(-(count - left) // ended.count(False)))
        if not self.drop_last:
            yield from self._last_steps(ready, have, loose)
        elif sum(have) and self.keeps_whole_batches:
            ready = self._moved(ready, have, [int(rank < sum(have)) for rank in range(count)])
            yield ready[0] if ready else None
        elif sum(have) and self.channel.ranks.index == 0:
            report_uneven("auto", "with drop_last drops", f"{sum(have)} batch(es)")

    def _whole_batches(self, loose: list[int]) -> list[Piece]:
        """Under `drop_last`: rank 0 makes as many batches as all ranks' last samples fill."""
        samples = self._moved(self._loose[:], loose, [sum(loose)] + [0] * (len(loose) - 1))
        self._loose.clear()
        starts = range(0, len(samples) - self.size + 1, self.size)
        return [self._collated(samples[start : start + self.size], start) for start in starts]

    def _collated(self, samples: list[Any], number: int) -> Piece:
        """One batch of samples that were held back. `number` decides its seed."""
        taken, indices = self.split(samples)
        batch, error = attempt(self.collate, taken, number)
        return Piece(batch, len(samples), error=error, indices=indices)

    def _last_steps(self, ready: list[Piece], have: list[int], loose: list[int]) -> Iterator[Piece | None]:
        """Spreads the samples that were held back over the places that whole batches leave free."""
        count, rank, size, samples = len(have), self.channel.ranks.index, self.size, self._loose
        own_steps = {whole - -n // size for whole, n in zip(have, loose, strict=True)}
        if len(own_steps) == 1:
            sizes = [min(size, len(samples) - start) for start in range(0, len(samples), size)]
        else:
            steps = -(-(sum(have) - -sum(loose) // size) // count)
            # Ranks keep a whole batch of their own where they can.
            takers = sorted(range(count), key=lambda other: not have[other])[: sum(have)]
            whole = [int(other in takers) for other in range(count)]
            ready = self._moved(ready, have, whole)
            bounds = [0, *accumulate(steps - n for n in whole)]
            cuts = [-(-sum(loose) * slot // max(bounds[-1], 1)) for slot in range(bounds[-1] + 1)]
            samples = self._moved(samples, loose, [cuts[b] - cuts[a] for a, b in pairwise(bounds)])
            sizes = [b - a for a, b in pairwise(cuts[bounds[rank] : bounds[rank + 1] + 1])]
        yield from ready
        rest = iter(samples)
        for number, length in enumerate(sizes):
            if length:
                yield self._collated(list(islice(rest, length)), number)
            else:
                yield None

    def _moved(self, items: list[T], have: list[int], want: list[int]) -> list[T]:
        """Gives each rank at least what it wants, from the ends of the others' surpluses."""
        rank = self.channel.ranks.index
        spare = chain.from_iterable([other] * (have[other] - want[other]) for other in range(len(have)))
        gaps = chain.from_iterable([other] * (want[other] - have[other]) for other in range(len(have)))
        if not (moves := list(zip(spare, gaps, strict=False))):
            return items
        receivers = [receiver for sender, receiver in moves if sender == rank]
        kept = len(items) - len(receivers)
        parcels: dict[int, list[T]] = {}
        for receiver, item in zip(receivers, items[kept:], strict=True):
            parcels.setdefault(receiver, []).append(item)
        senders = sorted({sender for sender, receiver in moves if receiver == rank})
        return items[:kept] + self._send(parcels, senders)

    def _send(self, parcels: dict[int, list[Any]], senders: list[int]) -> list[Any]:
        packed = {receiver: try_pack(items) or b"" for receiver, items in parcels.items()}
        if not all(fine := self.channel.gather(all(packed.values()))):
            raise TypeError(
                f"Rank {fine.index(False)} has a batch for a rank that has run out, but it cannot be "
                'pickled. Make the batches picklable, or pass uneven="exact" or uneven="drop".'
            )
        return [item for data in self.channel.exchange(packed, senders) for item in pickle.loads(data)]


def _whole(pieces: Iterator[Piece], loose: list[Any]) -> Iterator[Piece]:
    """The batches and errors. Samples that were held back go to `loose`."""
    for piece in pieces:
        if piece.loose:
            loose += pickle.loads(piece.batch)
        else:
            yield piece


def _flag(piece: Piece | None) -> int:
    return _EMPTY if piece is None else _READY if piece.error is None else _FAILED


def try_pack(samples: Any) -> bytes | None:
    """Pickles `samples`, if that is possible. A tensor view would otherwise bring all its storage along."""
    try:
        return pickle.dumps(cloned(samples), protocol=pickle.HIGHEST_PROTOCOL)
    except (TypeError, AttributeError, pickle.PicklingError):
        return None


def cloned(batch: Any) -> Any:
    return map_leaves(lambda leaf: leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf, batch)
