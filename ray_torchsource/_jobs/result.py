"""What a whole job returns."""

import html
import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import pyarrow as pa

from ray_torchsource._core.report import LABELS, Report, make_report
from ray_torchsource._core.storage import StrPath, redact
from ray_torchsource._core.timing import Totals
from ray_torchsource._store.keys import Key
from ray_torchsource._store.place import Place
from ray_torchsource._store.status import Status, read_rows

if TYPE_CHECKING:
    import pandas as pd

_SHOWN_FAILURES = 10
_NO_TIMINGS = {"": "A folder keeps no timings. They are in the result that the job's own call returns."}


@dataclass(frozen=True, repr=False)
class Result:
    """What `predict`, `export` and `write_parquet` return.

    Args:
        out: The folder, without any credentials. None if the rows are in memory.
        rows: All rows that it holds now.
        new_rows: Those that this call added or replaced.
        gone_rows: Those whose key is no longer in the data. They stay, unless `prune=True`.
        failed: The reason for each sample that this call skipped, by its key.
        files: The Parquet parts.
        seconds: How long the call took.
        pruned_rows: The rows that `prune=True` removed.
        notes: What the summary says about how the finished rows were compared.
        complete: Whether the folder has `_SUCCESS`: a job has been through all of the data. Among ranks,
            it is true only for the one that has completed the folder.
    """

    out: str | None
    rows: int
    new_rows: int
    gone_rows: int
    failed: dict[Key, str]
    files: int
    seconds: float
    pruned_rows: int = 0
    notes: tuple[str, ...] = ()
    complete: bool = True

    @classmethod
    def from_folder(cls, out: StrPath) -> "Result":
        """What a job's folder holds now, even while the job runs. It takes no lock and changes nothing.

        `new_rows` and `seconds` are those of the last run that added rows, or 0 where it left no note.

        Args:
            out: The folder or URI that the job was given.
        """
        status = Status.of(out)
        progress = status.progress
        result = cls(
            out=redact(os.fspath(out)),
            rows=status.rows,
            new_rows=min(progress.new_rows, status.rows) if progress else 0,
            gone_rows=0,
            failed=status.failed,
            files=status.files,
            seconds=progress.seconds if progress else 0.0,
            complete=status.complete,
        )
        report = replace(make_report(Totals(), Totals(), []), advice_by_phase=_NO_TIMINGS)
        return result._holding(report, status.place)

    def _holding(self, report: Report, rows: Place | list[pa.Table]) -> "Result":
        vars(self).update(_report=report, _rows=rows)
        return self

    def report(self) -> Report:
        """The seconds in each phase, the bottleneck, and what to do about it."""
        return vars(self)["_report"]

    def to_arrow(self) -> pa.Table:
        """All rows, as they are stored: tensors are nested lists."""
        rows = vars(self)["_rows"]
        tables = read_rows(rows) if isinstance(rows, Place) else rows
        return pa.concat_tables(tables) if tables else pa.table({})

    def to_pandas(self) -> "pd.DataFrame":
        """All rows, with each tensor as a NumPy array of its own shape."""
        import pandas as pd

        table = self.to_arrow()
        return pd.DataFrame({name: _series(table[name]) for name in table.column_names})

    def __repr__(self) -> str:
        counts = ", ".join(f"{count:,} {name}" for name, count in self._counts().items())
        where = f"in {self.out}" if self.out else "in memory"
        if not self.complete:
            where += ", not complete"
        return f"Result({self.rows:,} rows {where}: {counts}; {self.seconds:,.1f} s)"

    def _counts(self) -> dict[str, int]:
        counts = {"new": self.new_rows, "kept": self.rows - self.new_rows, "failed": len(self.failed)}
        rare = {"of the kept no longer in the data": self.gone_rows, "pruned": self.pruned_rows}
        return counts | {name: count for name, count in rare.items() if count}

    def _summary(self) -> str:
        report = self.report()
        lines = [repr(self).removeprefix("Result(").removesuffix(")") + ".", *self.notes]
        lines += report._drift_in_words()
        if self.new_rows:
            lines.append(f"Bottleneck: {report.bottleneck}. {report.advice}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        report, lines = self.report(), {"out": self.out or "in memory", "rows": f"{self.rows:,}"}
        if not self.complete:
            lines["complete"] = "no"
        lines |= {name: f"{count:,}" for name, count in self._counts().items()} | {
            "seconds": f"{self.seconds:,.1f}"
        }
        if self.new_rows and report.bottleneck:
            lines["bottleneck"] = f"{LABELS.get(report.bottleneck, report.bottleneck)}. {report.advice}"
        lines |= {f"failed: {key}": reason for key, reason in list(self.failed.items())[:_SHOWN_FAILURES]}
        cells = (
            f'<tr><th>{html.escape(a)}</th><td style="text-align: left">{html.escape(b)}</td></tr>'
            for a, b in lines.items()
        )
        return f"<table>{''.join(cells)}</table>"


def _series(column: pa.ChunkedArray) -> "pd.Series":
    import pandas as pd

    # These import torch, which a look at a folder does not need.
    from ray_torchsource._columns.decode import decode
    from ray_torchsource._columns.stored import from_stored

    if column.type.num_fields or (pa.types.is_integer(column.type) and column.null_count):
        return pd.Series([row for chunk in column.chunks for row in decode(from_stored(chunk))], dtype=object)
    return column.to_pandas()
