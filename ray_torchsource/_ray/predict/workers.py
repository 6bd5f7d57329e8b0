"""What Ray Data runs to score a block: in an actor that holds the model, or in a task that caches it."""

import gc
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pyarrow as pa
import ray

from ray_torchsource._core.collecting import collecting_rarely
from ray_torchsource._core.freshness import note_modules
from ray_torchsource._ray import compat
from ray_torchsource._ray.monitor.totals import Reporter
from ray_torchsource._ray.worker import ON_EDITED_CODE, load_job, prepare_worker
from ray_torchsource._scoring import process

if TYPE_CHECKING:
    from ray_torchsource._ray.predict.scorer import BlockScorer

IDLE_SECONDS = 30


@dataclass(frozen=True)
class Job:
    """`stored` refers to a `ScoringJob`, so that a node fetches the model once."""

    stored: ray.ObjectRef
    name: str
    cpus: float
    reporter: Reporter | None

    def load(self) -> "BlockScorer":
        with collecting_rarely():
            scorer = load_job(self.stored, self.cpus).scorer()
        note_modules()
        # Last, so that what loading needed only for a moment has gone back to the system.
        process.keep_freed_memory()
        return scorer

    def score(self, scorer: "Callable[[], BlockScorer]", block: pa.Table) -> Iterator[pa.Table]:
        from ray_torchsource._ray.attempts import Attempt

        attempt = Attempt.current()
        with compat.blaming_the_data(), attempt.on_block(self.name, "Lower its batch sizes.") as draws:
            parts = scorer().parts(block)
            while True:
                with draws:
                    part = next(parts, None)
                if part is None:
                    return
                table, seconds = part
                if self.reporter is not None:
                    key = (attempt.task, attempt.blocks[self.name]) if attempt.task else None
                    self.reporter.send(0 if table is None else table.num_rows, seconds, key=key)
                    self.reporter.flush()
                if table is not None:
                    yield table


class Predict:
    """An actor. Importing it does not import torch."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._scorer: BlockScorer | None = None
        with collecting_rarely():
            import ray_torchsource._ray.predict.scorer  # noqa: F401

            gc.freeze()  # Modules live as long as the process.

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        yield from self._job.score(self._loaded, block)

    def _loaded(self) -> "BlockScorer":
        # In a call, since only there does a model that ends the process get noticed.
        self._scorer = self._scorer or self._job.load()
        return self._scorer


@dataclass
class _Loaded:
    """A model that this worker keeps between the tasks of one pass. `task` is the last that used it."""

    scorer: "BlockScorer"
    pass_id: str
    task: str
    used: float = field(default_factory=time.monotonic)


_models: dict[str, _Loaded] = {}
_lock = threading.RLock()
ON_EDITED_CODE.append(_models.clear)


def score_in_task(job: Job, block: pa.Table) -> Iterator[pa.Table]:
    def loaded() -> "BlockScorer":
        key, task = job.stored.hex(), compat.task_attempt()[0]
        if key in _models and _models[key].task != task:
            prepare_worker(job.cpus)
        # The files that the model was loaded from may have changed since an earlier pass.
        if key in _models and _models[key].pass_id != compat.current_pass():
            del _models[key]
        if key not in _models:
            # Models that one fused task uses stay side by side.
            for other in [other for other, model in _models.items() if model.task != task]:
                del _models[other]
            _models[key] = _Loaded(job.load(), compat.current_pass(), task)
            threading.Thread(target=_free_once_idle, args=(key, _models[key].used), daemon=True).start()
        _models[key].task = task
        return _models[key].scorer

    with _lock:
        try:
            yield from job.score(loaded, block)
        finally:
            if model := _models.get(job.stored.hex()):
                model.used = time.monotonic()


def _free_once_idle(key: str, used: float) -> None:
    """The worker goes on to other work, and nobody tells it that the job has ended."""
    while True:
        time.sleep(max(0.0, used + IDLE_SECONDS - time.monotonic()))
        with _lock:
            if key in _models and _models[key].used > used:
                used = _models[key].used
                continue
            _models.pop(key, None)
            if not _models:
                process.keep_freed_memory(False)
            return
