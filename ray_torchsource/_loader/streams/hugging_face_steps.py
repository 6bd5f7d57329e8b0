"""Steps of ours that go into the graph of a Hugging Face stream. Each row travels as (key, row)."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from datasets.iterable_dataset import _BaseExamplesIterable

from ray_torchsource._loader.streams.dealer import Dealer, Prover
from ray_torchsource._reading.sameness.sample_digests import digest


class _Step(_BaseExamplesIterable):
    """A step with the columns of its input. It is a reader's share already, and is split no further."""

    def __init__(self, ex_iterable: Any) -> None:
        super().__init__()
        self.ex_iterable = ex_iterable

    @property
    def is_typed(self) -> bool:
        return self.ex_iterable.is_typed

    @property
    def features(self) -> Any:
        return self.ex_iterable.features

    @property
    def num_shards(self) -> int:
        return 1

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> "_Step":
        return self

    def _init_state_dict(self) -> dict[str, Any]:
        self._state_dict = {"examples_iterable": self.ex_iterable._init_state_dict(), "rows": 0, "items": 0}
        return self._state_dict


class Whole(_BaseExamplesIterable):
    """A reader's share. In a worker, the dataset splits its last step again, and here finds nothing to split.

    The share is kept under a name that the dataset does not walk, or it would give each worker other seeds.
    """

    def __init__(self, share: Any, workers: int) -> None:
        super().__init__()
        self._share = share
        self._workers = workers

    @property
    def iter_arrow(self) -> Any:
        return self._share.iter_arrow

    @property
    def is_typed(self) -> bool:
        return self._share.is_typed

    @property
    def features(self) -> Any:
        return self._share.features

    @property
    def num_shards(self) -> int:
        return self._workers

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> "Whole":
        return self

    def _init_state_dict(self) -> Any:
        self._state_dict = self._share._init_state_dict()
        return self._state_dict

    def __iter__(self) -> Iterator[Any]:
        return iter(self._share)

    def _iter_arrow(self) -> Iterator[Any]:
        return self._share.iter_arrow()


class Nothing(_Step):
    """Stands where a reader has no share of a step."""

    @property
    def iter_arrow(self) -> Any:
        return self._iter_arrow if self.ex_iterable.iter_arrow else None

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def _iter_arrow(self) -> Iterator[Any]:
        return iter(())


class Dealt(_Step):
    """The rows that `dealer` keeps. With `by_row`, its prover gets a digest for each row of a table."""

    def __init__(self, ex_iterable: Any, dealer: Dealer, *, by_row: bool = False) -> None:
        super().__init__(ex_iterable)
        self._dealer = dealer
        self._by_row = by_row

    def __deepcopy__(self, memo: dict[int, Any]) -> "Dealt":
        """A stream is copied to resume it, and the copy must show its proofs to the same reader."""
        return Dealt(copy.deepcopy(self.ex_iterable, memo), self._dealer, by_row=self._by_row)

    @property
    def iter_arrow(self) -> Any:
        return self._iter_arrow if self.ex_iterable.iter_arrow else None

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return self._dealer.apart(self._kept_rows())

    def _iter_arrow(self) -> Iterator[tuple[Any, pa.Table]]:
        return self._dealer.apart(self._kept_tables())

    def _kept_rows(self) -> Iterator[tuple[Any, Any]]:
        state = self._state_dict or {"rows": 0}
        for key, row in self._dealer.proven(self.ex_iterable, state["rows"], lambda pair: digest(pair[1])):
            state["rows"] += 1
            if self._dealer.keeps(state["rows"] - 1):
                yield key, row

    def _kept_tables(self) -> Iterator[tuple[Any, pa.Table]]:
        state = self._state_dict or {"rows": 0, "items": 0}
        tables = (pair for pair in self.ex_iterable.iter_arrow() if len(pair[1]))
        for key, table in self._dealer.proven(tables, state["items"], _table_digest):
            if self._by_row:
                self._dealer.prover.repeat_last(len(table) - 1)
            kept = np.flatnonzero(self._dealer.keeps(np.arange(len(table)) + state["rows"]))
            state["rows"] += len(table)
            state["items"] += 1
            if len(kept):
                is_one_run = kept[-1] - kept[0] + 1 == len(kept)
                yield key, table.slice(kept[0], len(kept)) if is_one_run else table.take(kept)


