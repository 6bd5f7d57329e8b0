"""The folder of a running job. What readers see changes one whole file at a time.

The parts themselves are the progress: a key is finished once a part holds it. So a commit is the arrival
of one file, and a job can be killed between any two steps. Of two parts with one key, the later counts.
"""

import contextlib
import copy
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from ray_torchsource._columns.schema import always_fits, common_schema, conformed
from ray_torchsource._columns.types import LIMITED, RECORD
from ray_torchsource._core.storage import STAGED, StrPath, locate, redact
from ray_torchsource._store.entries import Entries
from ray_torchsource._store.finished import Finished, Part, part_name, part_number, parts_among
from ray_torchsource._store.keys import KEY, Indices, key_array
from ray_torchsource._store.lock import EVERY_ROLE, JOB, LOCK, STORAGE, FolderError, Lease, leased
from ray_torchsource._store.place import Edit, Place
from ray_torchsource._store.record import Record
from ray_torchsource._store.shares import files_of_ranks
from ray_torchsource._store.stamps import Stamps, no_stamps

SUCCESS = "_SUCCESS"
Submit = Callable[..., Future[Any]]  # Runs a function where the rows may be.
F = TypeVar("F", bound="Folder")


class Folder:
    """Without a `lease` it has no `place`, and the rows stay in `tables`.

    Earlier runs' parts are left alone until `settle`, so that `take_back` can undo a run that is refused.
    """

    is_shared = False  # With other ranks.

    def __init__(self, call: str, lease: Lease | None = None) -> None:
        self.lease = lease
        self.place = None if lease is None else lease.place
        self.record = Record(call)
        self.tables: list[pa.Table] = []
        self.marker: str | None = None  # `SUCCESS` or `LIMITED`, from the last run that came to its end.
        self.files_of_ranks: list[str] = []  # They are deleted once this run makes them void.
        self._overwritten: list[str] = []  # They are deleted when the first new file is ready.
        self._saved: tuple[Record, pa.Schema] | None = None
        self._record_file = b""
        self._is_changed = False
        self._read_parts([])

    @property
    def has_key_column(self) -> bool:
        return self.record.call != "write_parquet"

    @property
    def is_bound(self) -> bool:
        """Whether a job has to agree with the record."""
        return len(self.finished) > 0

    @property
    def was_complete(self) -> bool:
        """Whether the run before this one came to its end, or to its limit."""
        return self.marker is not None

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    @property
    def samples(self) -> int:
        """As many as its rows, unless they were expanded."""
        return sum(part.samples for part in self.parts)

    @property
    def next_part_number(self) -> int:
        return part_number(self.parts[-1].name) + 1 if self.parts else 0

    def load(self, *, overwrite: bool) -> None:
        assert self.place is not None
        names = [name for name in self.place.listing() if not name.startswith((LOCK, STAGED))]
        parts = parts_among(names)
        self._check_is_ours(names, parts)
        self.files_of_ranks = files_of_ranks(names)
        if overwrite or not parts:
            self._overwritten = parts
            return
        call = self.record.call
        self.record = Record.read(self.place)
        if self.record.call != call:
            raise self.refusal(f"was written by {self.record.call}, not by {call}")
        self._read_parts(parts)
        if not self.samples:  # Nothing is left that new rows would have to agree with.
            self.record = Record(call)
            self._overwritten = parts
            self._read_parts([])
            return
        self.marker = marker_among(names)
        self._record_file = self.place.read_bytes(RECORD)
        self._saved = copy.deepcopy(self.record), self.schema

    def reload(self, submit: Submit) -> None:
        """Makes this run's rows finished ones, for a job that has to look at its data once more."""
        self.settle(submit)
        self._read_parts([part.name for part in self.parts])
        self._record_file = b""

    def _read_parts(self, names: list[str]) -> None:
        self.finished = Finished(self.place, names, has_key_column=self.has_key_column)
        self.parts = list(self.finished.parts)
        self.schema = common_schema(part.schema for part in self.parts if part.samples)
        self._dropped = [self.finished.keys.repeats]
        self._restamped: list[tuple[Indices, Stamps]] = []

    def _check_is_ours(self, names: list[str], parts: list[str]) -> None:
        assert self.place is not None
        foreign = [name for name in set(names) - set(parts) if not name.startswith((".", "_"))]
        foreign = [n for n in foreign if n.endswith(".parquet")] if RECORD in names else foreign + parts
        if foreign:
            raise FolderError(
                f"{self.place.path} already exists and holds {min(foreign)}, which no job with a record "
                "wrote. It is never overwritten or added to. Name a new folder."
            )

    def refusal(self, cause: str, fix: str = "") -> FolderError:
        """`fix` is a sentence with a better way out than starting anew."""
        where = self.place.path if self.place else "The result"
        anew = "overwrite=True to replace its rows, or name a new folder."
        return FolderError(f"{where} {cause}. " + (f"{fix} Otherwise pass {anew}" if fix else f"Pass {anew}"))

    def agree(self, field: str, value: Any) -> Any:
        """Sets a field of the record, unless it has a value. Returns the one that holds for all writers."""
        if getattr(self.record, field) is None:
            setattr(self.record, field, value)
        return getattr(self.record, field)

    def drop_only(self, numbers: Indices) -> None:
        """As `drop`, for a caller that chooses itself among the rows with one key."""
        self._dropped = [numbers]

    def drop(self, numbers: Indices) -> None:
        """These finished samples go at the next `settle`."""
        self._dropped.append(numbers)

    def restamp(self, numbers: Indices, stamps: Stamps) -> None:
        """These finished samples get other stamps at the next `settle`."""
        if len(numbers):
            self._restamped.append((numbers, stamps))

    def add(self, staged: str | pa.Table, entries: Entries, schema: pa.Schema, submit: Submit) -> None:
        """Commits a staged part. If the rows that are there do not fit its types, nothing is added."""
        wider = common_schema([self.schema, schema])
        name = part_name(self.next_part_number, "0" if self.place is None else self.place.writer)
        if self.place is None:
            self.tables = [conformed(table, wider) for table in (*self.tables, staged)]
            self.schema = wider
        else:
            if not schema.equals(wider):
                staged = submit(self.place.restage, staged, wider, Edit()).result()
            if not wider.equals(self.schema):
                self._widen(wider, submit)
            self._publish(staged, name)
        self.parts.append(Part(name, len(entries), entries.rows, wider))

    def _widen(self, schema: pa.Schema, submit: Submit) -> None:
        self._check_fit(schema, submit)
        self.schema = schema
        for part in self.own_parts():
            self._rewrite(part, Edit(), submit)

    def _check_fit(self, schema: pa.Schema, submit: Submit) -> None:
        assert self.place is not None
        for part in self.parts:
            wanted = [schema.field(name) for name in part.schema.names if part.samples]
            doubtful = [f for f in wanted if not _always_fits(part.schema.field(f.name).type, f.type)]
            if doubtful:
                submit(self.place.check_fit, part.name, pa.schema(doubtful)).result()

    def own_parts(self) -> list[Part]:
        """Those that were added since the folder was read."""
        earlier = {part.name for part in self.finished.parts}
        return [part for part in self.parts if part.name not in earlier]

    def save_record(self) -> None:
        if self.place is not None and (self.record, self.schema) != self._saved:
            with STORAGE:
                self._begin_change()
                self._store_record()

    def _store_record(self) -> None:
        assert self.lease is not None
        if (self.record, self.schema) != self._saved:
            self.lease.publish(self.record.stage(self.lease.place, self.schema), RECORD)
            self._saved = copy.deepcopy(self.record), self.schema

    def settle(self, submit: Submit) -> None:
        """Drops and restamps rows, and gives all parts one schema. Numbers are void afterwards."""
        edits = self._edits()
        self._dropped, self._restamped = [], []
        if self.place is not None and (edits or self._is_changed):
            self._record_file = b""
            for part in list(self.parts):
                is_spare = not part.samples and len(self.parts) > 1
                if is_spare or part.name in edits or not part.schema.equals(self.schema):
                    self._rewrite(part, edits[part.name], submit)

    def _edits(self) -> dict[str, Edit]:
        """By the part's name."""
        edits: dict[str, Edit] = defaultdict(Edit)
        if self._dropped:
            numbers = np.unique(np.concatenate(self._dropped))
            counts = self.finished.row_counts(numbers)
            for part, chosen, samples in self.finished.by_part(numbers):
                edits[part.name] = Edit(dropped=samples, dropped_rows=int(counts[chosen].sum()))
        if self._restamped:
            numbers, stamps = map(np.concatenate, zip(*self._restamped, strict=True))
            for part, chosen, rows in self.finished.by_part(numbers):
                edits[part.name] = replace(edits[part.name], restamped=rows, stamps=stamps[chosen])
        return edits

    def finish(self, last: Record, submit: Submit, marker: str) -> None:
        """Marks the run as ended, with `last` as its record. If nothing changes, no file is touched."""
        is_marked = self.marker in (SUCCESS, marker)
        if is_marked and not self._is_changed and not self._edits() and self._is_saved(last):
            self._delete_files_of_ranks()
            return
        if self.place is None:
            self.marker = marker
            return
        if not self.parts:  # Readers want one file.
            self.add(*self._stage_empty_part(), submit)
        self._begin_change()
        self.settle(submit)
        self.record = last
        self.save_record()
        self.clear_staged()
        self._mark(marker)
        self.marker = marker

    def _stage_empty_part(self) -> tuple[str, Entries, pa.Schema]:
        assert self.place is not None
        nothing = pa.table({KEY: pa.nulls(0)})
        keys = None if self.has_key_column else key_array([])
        entries = Entries.unbatched(keys, no_stamps(0), np.empty(0, np.int64))
        return self.place.stage(nothing, entries.as_notes()), entries, nothing.schema

    def _mark(self, marker: str) -> None:
        assert self.lease is not None
        self.lease.publish(self.lease.place.stage_bytes(b""), marker)

    def _delete_part(self, name: str) -> None:
        """It empties the part first, which a job that has lost the folder cannot, though it could delete."""
        assert self.lease is not None
        self.lease.publish(self._stage_empty_part()[0], name)
        self.lease.place.delete(name)

    def _delete_files_of_ranks(self) -> None:
        while self.place is not None and self.files_of_ranks:
            self.place.delete(self.files_of_ranks.pop(0))

    def _is_saved(self, record: Record) -> bool:
        """But for how a killed job would go on, which is no reason to write to a complete folder."""
        if self._saved is None:
            return False
        saved, schema = self._saved
        return schema == self.schema and saved == replace(record, resumable_length=saved.resumable_length)

    def take_back(self) -> None:
        """Leaves the folder as this run found it, once the run is refused."""
        self._dropped, self._restamped = [], []
        if self.place is None or not (self._is_changed and self._record_file):
            return
        with STORAGE:
            for part in reversed(self.own_parts()):
                self._delete_part(part.name)
                self.parts.remove(part)
            self._restore_record()
        self._is_changed = False

    def _restore_record(self) -> None:
        assert self.lease is not None
        self.lease.publish(self.lease.place.stage_bytes(self._record_file), RECORD)
        if self.marker is not None:
            self._mark(self.marker)

    def drop_unchecked_parts(self) -> None:
        """Removes what stopped runs have added before anything showed that it was made as the other rows."""
        first = self.record.unchecked_from
        if self.place is None or first is None:
            return
        for part in self.finished.parts:
            if part_number(part.name) >= first:
                self._delete_part(part.name)

    def clear_staged(self) -> None:
        if self.lease is not None:
            self.lease.clear_staged()

    def _begin_change(self) -> None:
        assert self.lease is not None
        if self._is_changed:
            return
        # The record comes first where it stays, since it tells a later run that this one was an update.
        if self._saved is not None and self.record != self._saved[0]:
            self._store_record()
        self.lease.check()
        self.lease.place.delete(SUCCESS)
        self.lease.place.delete(LIMITED)
        self._is_changed = True
        self._delete_files_of_ranks()
        while self._overwritten:
            self._delete_part(self._overwritten.pop())

    def _publish(self, staged: str, name: str) -> None:
        assert self.lease is not None
        self.save_record()
        with STORAGE:
            self._begin_change()
            self.lease.publish(staged, name)

    def _rewrite(self, part: Part, edit: Edit, submit: Submit) -> None:
        assert self.place is not None
        if len(edit.dropped) == part.samples and len(self.parts) > 1:
            self._begin_change()
            self._delete_part(part.name)
            self.parts.remove(part)
            return
        self._publish(submit(self.place.restage, part.name, self.schema, edit).result(), part.name)
        part.samples -= len(edit.dropped)
        part.rows -= edit.dropped_rows
        part.schema = self.schema


