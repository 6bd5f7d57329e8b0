"""How a rank joins the others: it follows their deal, or stores the first."""

import logging
from collections.abc import Callable
from dataclasses import replace

from ray_torchsource._store.lock import FolderError
from ray_torchsource._store.shared_folder import SharedFolder
from ray_torchsource._store.shares import Deal, deal_names, deals_in, done_reports, files_of_ranks

logger = logging.getLogger(__name__)


def has_same_data(one: Deal, other: Deal) -> bool:
    pairs = zip(one.probes, other.probes, strict=False)
    has_same_probes = all(ours == theirs or 0 in (ours, theirs) for ours, theirs in pairs)
    return one.data == other.data and one.limit == other.limit and has_same_probes


class Joiner:
    """Sets one rank against the record and the deals that the folder has by now.

    Args:
        folder: This rank's.
        own: The deal that this rank would make.
        check_record: Raises unless the job agrees with `folder.record`, and notes the job there.
        probe: Fetches the deal's probes again.
    """

    def __init__(
        self,
        folder: SharedFolder,
        own: Deal,
        check_record: Callable[[], None],
        probe: Callable[[], list[int]],
    ) -> None:
        self._folder = folder
        self._check_record = check_record
        self._probe = probe
        self._names: set[str] = set()  # The folder's files at the last try.
        self.own = own

    def join(self) -> Deal:
        """Ranks that have nothing to write join side by side."""
        deal = None
        while deal is None:
            with self._folder.turn_to_read():
                deal = self._try_to_join(may_write=False)
            if deal is None:
                with self._folder.turn_to_write(self._has_no_new_deal) as has_turn:
                    deal = self._try_to_join(may_write=True) if has_turn else None
        return deal

    def _has_no_new_deal(self) -> bool:
        return set(deal_names(self._folder.place.listing())) <= self._names

    def _try_to_join(self, *, may_write: bool) -> Deal | None:
        self._names = set(self._folder.place.listing())
        if deal := self._deal_to_follow(self._names, may_write=may_write):
            self._folder.follow(deal, self._names)
        return deal

    def _deal_to_follow(self, names: set[str], *, may_write: bool) -> Deal | None:
        """None if this rank has to write first."""
        folder = self._folder
        deals = deals_in(folder.place, names)
        if not len(folder.finished) and not self._takes_the_record(deals, names):
            if not may_write:
                return None
            self._delete(deals, names)
            deals = []
            folder.forget_record()
            self._check_record()
            folder.store_first_record()

        if others := self._of_other_data(deals):
            self._refuse_if_current(others)
            if not may_write:
                return None
            self._warn_of_lost_reports(others, names)
            self._delete(others, names)

        deals = [deal for deal in deals if has_same_data(deal, self.own)]
        if fitting := list(filter(self._fits, deals)):
            return min(fitting, key=lambda deal: sum(deal.left or ()))  # The latest.
        if not may_write:
            return None
        is_update = any(deal.is_update for deal in [self.own, *deals, *others])
        deal = replace(self.own, is_update=is_update)
        folder.lease.publish(deal.stage(folder.place, folder.schema), deal.name)
        return deal

    def _fits(self, deal: Deal) -> bool:
        """A launch that knows itself starts all its ranks, so it can divide what is left anew.

        Any other rank may be the only one that is started again, and has to keep its share.
        """
        own = self.own
        has_same_shape = deal.ranks == own.ranks and len(deal.owners) == len(own.owners)
        return has_same_shape and own.launch in (None, deal.launch)

    def _takes_the_record(self, deals: list[Deal], names: set[str]) -> bool:
        """For a folder that had no rows. A record that differs gives way, unless rows or ranks rely on it."""
        folder = self._folder
        try:
            folder.adopt_record(names)
            self._check_record()
        except FolderError:
            if folder.has_new_parts(names) or folder.is_followed(deals):
                raise
            return False
        return folder.is_bound

    def _of_other_data(self, deals: list[Deal]) -> list[Deal]:
        """A trial with a limit may still be under way on one rank as another begins the whole job."""
        comparable = [deal for deal in deals if deal.limit == self.own.limit]
        if any(deal.data == self.own.data and not has_same_data(deal, self.own) for deal in comparable):
            # A sample that is another at each fetch shows nothing.
            pairs = zip(self.own.probes, self._probe(), strict=True)
            self.own = replace(self.own, probes=[first if first == again else 0 for first, again in pairs])
        return [deal for deal in comparable if not has_same_data(deal, self.own)]

    def _refuse_if_current(self, others: list[Deal]) -> None:
        launch = self.own.launch
        is_same_launch = launch is not None and any(deal.launch == launch for deal in others)
        if is_same_launch or self._folder.is_followed(others):
            raise FolderError(
                f"The ranks' datasets differ: {self._folder.rank} has other samples, another order, other "
                f"stamps or another seed than the ranks before it in {self._folder.place.path}. Give every "
                "rank the whole dataset, and sort what comes from os.listdir, glob or a set. If each machine "
                "has its own copy of the files, with other times, pass stamp=. If the samples differ only by "
                "rounding, pass verify=False."
            )

    def _warn_of_lost_reports(self, others: list[Deal], names: set[str]) -> None:
        if not self._folder.was_complete and any(done_reports(deal, names) for deal in others):
            logger.warning(
                "The data is not what earlier ranks had, so it is divided anew. Their rows are kept where "
                "they are still right, but every rank has to run on this data to complete the folder."
            )

    def _delete(self, deals: list[Deal], names: set[str]) -> None:
        for deal in deals:
            for name in files_of_ranks(names, deal):
                self._folder.place.delete(name)
