"""The folder as one of several ranks sees it.

A rank only adds parts. What it would drop or restamp goes into its report, and the rank that completes the
folder does that. The record is the one file that all ranks change, so they take turns at it.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from ray_torchsource._columns.schema import common_schema
from ray_torchsource._columns.types import RECORD
from ray_torchsource._core.launchers import Rank
from ray_torchsource._core.storage import StrPath
from ray_torchsource._store.finished import Part, parts_among
from ray_torchsource._store.folder import Folder, Submit, in_use, writable
from ray_torchsource._store.keys import Indices
from ray_torchsource._store.lock import EVERY_ROLE, JOB, STORAGE, FolderError, Lease
from ray_torchsource._store.place import Place
from ray_torchsource._store.record import Record
from ray_torchsource._store.shares import Deal, Finding, Findings, Report, report_name, reports_on
from ray_torchsource._store.stamps import no_stamps

# The roles that ranks claim.
_RANK = "rank-"
_FOLLOWING = "follows-"  # A deal.
_COMPLETING = "completes"
_WRITING = "writes"  # The record, or a deal.
_READING = "reads"  # Those, to see whether it may join.


class SharedFolder(Folder):
    """`names_at_start` are the folder's files when this rank opened it."""

    is_shared = True
    place: Place
    lease: Lease

    def __init__(self, call: str, lease: Lease, rank: Rank) -> None:
        super().__init__(call, lease)
        self.rank = rank
        self.deal: Deal | None = None
        self.names_at_start: set[str] = set()
        self._empty_parts: list[str] = []
        self._base = Record(call)  # This rank's record, when it last agreed with the stored one.
        self._noted: tuple[Any, Any] = None, []
        self._has_others_record = False

    @property
    def is_bound(self) -> bool:
        return super().is_bound or self._has_others_record

    @property
    def current_rows(self) -> int:
        """Those that this rank knows of, without the ones that are replaced."""
        replaced = np.unique(np.concatenate(self._dropped))
        return self.rows - int(self.finished.row_counts(replaced).sum())

    def open(self) -> None:
        role = f"{_RANK}{self.rank.index}-of-{self.rank.count}"
        rival = self.lease.claim(role, rivals={JOB, _COMPLETING, role}, waits_for={_COMPLETING})
        if rival == JOB:
            raise in_use(self.place)
        if rival is not None:
            raise FolderError(
                f"Another process is writing to {self.place.path} as {self.rank}. Give each process its own "
                "RANK, as torchrun and srun do, or wait until that one has ended."
            )
        self.names_at_start = set(self.place.listing())  # First, so that their reports' parts are loaded.
        self.read()

    def read(self) -> None:
        """Takes in the parts and the record as they are now."""
        self.load(overwrite=False)
        self._empty_parts = self._overwritten
        self._overwritten = []
        self.files_of_ranks = []
        self._base = copy.deepcopy(self.record)

    def refusal(self, cause: str, fix: str = "") -> FolderError:
        anew = "ame a new folder, or delete this one before the ranks start."
        return FolderError(
            f"{self.place.path} {cause}. " + (f"{fix} Otherwise n{anew}" if fix else f"N{anew}")
        )

    def turn_to_read(self) -> contextlib.AbstractContextManager[bool]:
        """While it lasts, no rank changes the record or a deal. Any number of ranks share it."""
        return self._turn(_READING, {_WRITING}, lambda: True)

    def turn_to_write(self, is_needed: Callable[[], bool]) -> contextlib.AbstractContextManager[bool]:
        """Gives whether this rank has it. Many want to write the same, so each waits only while it must."""
        return self._turn(_WRITING, {_WRITING, _READING}, is_needed)

    @contextlib.contextmanager
    def _turn(self, role: str, rivals: set[str], is_needed: Callable[[], bool]) -> Iterator[bool]:
        with STORAGE:
            has_turn = self.lease.wait_for(role, rivals, is_needed)
            try:
                yield has_turn
            finally:
                if has_turn:
                    self.lease.release(role)

    def has_new_parts(self, names: set[str]) -> bool:
        return not set(parts_among(names)) <= set(self._empty_parts)

    def adopt_record(self, names: set[str]) -> None:
        """For a folder that had no rows: takes the record that another rank has stored since, if any."""
        self.forget_record()
        if RECORD in names:
            stored = Record.read(self.place)
            self._has_others_record = True
            if stored.call != self.record.call:
                raise self.refusal(f"was written by {stored.call}, not by {self.record.call}")
            self.record = replace(stored, failed=[], progress=None)
            self._base = copy.deepcopy(self.record)

    def forget_record(self) -> None:
        self.record = Record(self.record.call)
        self._has_others_record = False

    def store_first_record(self) -> None:
        """In a turn that writes. It does nothing where the folder has a record that holds."""
        if not self.is_bound:
            self.lease.publish(self.record.stage(self.place, self.schema), RECORD)
            self._base = copy.deepcopy(self.record)

    def is_followed(self, deals: list[Deal]) -> bool:
        """Whether a rank is alive that follows one of these deals."""
        return self.lease.is_in_use({_FOLLOWING + deal.id for deal in deals})

    def follow(self, deal: Deal, names: set[str]) -> None:
        """In a turn. What this rank has reported before is void, since it does its share again."""
        self.deal = deal
        self.lease.announce(_FOLLOWING + deal.id)
        for file in reports_on(deal, names):
            if file.rank == self.rank.index:
                self.place.delete(file.name)

    def agree(self, field: str, value: Any) -> Any:
        with STORAGE:
            stored = getattr(self.record, field)
            if stored is None:
                stored = getattr(Record.read(self.place), field)
            if stored is None:
                stored = getattr(self._merge({field: value}, is_first=True), field)
            setattr(self.record, field, stored)
            setattr(self._base, field, stored)
            return stored

    def save_record(self) -> None:
        """Progress and failures are this rank's own, so they go into its report."""
        with STORAGE:
            self._begin_change()
            self._store_record()
            note = self.record.progress, self.record.failed
            if note != self._noted and self.record.progress != self._base.progress:
                self._noted = copy.deepcopy(note)
                self._report(Report(progress=self.record.progress, failed=self.record.failed), is_done=False)

    def _store_record(self) -> None:
        """Stores the fields that this rank has changed, and leaves the others as other ranks have them."""
        assert self.deal is not None
        own = vars(self.record)
        changes = {name: value for name, value in own.items() if value != getattr(self._base, name)}
        for name in "progress", "failed":
            changes.pop(name, None)
        if not self.deal.has_earlier_rows:  # Then all rows are from these ranks, and none is in doubt.
            changes.pop("unchecked_from", None)
        if changes or self._saved is None or self._saved[1] != self.schema:
            self._merge(changes)
            self._base = replace(self._base, **copy.deepcopy(changes))
            self._saved = self._base, self.schema

    def _merge(self, changes: dict[str, Any], *, is_first: bool = False) -> Record:
        """Returns the record that is stored now. It raises if the ranks' columns have no common types.

        With `is_first`, a field that has a value keeps it.
        """
        record = self.record
        wider = self.schema

        def differs() -> bool:
            nonlocal record, wider
            stored, schema = Record.read_with_schema(self.place)
            is_taken = is_first and any(getattr(stored, name) is not None for name in changes)
            record = stored if is_taken else _with_changes(stored, changes)
            wider = common_schema([schema, self.schema])
            return record != stored or wider != schema

        with self.turn_to_write(differs) as has_turn:
            if has_turn and differs():
                self.lease.publish(record.stage(self.place, wider), RECORD)
        return record

    def _widen(self, schema: pa.Schema, submit: Submit) -> None:
        self._check_fit(schema, submit)
        self.schema = schema

    def settle(self, submit: Submit) -> None:
        """Other ranks count on the parts as they are."""

    def _restore_record(self) -> None:
        """Other ranks may have added rows, so the folder stays unfinished."""

    def clear_marker(self) -> None:
        """For a rank that knows that the folder is out of date, even if it adds nothing itself."""
        with STORAGE:
            self._begin_change()

    def findings(self, current: Indices, outdated: Indices, added: list[Part]) -> dict[str, Findings]:
        """For a report on these finished samples, on the parts that were added, and on new stamps."""
        finished = self.finished
        parts: dict[str, Findings] = {}

        def of(part: Part) -> Findings:
            if part.name not in parts:
                parts[part.name] = Findings(np.zeros(part.samples, np.uint8), no_stamps(0))
            return parts[part.name]

        for finding, numbers in (Finding.CURRENT, current), (Finding.OUTDATED, outdated):
            for part, _, samples in finished.by_part(numbers):
                of(part).found[samples] = finding
        for part in added:
            of(part).found[:] = Finding.CURRENT
        if self._restamped:
            numbers, stamps = map(np.concatenate, zip(*self._restamped, strict=True))
            for part, chosen, samples in finished.by_part(numbers):
                parts[part.name] = of(part)._replace(stamps=no_stamps(part.samples))
                parts[part.name].stamps[samples] = stamps[chosen]
        return parts

    def hand_in(self, report: Report) -> None:
        """Says that this rank's share is done, and gives up its claims."""
        assert self.deal is not None
        with STORAGE:
            if not self._is_changed:  # How a killed job would go on is no reason to write.
                self.record.resumable_length = self._base.resumable_length
            self._store_record()
            self._report(report, is_done=True)
            self.place.delete(report_name(self.deal, self.rank.index, self.lease.writer, is_done=False))
            self.lease.release()
            self._record_file = b""  # Its parts now count for others, so none is taken back.

    def _report(self, report: Report, *, is_done: bool) -> None:
        assert self.deal is not None
        name = report_name(self.deal, self.rank.index, self.lease.writer, is_done=is_done)
        self.lease.publish(report.stage(self.place, self.schema), name)

    def claim_to_complete(self) -> bool:
        """Takes the folder for this rank alone. False while another writer lives, which will try later."""
        return self.lease.claim(_COMPLETING, rivals=EVERY_ROLE) is None


def _with_changes(stored: Record, changes: dict[str, Any]) -> Record:
    """Of two ranks' values, the more cautious holds."""
    record = replace(stored, **changes)
    record.tolerance = max(record.tolerance, stored.tolerance)
    if record.unchecked_from is not None and stored.unchecked_from is not None:
        record.unchecked_from = min(record.unchecked_from, stored.unchecked_from)
    return record


def opened_by_a_rank(out: StrPath, call: str, rank: Rank) -> contextlib.AbstractContextManager[SharedFolder]:
    """The folder at `out`, which only other ranks may write to meanwhile."""

    def open_shared(lease: Lease) -> SharedFolder:
        folder = SharedFolder(call, lease, rank)
        folder.open()
        return folder

    return writable(out, open_shared)
