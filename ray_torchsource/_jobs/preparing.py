"""In a worker: fetched samples become pieces, with their keys, their kept fields and their batches."""

import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ray_torchsource._columns.builder import BlockBuilder, Columns
from ray_torchsource._columns.column import encode_column
from ray_torchsource._columns.layout import Layout
from ray_torchsource._columns.stored import to_stored
from ray_torchsource._core.timing import Stopwatch
from ray_torchsource._datasets.indexed import BadSample
from ray_torchsource._datasets.options import POSITION, ReadOptions
from ray_torchsource._jobs import batching as cutting
from ray_torchsource._jobs.keys import SHARD_STRIDE, Indices, KeySet, digests_of, key_array
from ray_torchsource._jobs.pieces import KEY, Failed, Piece, Rows, beside
from ray_torchsource._jobs.settings import Batching, Job
from ray_torchsource._jobs.work import PROBES, Work, spread
from ray_torchsource._scoring.inputs import Collator

_SCALARS = (int, float, str, np.number, np.bool_, os.PathLike, type(None))


@dataclass
class Preparer:
    """`finished` is given where keys come only with samples. `at` are positions in the work or a shard."""

    work: Work
    options: ReadOptions
    column: str | None
    batching: Batching | None
    finished: KeySet | None
    hides_keys: bool = False  # They are not stored, so a field may have their name.
    sorts: bool = True
    _looked_at: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.collate = Collator(
            self.batching.collate_fn if self.batching else None, self.options.column_names
        )
        self._transforms: list[Any] | None = None

    def failures(self, shard: int, bad: Sequence[BadSample]) -> Piece:
        real = [sample for sample in bad if sample.at >= self.work.probes]
        at = np.array([sample.at for sample in real], np.int64)
        indices = (at if self.work.length is None else self.work.indices[at]).tolist()
        if self.work.keys is not None or self.column is None:
            keys = self._known_keys(shard, at).to_pylist()
        else:  # Its key is in the sample that could not be had.
            keys = [
                f"sample {index}" + f" of shard {shard}" * ((self.work.shards or 1) > 1) for index in indices
            ]
        return Piece(
            failed=[Failed(k, index, *s[1:]) for k, index, s in zip(keys, indices, real, strict=True)]
        )

    def from_columns(self, shard: int, at: Indices, columns: Columns) -> Piece:
        """For an export."""
        fields = pa.table({name: to_stored(column) for name, column in columns.items()})
        if self.options.index_column and self.work.length is not None:
            fields = fields.append_column(self.options.index_column, pa.array(self.work.indices[at]))
        keys = key_array(fields[self._checked(fields.column_names)]) if self._keys_are_fetched else None
        piece, table, probes, new = self._sorted_out(shard, at, keys)
        table = table.rename_columns([POSITION]) if self.hides_keys else table
        table = beside(
            table, fields, [name for name in fields.column_names if not name == KEY == self.column]
        )
        piece.probes = [Rows(table.take([row]), self._stamps(at[[row]])) for row in probes]
        if len(new):
            piece.rows = Rows(table if len(new) == len(at) else table.take(new), self._stamps(at[new]))
        return piece

    def from_samples(self, shard: int, at: Indices, samples: list[Any], watch: Stopwatch) -> Iterator[Piece]:
        """For a prediction. Each piece holds one batch, or one window of batches of like length."""
        assert self.batching is not None
        if self.batching.stages:
            with watch.phase("preprocessing"):
                at, samples = self._preprocessed(at, samples)
        if not samples:
            return
        with watch.phase("conversion"):
            fields = self._fields(at, samples)
            keys = key_array(fields[self._checked(list(fields))]) if self._keys_are_fetched else None
            piece, table, probes, new = self._sorted_out(shard, at, keys)
            kept = self._kept(fields)
            table = beside(table, kept, kept.column_names)
            size = cutting.batch_size(self.batching, samples[0])
            window = cutting.window(self.batching, size, samples[0])
        recounts = not self.batching.on_gpu  # A GPU would wait for the tokenizer.

        def rows_of(chosen: Indices) -> Rows:
            some = [samples[row] for row in chosen.tolist()]
            with watch.phase("preprocessing" if self.collate.function else "conversion"):
                batches, is_sorted = cutting.collated(
                    self.collate, some, size, sorts=self.sorts, recounts=recounts
                )
                return Rows(
                    table.take(chosen), self._stamps(at[chosen]), batches, some if is_sorted else None
                )

        piece.probes = [rows_of(np.array([row])) for row in probes]
        for start in range(0, max(1, len(new)), window):
            piece.rows = rows_of(new[start : start + window]) if len(new) else None
            yield piece
            piece = Piece()

    @property
    def _keys_are_fetched(self) -> bool:
        return self.work.keys is None and self.column is not None

    def _checked(self, names: list[str]) -> str:
        if self.column not in names:
            raise ValueError(f"key={self.column!r} is no field of the samples, which have {names}.")
        return self.column

    def _known_keys(self, shard: int, at: Indices) -> pa.Array:
        return pa.array(shard * SHARD_STRIDE + at) if self.work.keys is None else self.work.keys_at(at)

    def _stamps(self, at: Indices) -> Any:
        return None if self.work.stamps is None else self.work.stamps[at]

    def _sorted_out(
        self, shard: int, at: Indices, keys: pa.Array | None
    ) -> tuple[Piece, pa.Table, list[int], Indices]:
        """A piece with the finished keys, the table of keys, and which rows are probes and which new."""
        keys = self._known_keys(shard, at) if keys is None else keys
        is_probe = at < self.work.probes
        probes, is_finished = np.flatnonzero(is_probe).tolist(), np.zeros(len(at), bool)
        if self.finished is not None:
            is_finished = (self.finished.find(digests_of(keys)) >= 0) & ~is_probe
            # Nobody can choose these ahead, so they are the first rows, and the first that are finished.
            if self.work.length is None and shard == 0:
                probes += np.flatnonzero(at < PROBES).tolist()
            if is_finished.any() and shard not in self._looked_at:
                self._looked_at.add(shard)
                probes = list(dict.fromkeys([*probes, *spread(np.flatnonzero(is_finished)).tolist()]))
            if is_finished.any() and self.column is None:  # A sample that was inserted shows at the last one.
                is_last = is_finished & (self.finished.find(digests_of(self._known_keys(shard, at + 1))) < 0)
                probes = list(dict.fromkeys([*probes, *np.flatnonzero(is_last)[-1:].tolist()]))
        piece = Piece(skipped=keys.filter(is_finished) if is_finished.any() else None)
        return piece, pa.table({KEY: keys}), probes, np.flatnonzero(~is_probe & ~is_finished)

    def _fields(self, at: Indices, samples: list[Any]) -> dict[str, Sequence[Any]]:
        preprocessed = self.batching is not None and bool(self.batching.stages)
        layout = Layout.of(samples[0], True, None if preprocessed else self.options.column_names, None)
        layout = layout.with_keys_of(samples, None)
        indices = at if self.work.length is None else self.work.indices[at]
        try:
            fields = dict(zip(layout.names, layout.split(samples, indices, True), strict=True))
        except Exception:
            if layout.form != "positions" or not isinstance(samples[0], list):
                raise
            layout, fields = Layout.of(None, False, None, None), {"item": samples}  # A list of tokens.
        self._input = layout.names[0] if layout.form in ("whole", "positions") else None
        if self.options.index_column and not preprocessed:
            fields[self.options.index_column] = indices.tolist()
        return fields

    def _kept(self, fields: Mapping[str, Sequence[Any]]) -> pa.Table:
        assert self.batching is not None
        names = self.batching.keep
        if names is None:
            names = [name for name, values in fields.items() if name != self._input and _are_scalars(values)]
        elif missing := [name for name in names if name not in fields]:
            raise ValueError(f"keep names {missing}, but the samples have the fields {list(fields)}.")
        names = [name for name in names if not name == KEY == self.column]
        return pa.table({name: to_stored(encode_column(name, _texts(fields[name]))) for name in names})

    def _preprocessed(self, at: Indices, samples: list[Any]) -> tuple[Indices, list[Any]]:
        from ray_torchsource._jobs.preprocessing import preprocess

        assert self.batching is not None
        self._transforms = self._transforms or [stage.start() for stage in self.batching.stages]
        options = self.options
        builder = BlockBuilder(
            column_names=options.column_names, unpack=options.unpack, index_column=options.index_column
        )
        builder.add(samples, at if self.work.length is None else self.work.indices[at])
        if not self._keys_are_fetched:
            return at, preprocess(self._transforms, builder.finish(), keeps_rows=True)
        rows = preprocess(self._transforms, builder.finish(), keeps_rows=False)
        # Rows that were dropped or added have no position of their own, so all go by the last sample's.
        return at if len(rows) == len(at) else np.full(len(rows), at[-1]), rows


def preparer_for(job: Job, work: Work, finished: KeySet) -> Preparer:
    is_sorted_out = work.keys is not None or work.is_replayed
    column = job.key if isinstance(job.key, str) else None
    return Preparer(
        work,
        job.options,
        column,
        job.batching,
        None if is_sorted_out else finished,
        job.call == "write_parquet",
    )


def this_process() -> tuple[str, int]:
    return socket.gethostname(), os.getpid()


def stamped(piece: Piece, seconds: Mapping[str, float]) -> Piece:
    piece.seconds, piece.worker = dict(seconds), this_process()
    return piece


def _are_scalars(values: Sequence[Any]) -> bool:
    kinds = set(map(type, values))
    if all(issubclass(kind, _SCALARS) for kind in kinds):
        return True
    return all(
        isinstance(v, _SCALARS) or (isinstance(v, torch.Tensor | np.ndarray) and not v.ndim) for v in values
    )


def _texts(values: Sequence[Any]) -> Sequence[Any]:
    if not any(issubclass(kind, os.PathLike) for kind in set(map(type, values))):
        return values
    return [os.fspath(value) if isinstance(value, os.PathLike) else value for value in values]
