"""What `BatchPredictor` does with one block: it preprocesses, cuts batches, and joins their outputs."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import pyarrow as pa
from ray.data.preprocessor import Preprocessor

from ray_torchsource._core.errors import is_out_of_memory
from ray_torchsource._core.timing import Stopwatch
from ray_torchsource._ray import compat
from ray_torchsource._ray.blocks.joining import concat, rebatch
from ray_torchsource._ray.predict.calls import BatchLimit
from ray_torchsource._ray.predict.outputs import rows_in, to_table
from ray_torchsource._ray.predict.predictor import Predictor
from ray_torchsource._ray.preprocess.stages import Stage, start_all
from ray_torchsource._scoring.scorer import ONE_ROW_IS_TOO_LARGE


@dataclass(frozen=True)
class Scoring:
    """What to do with each block. `stages` are the preprocessing that runs beside the model."""

    batch_size: int
    feature_columns: Sequence[str] | None = None
    keep_columns: Sequence[str] = ()
    stages: Sequence[Stage] = ()
    predict_kwargs: Mapping[str, Any] = field(default_factory=dict)
    limit: BatchLimit | None = None  # Where the user has set no size.

    def check_columns(self, present: Sequence[str]) -> None:
        for argument in ("feature_columns", "keep_columns"):
            if missing := [name for name in getattr(self, argument) or () if name not in present]:
                raise ValueError(
                    f"{argument} names {missing}, but the columns after preprocessing are {list(present)}."
                )


@dataclass(frozen=True)
class PredictorRecipe:
    """What a worker on any node needs to build its predictor."""

    predictor_cls: type[Predictor]
    checkpoint: Any
    kwargs: Mapping[str, Any]
    scoring: Scoring
    # For a preprocessor that the predictor sets itself. None if the user has set the job's.
    plan_own: Callable[[Any], list[Stage]] | None
    has_stages_apart: bool

    def build(self) -> "BlockPredictor":
        predictor = self.predictor_cls.from_checkpoint(self.checkpoint, **self.kwargs)
        own = predictor.get_preprocessor()
        # The job runs the preprocessor itself, at its own batch size.
        predictor.set_preprocessor(None)
        stored = getattr(self.checkpoint, "get_preprocessor", lambda: None)
        if own is None or self.plan_own is None or own is stored():
            return BlockPredictor(predictor, self.scoring)
        if self.has_stages_apart:
            raise ValueError(
                f"{self.predictor_cls.__name__} sets a preprocessor of its own, but the checkpoint's has run "
                "already, in a stage of its own. Choose one, with BatchPredictor.set_preprocessor."
            )
        if not isinstance(own, Preprocessor):  # It has only `transform_batch`, which the predictor calls.
            predictor.set_preprocessor(own)
            return BlockPredictor(predictor, replace(self.scoring, stages=()))
        return BlockPredictor(predictor, replace(self.scoring, stages=self.plan_own(own)))


class BlockPredictor:
    """A predictor, as a `LoadedModel`. It needs no cluster.

    A block's predictions are one table, since Ray splices a retried task's output by block number.
    """

    def __init__(self, predictor: Predictor, scoring: Scoring) -> None:
        self._predictor = predictor
        self._scoring = scoring
        self._preprocess = start_all(scoring.stages)

    def __call__(self, blocks: Iterator[pa.Table], watch: Stopwatch) -> Iterator[pa.Table | None]:
        with _naming_memory(self._scoring.batch_size):
            if self._scoring.stages:
                yield from self._one_by_one(blocks, watch)
            else:
                yield from self._as_one_stream(blocks, watch)

    def note_sent(self, table: pa.Table) -> None:
        compat.count_output(table)

    def _one_by_one(self, blocks: Iterator[pa.Table], watch: Stopwatch) -> Iterator[pa.Table | None]:
        """A preprocessor may leave any number of rows, so only the end of the outputs shows a block's end."""
        for block in blocks:
            kept: list[pa.Table] = []
            if outputs := list(self._outputs(self._batches(block, kept, watch), watch)):
                yield self._joined(outputs, kept, watch)
            yield None

    def _as_one_stream(self, blocks: Iterator[pa.Table], watch: Stopwatch) -> Iterator[pa.Table | None]:
        under_way: deque[tuple[int, list[pa.Table]]] = deque()  # Each block's rows, and its kept columns.

        def batches() -> Iterator[pa.Table]:
            for block in blocks:
                under_way.append((block.num_rows, []))
                yield from self._batches(block, under_way[-1][1], watch)

        outputs = []
        rows = 0
        for output in self._outputs(batches(), watch):
            outputs.append(output)
            rows += rows_in(output)
            if rows == under_way[0][0]:
                _, kept = under_way.popleft()
                yield self._joined(outputs, kept, watch)
                outputs = []
                rows = 0
                yield None

    def _outputs(self, batches: Iterator[pa.Table], watch: Stopwatch) -> Iterator[Any]:
        outputs = self._predictor._score(batches, watch, **self._scoring.predict_kwargs)
        return watch.timed("conversion", outputs)

    def _batches(self, block: pa.Table, kept: list[pa.Table], watch: Stopwatch) -> Iterator[pa.Table]:
        """A block's features. The columns to keep are added to `kept` on the way."""
        scoring = self._scoring

        def features() -> Iterator[pa.Table]:
            for table in watch.timed("preprocessing", self._preprocess(block)):
                if table.num_rows:
                    scoring.check_columns(table.column_names)
                    kept.append(table.select(scoring.keep_columns))
                    yield table.select(scoring.feature_columns or table.column_names)

        tables = features()
        if (first := next(tables, None)) is None:
            return
        size = scoring.batch_size
        if scoring.limit is not None:
            size = min(size, scoring.limit.rows_of(first))
        yield from rebatch(chain([first], tables), size)

    def _joined(self, outputs: list[Any], kept: list[pa.Table], watch: Stopwatch) -> pa.Table:
        with watch.phase("conversion"):
            return self._with_kept(to_table(outputs), kept)

    def _with_kept(self, table: pa.Table, kept: list[pa.Table]) -> pa.Table:
        names = self._scoring.keep_columns
        if clashes := [name for name in names if name in table.column_names]:
            raise ValueError(
                f"keep_columns names {clashes}, which the model's output has too. "
                "Rename the input column, or leave it out of keep_columns."
            )
        if names:
            columns = concat(kept)
            for name in names:
                table = table.append_column(columns.field(name), columns[name])
        # A DataFrame's schema metadata describes the columns that it had before.
        return table.replace_schema_metadata()


@contextlib.contextmanager
def _naming_memory(batch_size: int) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # The preprocessing stage names its own argument.
        if not is_out_of_memory(error) or "preprocess_batch_size" in str(error):
            raise
        advice = f"Lower batch_size (now {batch_size})."
        if ONE_ROW_IS_TOO_LARGE in getattr(error, "__notes__", ()):
            advice = ONE_ROW_IS_TOO_LARGE
        raise MemoryError(f"Scoring ran out of memory. {advice} The cause: {error!r}") from error
