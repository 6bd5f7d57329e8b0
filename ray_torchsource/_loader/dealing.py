"""Dealing an order out to W ranks, step by step: by sample, in runs of a batch's size, or by batch.

After every step, the ranks together have had exactly the positions below some number. That number is the
saved position, which is why a run can resume on other ranks.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ray_torchsource._loader.orders import Order, Sampled
from ray_torchsource._loader.ranks import Ranks
from ray_torchsource._loader.source import report_uneven


class Step(NamedTuple):
    """`tickets` tell apart the places where a sampler gives one index. `position` is the one after it."""

    indices: Any
    tickets: Sequence[int]
    position: int
    repeated: int = 0


def deal_samples(
    order: Order, start: int, ranks: Ranks, uneven: str, size: int, drop_last: bool
) -> Iterator[Step]:
    """Position p belongs to rank p mod W."""
    count, stride = ranks.count, ranks.count * size
    while (left := order.reach(start, start + stride + count) - start) > 0:
        taken = moved = stride
        if left < stride:
            taken = _evened(left, ranks, uneven, drop_last, "sample(s)")
        elif uneven == "auto" and stride < left < stride + count and size > 1 and not drop_last:
            # The last step would leave some ranks empty, so it gets half of this one.
            taken = moved = count * ((size + 1) // 2)
        positions = range(start + (ranks.index - start) % count, start + taken, count)
        if len(positions) >= (size if drop_last else 1):
            yield Step(order.at(positions), positions, start + moved, int(positions[-1] >= start + left))
        start += moved


def deal_runs(
    order: Order, start: int, ranks: Ranks, uneven: str, size: int, drop_last: bool
) -> Iterator[Step]:
    """Each rank gets `size` positions in a row, so its batches are those of a plain DataLoader.

    A sampler may have grouped its indices, as by length. So the last batches are cut, and never merged.
    """
    count, stride = ranks.count, ranks.count * size
    while (left := order.reach(start, start + stride + count) - start) > 0:
        is_cut = uneven == "auto" and not drop_last and left != stride and left < stride + count
        if is_cut or left < stride:
            runs = [range(at, min(at + size, start + left)) for at in range(start, start + left, size)]
            batches = [(order.at(run), run) for run in runs]
            if is_cut and (groups := _groups_of(batches, count)):
                for group in groups:
                    yield Step(*_cut(group, count)[ranks.index], group[-1][1].stop)
                return
            if left < stride:
                yield from _last_run(order, range(start, start + left), ranks, uneven, size, drop_last)
                return
        run = range(start + ranks.index * size, start + (ranks.index + 1) * size)
        start += stride
        yield Step(order.at(run), run, start)


def _last_run(
    order: Order, left: range, ranks: Ranks, uneven: str, size: int, drop_last: bool
) -> Iterator[Step]:
    """This rank's part of a step that `left` does not fill."""
    after = left.start + ranks.count * size
    if uneven in ("exact", "fill"):
        whole = left[: len(left) // size * size] if drop_last else left
        if run := whole[ranks.index * size :][:size]:
            yield Step(order.at(run), run, after)
        elif whole and uneven == "fill":
            yield Step(order.at(run := whole[:size]), run, after, len(run))
        return
    each = _evened(len(left), ranks, uneven, drop_last, "sample(s)") // ranks.count
    run = range(left.start + ranks.index * each, left.start + (ranks.index + 1) * each)
    if each >= (size if drop_last else 1):
        yield Step(order.at(run), run, after, min(each, max(0, run.stop - left.stop)))


def deal_batches(order: Sampled, start: int, ranks: Ranks, uneven: str) -> Iterator[Step]:
    """A batch sampler's batches stay whole, but for the last few under "auto". They are never merged."""
    count = ranks.count
    while (left := order.reach(start, start + 2 * count) - start) > 0:
        offset = (ranks.index - start) % count
        if uneven == "auto" and left % count and (groups := _last_groups(order, start, left, count)):
            for group in groups:
                start += len(group)
                yield Step(*_cut(group, count)[ranks.index], start)
            return
        if offset < (count if left >= count else _evened(left, ranks, uneven, False, "batch(es)")):
            [batch] = order.at(range(start + offset, start + offset + 1))
            batch = batch if hasattr(batch, "__len__") else list(batch)
            yield Step(batch, _tickets(start + offset, batch), start + count, len(batch) * (offset >= left))
        start += count


def _evened(left: int, ranks: Ranks, uneven: str, drop_last: bool, unit: str) -> int:
    """How many positions the last step takes, when `left` remain."""
    odd = left % ranks.count
    if not odd or uneven == "exact" or (uneven == "auto" and left > ranks.count and not drop_last):
        return left
    drops = uneven == "drop" or (uneven == "auto" and drop_last)
    if ranks.index == 0 and ranks.reports and not (uneven == "auto" and drop_last):
        report_uneven(
            uneven, *(("drops", f"{odd} {unit}") if drops else ("repeats", f"{ranks.count - odd} {unit}"))
        )
    return left - odd if drops else left - odd + ranks.count


_Batch = tuple[list[Any], range]


def _tickets(position: int, batch: Sequence[Any]) -> range:
    return range(position << 24, (position << 24) + len(batch))


def _last_groups(order: Sampled, start: int, left: int, count: int) -> list[list[_Batch]]:
    lists = map(list, order.at(range(start, start + left)))
    return _groups_of([(batch, _tickets(at, batch)) for at, batch in enumerate(lists, start)], count)


def _groups_of(batches: list[_Batch], count: int) -> list[list[_Batch]]:
    """Parts the last batches into one or two steps that each have a sample for every rank, if it can."""
    left = len(batches)
    ways = (
        [[batches]]
        if left <= count
        else [[batches[:n], batches[n:]] for n in range(count, left - count - 1, -1)]
    )
    return next((way for way in ways if all(sum(len(b) for b, _ in group) >= count for group in way)), [])


def _cut(batches: list[_Batch], count: int) -> list[_Batch]:
    """Halves the largest batch until there are `count`."""
    batches = list(batches)
    while len(batches) < count:
        at = max(range(len(batches)), key=lambda n: len(batches[n][0]))
        indices, tickets = batches[at]
        half = (len(indices) + 1) // 2
        batches[at : at + 1] = (indices[:half], tickets[:half]), (indices[half:], tickets[half:])
    return batches
