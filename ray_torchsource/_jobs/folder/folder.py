"""The folder of a running job. Only this process changes what readers see, one whole file at a time.

The parts themselves are the progress: a key is finished once a part holds it. So a commit is one rename,
and a job can be killed between any two steps.
"""

import contextlib
import copy
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ray_torchsource._columns.types import RECORD
from ray_torchsource._core.storage import StrPath, locate, redact
from ray_torchsource._jobs.folder.lock import LOCK, STORAGE, FolderError, locked
from ray_torchsource._jobs.folder.place import STAGED, Place, stamps_in
from ray_torchsource._jobs.folder.record import Record
from ray_torchsource._jobs.keys import Digests, Finished, Indices, KeySet, Stamps, digests_of, no_digests
from ray_torchsource._jobs.pieces import KEY, common_schema, conformed

SUCCESS = "_SUCCESS"
PART = re.compile(r"part-(\d{6,})\.parquet")
_THREADS = 8
Submit = Callable[..., Future[Any]]  # Runs a function where the rows may be.


@dataclass
class Part:
    name: str
    rows: int
    schema: pa.Schema


class Folder:
    """Without a `place`, the rows stay in `tables`."""

    def __init__(self, place: Place | None, call: str, check_lock: Callable[[], None] = lambda: None) -> None:
        self.place, self.record, self._check_lock = place, Record(call), check_lock
        self.parts: list[Part] = []
        self.tables: list[pa.Table] = []
        self.schema = pa.schema([])
        self.finished = Finished(KeySet(no_digests()), np.empty(0, np.uint32))
        self.outdated: list[Indices] = []  # The places of earlier rows that have to go.
        self._earlier: list[Part] = []
        self._doomed: list[str] = []
        self._saved: tuple[Record, pa.Schema] | None = None
        self._was: tuple[Record, bool] | None = None
        self._is_changed = False

    def load(self, *, overwrite: bool) -> None:
        assert self.place is not None
        names = [name for name in self.place.listing() if not name.startswith((LOCK, STAGED))]
        parts = sorted(filter(PART.fullmatch, names), key=_number)
        foreign = [name for name in names if name not in parts and not name.startswith((".", "_"))]
        foreign = [n for n in foreign if n.endswith(".parquet")] if RECORD in names else foreign + parts
        if foreign:
            raise FolderError(
                f"{self.place.path} already exists and holds {min(foreign)}, which no job with a record "
                "wrote. It is never overwritten or added to. Name a new folder."
            )
        if overwrite or not parts:
            self._doomed = parts
            return
        call, self.record = self.record.call, Record.read(self.place)
        if self.record.call != call:
            raise self.refusal(f"was written by {self.record.call}, not by {call}")
        with ThreadPoolExecutor(_THREADS) as threads:
            self._earlier, digests, stamps = map(list, zip(*threads.map(self._read_keys, parts), strict=True))
        self.parts, self.schema = list(self._earlier), common_schema(part.schema for part in self._earlier)
        every = np.concatenate(digests) if KEY in self._named else digests_of(pa.array(np.arange(self.rows)))
        del digests
        self.finished = Finished(KeySet(every), np.concatenate(stamps))
        self.outdated, self._was = (
            [self.finished.keys.repeats],
            (copy.deepcopy(self.record), SUCCESS in names),
        )

    @property
    def _named(self) -> list[str]:
        return [] if self.record.call == "write_parquet" else [KEY]

    def _read_keys(self, name: str) -> tuple[Part, Digests, Stamps]:
        assert self.place is not None
        with self.place.open(name) as file:
            part, stamps = (
                Part(name, file.metadata.num_rows, file.schema_arrow.remove_metadata()),
                stamps_in(file),
            )
            keys = file.read([KEY], use_threads=False)[KEY].combine_chunks() if self._named else pa.nulls(0)
        return part, digests_of(keys), np.zeros(part.rows, np.uint32) if stamps is None else stamps

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)

    def refusal(self, cause: str) -> FolderError:
        where = self.place.path if self.place else "The result"
        return FolderError(f"{where} {cause}. Pass overwrite=True to replace its rows, or name a new folder.")

    def row_at(self, place: int) -> pa.Table:
        """One of the rows that were there before this run."""
        assert self.place is not None
        ((part, (row,)),) = self._by_part(np.array([place]))
        with STORAGE, self.place.open(part.name) as file:
            starts = np.cumsum(
                [0, *(file.metadata.row_group(n).num_rows for n in range(file.num_row_groups))]
            )
            group = int(np.searchsorted(starts, row, side="right")) - 1
            return file.read_row_group(group).take([row - starts[group]])

    def add(self, staged: str | pa.Table, rows: int, schema: pa.Schema, submit: Submit) -> None:
        self.schema = common_schema([self.schema, schema])
        name = f"part-{max((_number(part.name) for part in self.parts[-1:]), default=-1) + 1:06d}.parquet"
        if self.place is None:
            self.tables.append(staged)
        else:
            # Earlier parts go first: they may not fit the wider schema, and then nothing has been added.
            self._rewrite({}, submit)
            if not schema.equals(self.schema):
                staged = submit(self.place.restage, staged, self.schema, np.empty(0, np.int64)).result()
            self._publish(staged, name)
        self.parts.append(Part(name, rows, self.schema))

    def save_record(self) -> None:
        if self.place is not None and (self.record, self.schema) != self._saved:
            with STORAGE:
                self._begin_change()
                self.record.write(self.place, self.schema)
            self._saved = copy.deepcopy(self.record), self.schema

    def settle(self, submit: Submit) -> None:
        """Drops the outdated rows, and gives all parts one schema. Places are void afterwards."""
        places, self.outdated = np.unique(np.concatenate([np.empty(0, np.int64), *self.outdated])), []
        if self.place is not None and (len(places) or self._is_changed):
            self._rewrite({part.name: rows for part, rows in self._by_part(places)}, submit)

    def finish(self, submit: Submit) -> None:
        if self.place is None:
            self.tables = [conformed(table, self.schema) for table in self.tables]
            return
        is_complete = self._was == (self.record, True) and not any(map(len, self.outdated))
        if not self._is_changed and is_complete:
            return
        if not self.parts:  # Readers want one file.
            nothing = pa.table({KEY: pa.nulls(0)})
            self.add(self.place.stage(nothing), 0, nothing.schema, submit)
        self._begin_change()
        self.settle(submit)
        self.save_record()
        self.clear_staged()
        self._check_lock()
        self.place.touch(SUCCESS)

    def take_back(self) -> None:
        """Removes this run's parts, once they have proved to be another model's."""
        if self.place is None or self._was is None or not self._is_changed:
            return
        with STORAGE:
            while len(self.parts) > len(self._earlier):
                self.place.delete(self.parts.pop().name)
            (self.record, was_complete), self.outdated = self._was, []
            self.schema = common_schema(part.schema for part in self.parts)
            self.save_record()
            if was_complete:
                self.place.touch(SUCCESS)

    def clear_staged(self) -> None:
        for name in self.place.listing() if self.place else ():
            if self.place and name.startswith(STAGED):
                self.place.delete(name)

    def _begin_change(self) -> None:
        assert self.place is not None
        self._check_lock()
        if not self._is_changed:
            self.place.delete(SUCCESS)
            self._is_changed = True
        while self._doomed:
            self.place.delete(self._doomed.pop())

    def _publish(self, staged: str, name: str) -> None:
        assert self.place is not None
        self.save_record()
        with STORAGE:
            self._begin_change()
            self.place.publish(staged, name)

    def _rewrite(self, without: dict[str, Indices], submit: Submit) -> None:
        assert self.place is not None
        for part in [p for p in self.parts if p.name in without or not p.schema.equals(self.schema)]:
            rows = without.get(part.name, np.empty(0, np.int64))
            if len(rows) == part.rows and len(self.parts) > 1:
                self._begin_change()
                self.place.delete(part.name)
                self.parts.remove(part)
                continue
            self._publish(submit(self.place.restage, part.name, self.schema, rows).result(), part.name)
            part.rows, part.schema = part.rows - len(rows), self.schema

    def _by_part(self, places: Indices) -> Iterator[tuple[Part, Indices]]:
        """`places` are sorted."""
        start = 0
        for part in list(self._earlier):
            first, last = np.searchsorted(places, [start, start + part.rows])
            if first < last:
                yield part, places[first:last] - start
            start += part.rows


def _number(name: str) -> int:
    return int(name[5:-8])


@contextlib.contextmanager
def opened(out: StrPath | None, call: str, *, overwrite: bool) -> Iterator[Folder]:
    if out is None:
        yield Folder(None, call)
        return
    with contextlib.ExitStack() as stack:
        try:
            place = Place(*locate(out))
            if place.is_local and not os.path.isdir(place.path):
                os.makedirs(place.path, exist_ok=True)
                stack.callback(_remove_if_empty, place.path)
            elif place.filesystem.get_file_info(place.path).is_file:
                raise FileExistsError("it is a file")
            check_lock = stack.enter_context(locked(place))
        except FolderError:
            raise
        except (OSError, ValueError) as error:
            raise FolderError(f"{redact(os.fspath(out))} cannot be written: {redact(str(error))}") from None
        folder = Folder(place, call, check_lock)
        folder.load(overwrite=overwrite)
        try:
            yield folder
        except BaseException:
            with contextlib.suppress(OSError, FolderError):
                check_lock()
                folder.clear_staged()
            raise


def _remove_if_empty(path: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(path)
