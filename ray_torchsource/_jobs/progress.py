"""On the driver: each receipt is checked, and then committed to the folder."""

import logging
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pyarrow as pa

from ray_torchsource._core.errors import InWorker, SampleError
from ray_torchsource._core.report import Report, Totals, make_report
from ray_torchsource._jobs.advice import advice_for
from ray_torchsource._jobs.folder.folder import Folder, Submit
from ray_torchsource._jobs.keys import SeenKeys, digests_of, repeated_key
from ray_torchsource._jobs.pieces import Failed, Piece, Rows
from ray_torchsource._jobs.probes import Witness
from ray_torchsource._jobs.settings import Job
from ray_torchsource._jobs.staging import Receipt, Staging
from ray_torchsource._jobs.work import Work

logger = logging.getLogger(__name__)

_LOGGED_FAILURES = 10


class Progress:
    def __init__(self, job: Job, work: Work, folder: Folder, submit: Submit) -> None:
        self._job, self._work, self._folder, self._submit = job, work, folder, submit
        self._agree("key_kind", work.key_kind, "has {old} as its key, but this call has {new}")
        self._agree(
            "contents",
            work.contents,
            "has indices as its keys, and they were those of other data: {old}, not {new}",
        )
        if job.key is None:
            self._agree(
                "shards", work.shards, "has keys that count through {old} shards, but this call has {new}"
            )
        self._witness, self._probes = Witness(folder, work, verify=job.options.verify), list[Rows]()
        self._seen, self._earlier_failures = SeenKeys(), folder.record.failed
        self._seconds: dict[str, float] = defaultdict(float, factory=work.seconds)
        self._workers: dict[str, set[object]] = defaultdict(set, factory={None})
        self.failed: list[Failed] = []
        self.new_rows, self.kept_rows = 0, work.current

    def _agree(self, field: str, new: object, difference: str) -> None:
        if (old := getattr(self._folder.record, field)) not in (None, new):
            if not len(self._folder.finished.keys) and field == "weights":
                raise ValueError("The workers built models with different weights. Load them from a file.")
            if self._folder.rows:
                raise self._folder.refusal(difference.format(old=old, new=new))
        setattr(self._folder.record, field, new)

    @property
    def is_settled(self) -> bool:
        """Whether parts can be staged side by side: the first decides which columns there are."""
        return self._folder.record.long_text is not None

    def staging(self, first: int) -> Staging:
        folder, job = self._folder, self._job
        replayed = len(folder.finished.keys) if self._work.is_replayed else None
        limit = job.limit if self._work.length is None else None
        return Staging(
            folder.place,
            folder.schema,
            folder.record.long_text,
            first,
            limit,
            replayed,
            job.call != "write_parquet",
        )

    def commit(self, receipt: Receipt) -> None:
        folder, record = self._folder, self._folder.record
        for piece in receipt.pieces:
            self._note(piece)
        record.long_text = receipt.long_text if record.long_text is None else record.long_text
        self._seconds["writing"] += receipt.seconds
        if len(receipt.keys) or any(map(len, receipt.pieces)):  # All probes come before these.
            self._check_probes()
        for piece in receipt.pieces:
            if piece.skipped is not None:
                self._check_repeats(piece.skipped)
                self.kept_rows += len(piece.skipped)
        if len(receipt.keys):
            self._check_repeats(receipt.keys)
            places = (
                folder.finished.keys.find(digests_of(receipt.keys))
                if len(self._work.stale)
                else np.empty(0, np.int64)
            )
            folder.add(receipt.staged, len(receipt.keys), receipt.schema, self._submit)
            folder.outdated.append(places[places >= 0])
            self.new_rows += len(receipt.keys)
        if failed := [failure for piece in receipt.pieces for failure in piece.failed]:
            self._fail(failed)

    def finish(self) -> None:
        self._check_probes()
        self._folder.record.failed = self._listed_failures()
        self._folder.outdated.append(self._work.stale)  # Also where the changed file has failed.
        self._folder.finish(self._submit)

    def report(self, *, on_ray: bool) -> Report:
        workers = {phase: len(self._workers[phase]) or 1 for phase in self._seconds}
        totals = Totals(self.new_rows, dict(self._seconds), workers)
        predicted = Totals(self.new_rows if self._job.model is not None else 0)
        report = make_report(totals, predicted, sorted(failure.sample for failure in self.failed))
        return replace(report, advice_by_phase=advice_for(self._work, on_ray=on_ray))

    def _note(self, piece: Piece) -> None:
        record = self._folder.record
        self._probes += piece.probes
        if piece.weights:
            self._agree("weights", piece.weights, "was scored with other weights than this model has")
        record.tolerance = max(record.tolerance, piece.tolerance)
        for phase, seconds in piece.seconds.items():
            self._seconds[phase] += seconds
            self._workers[phase].add(piece.scorer if phase in ("model", "copies") else piece.worker)

    def _check_probes(self) -> None:
        probes, self._probes = self._probes, []
        if probes:
            self._witness.check(probes)

    def _check_repeats(self, keys: pa.Array) -> None:
        is_fetched = self._work.keys is None and self._job.key is not None
        if is_fetched and (repeat := self._seen.add(digests_of(keys))) is not None:
            raise repeated_key(keys[repeat].as_py())

    def _listed_failures(self) -> list[dict[str, object]]:
        return [{"key": failure.key, "reason": failure.reason} for failure in self.failed]

    def _fail(self, failures: list[Failed]) -> None:
        budget = self._job.options.max_errors
        for failure in failures:
            if failure.ends_stream or len(self.failed) == budget:
                raise self._error(failure, budget) from (
                    InWorker(f"\n{failure.trace}") if failure.trace else None
                )
            self.failed.append(failure)
            if len(self.failed) <= _LOGGED_FAILURES:
                logger.warning(
                    "Skipped %r (%d of max_errors=%d): %s",
                    failure.key,
                    len(self.failed),
                    budget,
                    failure.reason,
                )
            new = self._listed_failures() if failure is failures[-1] else []
            if new and self._folder.parts:
                self._folder.record.failed = list(
                    {f["key"]: f for f in [*self._earlier_failures, *new]}.values()
                )
                self._folder.save_record()

    def _error(self, failure: Failed, budget: int) -> SampleError:
        if failure.ends_stream:
            fix = "A stream cannot go on after that. Catch the error there and yield None, with max_errors=N."
        elif budget:
            fix = f"The job has already skipped max_errors={budget} samples. Raise that, or mend the data."
        else:
            fix = "Pass max_errors=N to skip up to N bad samples."
        is_named = failure.key != failure.sample and not str(failure.key).startswith("sample ")
        which = (
            f"sample {failure.sample} of {self._work.name}" + f", with the key {failure.key!r}," * is_named
        )
        return SampleError(f"{which} could not be read ({failure.reason}).\n{fix}", failure.sample)