class Digests(deque[int]):
    """In place of a `Prover`: the digest of each row that has been read, and not yet passed on."""

    def begin(self, position: int = 0) -> None:
        self.clear()

    def add(self, item: int) -> None:
        self.append(item)

    def repeat_last(self, times: int) -> None:
        self.extend([self[-1]] * times)

    def end(self) -> None:
        pass


class _Slot(NamedTuple):
    """A row, or None for another reader's, with the digest of what it was made from."""

    row: Any
    digest: int


class Blanked(_Step):
    """Its input has only the rows that `dealer` keeps. This puts blanks where the others were."""

    def __init__(self, ex_iterable: Any, dealer: Dealer) -> None:
        super().__init__(ex_iterable)
        self._dealer = dealer

    def __iter__(self) -> Iterator[tuple[Any, _Slot]]:
        return self._slots(self.ex_iterable)

    def _iter_arrow(self) -> Iterator[tuple[Any, _Slot]]:
        """For an input whose tables have one row each."""
        return self._slots(self.ex_iterable.iter_arrow())

    def _slots(self, rows: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Any, _Slot]]:
        digests, position = self._dealer.prover, 0
        for kept, (key, row) in enumerate(rows):
            for _ in range(position, self._dealer.position_of(kept)):
                yield key, _Slot(None, digests.popleft())
            position = self._dealer.position_of(kept) + 1
            yield key, _Slot(row, digests.popleft())
        while digests:
            yield "blank", _Slot(None, digests.popleft())


class Interleaved(_Step):
    """The rows that an `interleave_datasets` step picks from its inputs, in its order.

    The step itself hands each row over from a thread, which costs far more than a blank should.
    """

    def __init__(self, step: Any) -> None:
        super().__init__(step)
        self._branches = step.ex_iterables

    def __iter__(self) -> Iterator[Any]:
        return self._picked(iter)

    def _iter_arrow(self) -> Iterator[Any]:
        return self._picked(lambda branch: branch._iter_arrow())

    def _picked(self, rows_of: Callable[[Any], Iterator[Any]]) -> Iterator[Any]:
        """A branch has ended once its last row is picked, so each is read one row ahead."""
        strategy = self.ex_iterable.stopping_strategy
        is_over = any if strategy == "first_exhausted" else all
        ahead: list[Iterator[tuple[Any, Any]] | None] = [None] * len(self._branches)
        has_ended = [False] * len(self._branches)
        for number in self.ex_iterable._get_indices_iterator():
            if is_over(has_ended):
                return
            if has_ended[number] and strategy == "all_exhausted_without_replacement":
                continue
            if (pairs := ahead[number]) is None:
                self._branches[number]._init_state_dict()
                pairs = ahead[number] = pairwise(chain(rows_of(self._branches[number]), [None]))
            row, following = next(pairs, (None, None))
            if following is None:
                has_ended[number] = True
                ahead[number] = None
            if row is not None:
                yield row


class WithoutBlanks(_Step):
    """Leaves the blanks out, and proves that all readers had their rows and blanks in the same places."""

    def __init__(self, ex_iterable: Any, prover: Prover, *, has_tables: bool) -> None:
        super().__init__(ex_iterable)
        self._prover = prover
        self._has_tables = has_tables

    @property
    def iter_arrow(self) -> Any:
        return self._iter_arrow if self._has_tables else None

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return self._own(self.ex_iterable)

    def _iter_arrow(self) -> Iterator[tuple[Any, pa.Table]]:
        return self._own(self.ex_iterable._iter_arrow())

    def _own(self, slots: Iterable[tuple[Any, _Slot]]) -> Iterator[tuple[Any, Any]]:
        self._prover.begin()
        for key, slot in slots:
            self._prover.add(slot.digest)
            if slot.row is not None:
                yield key, slot.row
        self._prover.end()


def _table_digest(pair: tuple[Any, pa.Table]) -> int:
    return digest([batch.serialize().to_pybytes() for batch in pair[1].to_batches()])
