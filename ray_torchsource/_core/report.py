"""What a job did, and what holds it back."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ray_torchsource._core.advice import FOR_A_MONITOR, NOTHING_YET
from ray_torchsource._core.timing import GETITEM_CPU, GETITEM_QUEUED, Totals

PHASES = ("factory", "waiting", "decoding", "conversion", "preprocessing", "copies", "model", "writing")
LABELS = {"waiting": "__getitem__, waiting", "decoding": "__getitem__, decoding"}


@dataclass(frozen=True)
class Report:
    """A job's totals so far. `seconds` is summed over workers, and `workers` is the most at one time.

    `backend` names the kernels that a whole job's model ran on. Under `autocast` or in int8, `drift` has
    for each output how far a few rows were from their exact values.
    """

    rows_read: int
    rows_predicted: int
    skipped: list[int]
    seconds: dict[str, float]
    workers: dict[str, int]
    advice_by_phase: Mapping[str, str] = field(
        default_factory=lambda: FOR_A_MONITOR, repr=False, compare=False
    )
    backend: str | None = None
    drift: dict[str, dict[str, float]] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        """The rows that left the job's last stage."""
        return self.rows_predicted if self.seconds["model"] else self.rows_predicted or self.rows_read

    @property
    def bottleneck(self) -> str | None:
        """The phase with the most seconds per worker: stages run side by side, on pools of any size."""
        busy = [phase for phase in PHASES if self.seconds[phase] > 0]
        return max(busy, key=lambda phase: self.seconds[phase] / self.workers[phase], default=None)

    @property
    def advice(self) -> str:
        return self.advice_by_phase.get(self.bottleneck or "", NOTHING_YET)

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for `json.dumps`."""
        verdict = {"bottleneck": self.bottleneck, "advice": self.advice}
        fields = dataclasses.asdict(self)
        del fields["advice_by_phase"]
        return {"rows": self.rows, **fields, **verdict}

    def __str__(self) -> str:
        lines = [f"{self.rows_read:,} rows read, {self.rows_predicted:,} predicted, {self._skips()}", ""]
        if self.bottleneck is None:
            return "\n".join([*lines, self.advice])
        lines.append(f"{'phase':<22}{'seconds':>10}{'workers':>9}{'per worker':>12}")
        for phase in PHASES:
            if seconds := self.seconds[phase]:
                label, workers = LABELS.get(phase, phase), self.workers[phase]
                lines.append(f"{label:<22}{seconds:>10,.2f}{workers:>9}{seconds / workers:>12,.2f}")
        if self.backend is not None:
            lines += ["", f"Back end: {self.backend}.", *self._drift_in_words()]
        return "\n".join([*lines, "", f"Bottleneck: {self.bottleneck}. {self.advice}"])

    def _drift_in_words(self) -> list[str]:
        lines = []
        for column, figures in self.drift.items():
            parts = []
            if "mean_cosine" in figures:
                parts.append("mean cosine {mean_cosine:.4f}, least {least_cosine:.4f}".format(**figures))
            if "largest_difference" in figures:
                parts.append("largest difference {largest_difference:.3g}".format(**figures))
            if figures["unequal_rows"] or not parts:
                parts.append("{unequal_rows} unequal".format(**figures))
            lines.append(f"{column!r} against {figures['rows']} exact row(s): {', '.join(parts)}.")
        return lines

    def _skips(self) -> str:
        shown = ", ".join(map(str, self.skipped[:10])) + ", ..." * (len(self.skipped) > 10)
        return f"{len(self.skipped):,} skipped" + (f" ({shown})" if shown else "")


def make_report(read: Totals, predict: Totals, skipped: list[int]) -> Report:
    def seconds_in(phase: str) -> float:
        return read.seconds.get(phase, 0.0) + predict.seconds.get(phase, 0.0)

    def workers_in(phase: str) -> int:
        return max(read.workers.get(phase, 0), predict.workers.get(phase, 0))

    seconds = {phase: seconds_in(phase) for phase in PHASES}
    workers = {phase: workers_in("getitem" if phase in LABELS else phase) for phase in PHASES}
    # CPU time passes the clock's where a dataset decodes on several threads.
    seconds["decoding"] = min(seconds_in("getitem"), seconds_in(GETITEM_CPU) + seconds_in(GETITEM_QUEUED))
    seconds["waiting"] = seconds_in("getitem") - seconds["decoding"]
    return Report(read.rows, predict.rows, skipped, seconds, workers)
