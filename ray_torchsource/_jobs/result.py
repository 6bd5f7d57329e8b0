"""What a whole job returns."""

import html
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pyarrow as pa

from ray_torchsource._columns.decode import decode
from ray_torchsource._columns.stored import from_stored
from ray_torchsource._core.report import LABELS, Report
from ray_torchsource._store.finished import parts_among
from ray_torchsource._store.keys import Key
from ray_torchsource._store.place import Place

if TYPE_CHECKING:
    import pandas as pd

_SHOWN_FAILURES = 10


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

    def _holding(self, report: Report, rows: Place | list[pa.Table]) -> "Result":
        vars(self).update(_report=report, _rows=rows)
        return self

    def report(self) -> Report:
        """The seconds in each phase, the bottleneck, and what to do about it."""
        return vars(self)["_report"]

    def to_arrow(self) -> pa.Table:
        """All rows, as they are stored: tensors are nested lists."""
        if isinstance(rows := vars(self)["_rows"], Place):
            place, rows = rows, []
            for name in parts_among(place.listing()):
                with place.open(name) as part:
                    rows.append(part.read().replace_schema_metadata())
        return pa.concat_tables(rows) if rows else pa.table({})

    def to_pandas(self) -> "pd.DataFrame":
        """All rows, with each tensor as a NumPy array of its own shape."""
        import pandas as pd

        table = self.to_arrow()
        return pd.DataFrame({name: _series(table[name]) for name in table.column_names})

    def __repr__(self) -> str:
        counts = ", ".join(f"{count:,} {name}" for name, count in self._counts().items())
        where = f"in {self.out}" if self.out else "in memory"
        return f"Result({self.rows:,} rows {where}: {counts}; {self.seconds:,.1f} s)"

    def _counts(self) -> dict[str, int]:
        counts = {"new": self.new_rows, "kept": self.rows - self.new_rows, "failed": len(self.failed)}
        rare = {"of the kept no longer in the data": self.gone_rows, "pruned": self.pruned_rows}
        return counts | {name: count for name, count in rare.items() if count}

    def _summary(self) -> str:
        report = self.report()
        lines = [repr(self).removeprefix("Result(").removesuffix(")") + ".", *self.notes]
        if self.new_rows:
            lines.append(f"Bottleneck: {report.bottleneck}. {report.advice}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        report, lines = self.report(), {"out": self.out or "in memory", "rows": f"{self.rows:,}"}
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

    if column.type.num_fields or (pa.types.is_integer(column.type) and column.null_count):
        return pd.Series([row for chunk in column.chunks for row in decode(from_stored(chunk))], dtype=object)
    return column.to_pandas()
