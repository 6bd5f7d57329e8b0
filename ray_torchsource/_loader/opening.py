"""Opening a pass on this rank, together with the other ranks."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import torch
from torch.distributed import ProcessGroup

from ray_torchsource._loader import launcher
from ray_torchsource._loader.lockstep import cloned
from ray_torchsource._loader.meeting import Meetings, Offer, compare_terms
from ray_torchsource._loader.passes import Progress, Step, on_device
from ray_torchsource._loader.ranks import Ranks, find_ranks
from ray_torchsource._loader.seeds import Seed
from ray_torchsource._loader.source import Channels, Options, Pass, Source
from ray_torchsource._loader.state import Place


class Opener:
    """Makes one loader's passes. Before each epoch, the ranks meet to compare what they hold."""

    def __init__(self, options: Options, seed: Seed, group: ProcessGroup | None) -> None:
        self._options = options
        self._seed = seed
        self._group = group
        self._meetings: Meetings | None = None
        # A pass in lockstep of which only the first batch was taken, that batch, and the rest.
        self._peeked: tuple[Progress, Step, Iterator[Step]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_meetings": None, "_peeked": None}

    def ranks(self) -> Ranks:
        """Looked up each time: a launcher may start its processes after the loader was made."""
        return find_ranks(self._group)

    def own_seed(self, source: Source, *, advance: bool = False) -> int:
        ranks = self.ranks()
        is_cut_off = ranks.count > 1 and (ranks.group is None or not source.is_shared(ranks))
        is_compared = launcher.has_board(ranks) and source.is_shared(ranks)
        return self._seed.own(is_cut_off=is_cut_off, is_compared=is_compared, advance=advance)

    def has_peeked(self, progress: Progress) -> bool:
        return self._peeked is not None and self._peeked[0] is progress

    def forget_peek(self) -> None:
        self._peeked = None

    def steps(
        self,
        progress: Progress,
        device: str | torch.device | None,
        *,
        is_a_peek: bool = False,
        is_inner: bool = False,
        continues: Progress | None = None,
        when_open: Callable[[], None] = lambda: None,
        free_source: Callable[[Place], Source] | None = None,
    ) -> Iterator[Step]:
        """The steps from the start of `progress` on. It `continues` a pass that `has_peeked`.

        A peek waits only a moment for the other ranks, and one inside another pass not at all.
        """
        ranks, source = self.ranks(), progress.source
        meetings = None if is_a_peek and is_inner else self._meetings_among(ranks, source, progress)
        in_lockstep = meetings is not None and source.needs_lockstep(ranks)
        has_board = False
        check_later = None
        if continues is not None and self._peeked:
            # The other ranks may be in the very pass that this one peeked at.
            (_, again, rest), self._peeked = self._peeked, None
            steps: Iterator[Step] = (step._replace(progress=progress) for step in chain([again], rest))
        else:
            if ranks.count > 1 and ranks.group is None:
                opened, check_later = self._open_without_group(progress, ranks)
            else:
                opened, is_alone = self._open(progress, ranks, meetings, is_a_peek=is_a_peek)
                has_board = meetings is not None and not (is_alone or in_lockstep)
                in_lockstep &= not is_alone
            steps = on_device((Step(piece, progress, opened.first) for piece in opened.pieces), device)
        try:
            for step in steps:
                when_open()
                if in_lockstep and not is_inner and step.piece.error is None:
                    copy = step._replace(piece=step.piece._replace(batch=cloned(step.piece.batch)))
                    self._peeked = progress, copy, steps
                peeked = self._peeked
                yield step
                if self._peeked is not peeked and in_lockstep and not is_inner and free_source:
                    # It was taken for a peek, and a later pass has gone on with it. So it is opened again.
                    progress.source = free_source(progress.start)
                    steps = islice(self.steps(progress, device, is_inner=True), 1, None)
                    is_inner = True
                break
            else:
                when_open()
        except GeneratorExit:
            if meetings and has_board:
                meetings.give_back_board(progress.start.epoch)
            if meetings and not is_inner and meetings.withdraw():
                progress.has_met = False
            raise
        if not is_inner:
            self._peeked = None
        self._finish(meetings, progress)
        if check_later is not None:
            check_later()
        yield from steps

    def _open_without_group(self, progress: Progress, ranks: Ranks) -> tuple[Pass, Callable[[], None] | None]:
        """Also gives a check for after the first batch, since a script may peek before it has a group."""
        place, source = progress.start, progress.source
        seed = self.own_seed(source)
        if not (launcher.has_board(ranks) and source.is_shared(ranks)):
            opened = source.start(place, seed, ranks, Channels())
            return opened, self._seed.check_without_group if opened.follows_seed else None
        board = launcher.LauncherBoard(ranks, f"{source.order.name}/{place.epoch}")
        own = replace(self._offer(progress, ranks, seed, None, in_lockstep=False), lead=None)
        opened = source.start(place, seed, ranks, Channels(board=board))

        def compare() -> None:
            offers = [board.first_offer(own)] * max(ranks.index, 1) + [own]
            if not opened.follows_seed:
                offers = [replace(offer, terms=offer.terms | {"seed": 0}) for offer in offers]
            source.compare([offer.contents for offer in offers])
            compare_terms(offers)

        return opened, compare

    def _open(
        self, progress: Progress, ranks: Ranks, meetings: Meetings | None, *, is_a_peek: bool
    ) -> tuple[Pass, bool]:
        """Also says whether this rank is alone in the pass."""
        place, source = progress.start, progress.source
        seed = self.own_seed(source, advance=not (place.begun or progress.has_drawn))
        progress.has_drawn = True
        in_lockstep = meetings is not None and source.needs_lockstep(ranks)
        if meetings and (in_lockstep or not progress.has_met):
            self._finish(meetings, progress)
            offer = meetings.begin(
                lambda rank_0s: self._offer(progress, ranks, seed, rank_0s, in_lockstep=in_lockstep),
                lambda offers: source.compare([offer.contents for offer in offers]),
                may_stay_alone=is_a_peek,
            )
            if offer is None:
                meetings = None
            else:
                seed = self._seed.value = offer.seed
                progress.has_met = True
                self._finish(meetings, progress, patient=in_lockstep)
        if meetings is None:
            return source.start(place, seed, ranks, Channels()), True
        if in_lockstep:
            channels = Channels(meetings.channel.branch(), meetings.channel.branch())
        else:
            channels = Channels(board=meetings.board(place.epoch))
        return source.start(place, seed, ranks, channels), False

    def _offer(
        self, progress: Progress, ranks: Ranks, seed: int, rank_0s: Offer | None, *, in_lockstep: bool
    ) -> Offer:
        place, source, options = progress.start, progress.source, self._options
        lead = None
        if rank_0s is None:
            lead = source.lead(place)
        elif not rank_0s.failed:
            source.follow(place, rank_0s.lead)
            if options.seed is None and not place.begun:
                seed = rank_0s.seed
        terms, contents = source.describe(place, seed, ranks)
        terms |= {
            "epoch": place.epoch,
            "uneven": options.uneven,
            "sharding": options.sharding,
            "mode": options.mode,
        }
        if in_lockstep or options.uneven != "exact":
            terms["position"] = place.position + place.extra
        return Offer(seed, terms if source.already_split else {"seed": seed} | terms, contents, lead=lead)

    def _finish(self, meetings: Meetings | None, progress: Progress, *, patient: bool = True) -> None:
        try:
            if meetings:
                meetings.finish(patient=patient)
        except Exception:
            progress.has_met = False
            raise

    def _meetings_among(self, ranks: Ranks, source: Source, progress: Progress) -> Meetings | None:
        if ranks.group is None or not source.is_shared(ranks):
            return None
        if self._meetings is None or self._meetings.ranks != ranks:
            self._meetings = Meetings(ranks, source.order.name)
            progress.has_met = False
        return self._meetings
