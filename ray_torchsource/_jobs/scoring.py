"""Where the model is: the batches of pieces become their outputs."""

import contextlib
import copy
import logging
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from ray_torchsource._columns.column import encode_column
from ray_torchsource._columns.stored import to_stored
from ray_torchsource._columns.tensors import is_numeric
from ray_torchsource._core.errors import SampleError
from ray_torchsource._core.seeding import RandomStream
from ray_torchsource._core.timing import Stopwatch
from ray_torchsource._jobs.batching import Batches, collated
from ray_torchsource._jobs.pieces import KEY, RAW, Piece, Rows, beside
from ray_torchsource._jobs.preparing import this_process
from ray_torchsource._jobs.settings import Job
from ray_torchsource._scoring.inputs import Batch, Collator
from ray_torchsource._scoring.model import Model
from ray_torchsource._scoring.outputs import Outputs, has_floats, join_outputs
from ray_torchsource._scoring.weights import built_model

logger = logging.getLogger(__name__)

_PADDING_TRIALS = 3
_LONGEST_PIECE_SECONDS = 8


class PieceScorer:
    """`sorts` is None until a window has shown whether a row's outputs depend on its padding."""

    def __init__(self, job: Job) -> None:
        assert job.batching is not None
        self._collate, self._keep = (
            Collator(job.batching.collate_fn, job.options.column_names),
            job.batching.keep,
        )
        self._postprocesses = job.calling.postprocess is not None
        with RandomStream(0):  # Every worker gets the same weights from a factory that draws them.
            self.model = Model(built_model(job.model), job.calling)
        self.sorts: bool | None = None

    def score(self, pieces: Iterable[Piece], *, whole: bool = False) -> Iterator[Piece]:
        """In order. Unless each is to stay `whole`, a slow one comes in parts, so that they can be saved."""
        watch, waiting = Stopwatch(), deque[Piece]()

        def batches() -> Iterator[Batch | None]:
            for piece in watch.timed("idle", pieces):
                with watch.phase("model"):
                    waiting.append(self._begun(piece))
                yield from (batch for _, batch in piece.rows.batches) if piece.rows else [None]

        done: list[Outputs] = []
        due = time.monotonic() + _LONGEST_PIECE_SECONDS
        for outputs in self.model.score(batches(), watch):
            piece = waiting[0]
            if piece.rows is not None:
                done.append(outputs)
                if len(done) < len(piece.rows.batches):
                    if whole or time.monotonic() < due:
                        continue
                    waiting.insert(1, Piece(replace(piece.rows, batches=piece.rows.batches[len(done) :])))
                with watch.phase("copies"):
                    piece.rows = self._with_outputs(piece.rows, done)
            watch.seconds.pop("idle", None)
            piece.seconds |= {
                "model": watch.seconds.pop("model", 0.0),
                "copies": watch.seconds.pop("copies", 0.0),
            }
            piece.weights, piece.tolerance, piece.scorer = (
                self.model.weights,
                self.model.tolerance,
                this_process(),
            )
            yield waiting.popleft()
            done, due = [], time.monotonic() + _LONGEST_PIECE_SECONDS

    def _begun(self, piece: Piece) -> Piece:
        piece.probes = [self._with_outputs(p, [self._probed(p.batches[0][1])]) for p in piece.probes]
        if (rows := piece.rows) is None or rows.samples is None:
            return piece
        if self.sorts is None:
            self.sorts = self._ignores_padding(rows.samples, rows.batches)
        if not self.sorts:
            rows.batches, _ = collated(self._collate, rows.samples, rows.batches[0][1].rows, sorts=False)
        return piece

    def _probed(self, batch: Batch) -> Outputs:
        """Classes alone would often agree after a change, so then the model's own outputs go with them."""
        outputs = self.model.score_alone(copy.deepcopy(batch))
        if self._postprocesses and not has_floats(outputs):
            with contextlib.suppress(ValueError):  # They need not be anything that can be stored.
                outputs |= {
                    RAW + name: rows for name, rows in self.model.score_alone(batch, raw=True).items()
                }
        return outputs

    def _ignores_padding(self, samples: list[Any], batches: Batches) -> bool:
        order = np.concatenate([rows for rows, _ in batches]).tolist()
        short = [
            samples[row] for row in order[: len(order) // 2 : -max(1, len(order) // 8)][:_PADDING_TRIALS]
        ]
        try:
            padded = self._collate([*short, samples[order[0]]])
            ignores = bool(short) and self.model.ignores_padding([self._collate([s]) for s in short], padded)
        except Exception:  # If the fault is the model's own, the real batches meet it too.
            ignores = False
        if not ignores:
            logger.info("A row's outputs depend on its padding, so batches are not sorted by length.")
        return ignores

    def _with_outputs(self, rows: Rows, outputs: list[Outputs]) -> Rows:
        """The rows of the first batches, one for each of `outputs`, in the dataset's order."""
        places = np.concatenate([at for at, _ in rows.batches[: len(outputs)]])
        columns = {name: _stored(name, column) for name, column in join_outputs(outputs).items()}
        if KEY in columns:
            raise ValueError(
                f"The model has an output named {KEY!r}, as the keys are. Rename it in postprocess."
            )
        if clashes := [name for name in self._keep or () if name in columns]:
            raise ValueError(
                f"keep names {clashes}, which the outputs have too. Rename those in postprocess."
            )
        scores, fields, stamps = pa.table(columns), rows.table, rows.stamps
        if len(places) < fields.num_rows or rows.samples is not None:
            scores, places = scores.take(np.argsort(places)), np.sort(places)
            fields, stamps = fields.take(places), None if stamps is None else stamps[places]
        inputs = self.model.arguments.names if self.model.arguments and self._keep is None else ()
        kept = [name for name in fields.column_names[1:] if name not in inputs]
        table = beside(scores.add_column(0, KEY, fields[KEY]), fields, kept)
        return Rows(
            table, stamps, optional=table.column_names[1 + len(columns) :] if self._keep is None else ()
        )


def _stored(name: str, column: Any) -> pa.Array:
    if isinstance(column, np.ndarray) and is_numeric(column.dtype):
        return to_stored(column)
    try:
        # Rows that come as a list may differ in length in the next batch.
        return to_stored(encode_column(name, list(column)), ragged=True)
    except SampleError as error:
        raise ValueError(f"The model's outputs could not be stored: in one batch, {error}") from None
