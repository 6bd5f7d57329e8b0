"""What the readers of a stream report during one pass, beside their batches."""

from collections.abc import Iterable
from typing import Any

from ray_torchsource._loader.agreement import Agreement, Proof
from ray_torchsource._loader.channel import Channel
from ray_torchsource._loader.meeting import PATIENCE_SECONDS
from ray_torchsource._loader.streams.plain import ranks_differ, readers_are_copies
from ray_torchsource._loader.streams.reader import End
from ray_torchsource._reading.budget import ErrorBudget

_DIFFERENCE = "difference"


class Reports:
    """Checks them on one rank. In lockstep, the ranks pass on what they find, and so all raise together."""

    def __init__(
        self, name: str, rank: int, max_errors: int, board: Channel | None, *, are_copies: bool
    ) -> None:
        """`are_copies` says that each worker reads what the same worker of every other rank does."""
        self._name = name
        self._rank = rank
        self._are_copies = are_copies
        self._budget = ErrorBudget(max_errors, "This rank")
        self._agreement = Agreement(board, self._difference)
        self._news: list[Any] = []
        self._totals: dict[int, tuple[int, int]] = {}
        self._has_proofs = False
        self._proofs: list[Proof] = []
        self.is_in_lockstep = False
        # A rank that is not in lockstep may take a first batch on its own, so that one leaves no trace.
        self.is_at_first_batch = False
        # What each (rank, worker) carries into the next pass, once it has ended.
        self.carried: dict[tuple[int, int], Any] = {}

    def take(self, bad: Iterable[Any], proofs: Iterable[Proof]) -> Exception | None:
        """Gives the error for one bad sample too many."""
        self._proofs += proofs
        if self._proofs and not self.is_at_first_batch:
            self._has_proofs = True
            try:
                self._agreement.show(self._proofs)
            except ValueError:
                self._tell(_DIFFERENCE)
        return self._budget.spend(bad, self._name)

    def ended(self, worker: int, end: End) -> None:
        if end.total or end.carried:
            self._tell((worker, end.total, end.carried))

    def finish(self) -> None:
        """After a pass that was not in lockstep."""
        self.take((), ())
        if self._has_proofs:
            self._agreement.show([], is_all=True)
            self._agreement.finish(PATIENCE_SECONDS)

    def news(self) -> list[Any]:
        news, self._news = self._news, []
        return news

    def hear(self, rank: int, news: list[Any]) -> None:
        for item in news:
            if item == _DIFFERENCE:
                raise self._difference()
            worker, total, carried = item
            self.carried[rank, worker] = carried
            reader = 0 if self._are_copies else rank, worker
            if total and self._totals.setdefault(total, reader) != reader:
                raise readers_are_copies(self._name)

    def _tell(self, item: Any) -> None:
        if self.is_in_lockstep:
            self._news.append(item)
        else:
            self.hear(self._rank, [item])

    def _difference(self) -> ValueError:
        return ranks_differ(self._name, "gives other samples in one process than in another")