def marker_among(names: Collection[str]) -> str | None:
    """The file which says that the last run came to an end, if there is one."""
    return next((marker for marker in (SUCCESS, LIMITED) if marker in names), None)


def _always_fits(kind: pa.DataType, target: pa.DataType) -> bool:
    # Floats become text only if all are NaN.
    is_missing_text = pa.types.is_floating(kind) and not pa.types.is_floating(target)
    return always_fits(kind, target) and not is_missing_text


@contextlib.contextmanager
def opened(out: StrPath | None, call: str, *, overwrite: bool) -> Iterator[Folder]:
    """The folder at `out`, locked for one job."""
    if out is None:
        yield Folder(call)
        return

    def open_alone(lease: Lease) -> Folder:
        if lease.claim(JOB, rivals=EVERY_ROLE) is not None:
            raise in_use(lease.place)
        folder = Folder(call, lease)
        folder.load(overwrite=overwrite)
        return folder

    with writable(out, open_alone) as folder:
        yield folder


def in_use(place: Place) -> FolderError:
    return FolderError(
        f"Another job is writing to {place.path}. Wait until it has ended, or name another folder. For "
        'several processes to share one job, as under torchrun or SLURM, pass engine="ranks" in each.'
    )


@contextlib.contextmanager
def writable(out: StrPath, open_folder: Callable[[Lease], F]) -> Iterator[F]:
    """The folder that `open_folder` makes from a lease on `out`."""
    with contextlib.ExitStack() as stack:
        try:
            place = Place(*locate(out))
            if place.is_local and not os.path.isdir(place.path):
                os.makedirs(place.path, exist_ok=True)
                stack.callback(_remove_if_empty, place.path)
            elif place.filesystem.get_file_info(place.path).is_file:
                raise FileExistsError("it is a file")
            lease = stack.enter_context(leased(place))
            lease.beat()
        except (OSError, ValueError) as error:
            raise FolderError(f"{redact(os.fspath(out))} cannot be written: {redact(str(error))}") from None
        folder = open_folder(lease)
        try:
            yield folder
        except BaseException:
            with contextlib.suppress(OSError, FolderError):
                folder.clear_staged()
            raise


def _remove_if_empty(path: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(path)
