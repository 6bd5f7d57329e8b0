"""The class that Ray Data runs on each scoring actor. Importing it does not import torch."""

import gc
from collections.abc import Hashable, Iterator

import pyarrow as pa
import ray

from ray_torchsource._ray import compat
from ray_torchsource._ray.monitor.totals import Reporter
from ray_torchsource._scoring import process


class Predict:
    """`job` refers to (predictor class, checkpoint, its arguments, `Scoring`), so a node fetches it once."""

    def __init__(self, job: ray.ObjectRef, cpus: float, reporter: Reporter | None) -> None:
        with process.collector_paused():
            from ray_torchsource._ray.predict.scorer import BlockScorer

            process.set_threads(cpus)
            # Modules live as long as the process. What loading the model discards must still be freed.
            gc.freeze()
            predictor_cls, checkpoint, kwargs, scoring = ray.get(job)
            predictor = predictor_cls.from_checkpoint(checkpoint, **kwargs)
        # The job runs the preprocessor itself, at its own batch size.
        predictor.set_preprocessor(None)
        self._scorer = BlockScorer(predictor, scoring)
        # Last, so that what loading needed only for a moment has gone back to the system.
        process.keep_freed_memory()
        self._reporter = reporter
        self._position: tuple[str | None, int] = (None, 0)

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        with compat.errors_kept():
            table, seconds = self._scorer.score(block)
        if self._reporter is not None:
            self._reporter.send(0 if table is None else table.num_rows, seconds, key=self._next_key())
            self._reporter.flush()
        # Ray splices a retried task by block number, so a block's output is never yielded in parts.
        if table is not None:
            yield table

    def _next_key(self) -> Hashable:
        """Names this block alike in every attempt, since a retried task keeps its id."""
        task = ray.get_runtime_context().get_task_id()
        self._position = (task, self._position[1] + 1 if task == self._position[0] else 0)
        return None if task is None else self._position
