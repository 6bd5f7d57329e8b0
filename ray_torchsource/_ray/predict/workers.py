"""What Ray Data runs to score a block: in an actor that holds the model, or in a task that caches it."""

import atexit
import gc
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field

import pyarrow as pa
import ray

from ray_torchsource._core.collecting import collecting_rarely
from ray_torchsource._core.freshness import note_modules
from ray_torchsource._ray import compat
from ray_torchsource._ray.monitor.totals import Reporter
from ray_torchsource._ray.predict.model_thread import LoadedModel, ModelThread, outputs_of
from ray_torchsource._ray.worker import ON_EDITED_CODE, load_job, prepare_worker
from ray_torchsource._scoring import process

IDLE_SECONDS = 30


@dataclass(frozen=True)
class ModelStage:
    """A stage that holds a model.

    Args:
        stored: Refers to the function that builds its `LoadedModel`, so a node fetches the model once.
        name: For Ray's logs and errors.
        cpus: Each worker's.
        reporter: A monitor's, which gets the rows and the times.
    """

    stored: ray.ObjectRef
    name: str
    cpus: float
    reporter: Reporter | None

    def load(self) -> LoadedModel:
        with collecting_rarely():
            function = load_job(self.stored, self.cpus)()
        note_modules()
        # Last, so that what loading needed only for a moment has gone back to the system.
        process.keep_freed_memory()
        return function

    def score(
        self, loaded: Callable[[], LoadedModel], block: pa.Table, thread: ModelThread | None = None
    ) -> Iterator[pa.Table]:
        """A block's outputs. With `thread`, that is the one which loads the model and calls it."""
        from ray_torchsource._ray.attempts import Attempt

        if not block.num_rows:
            return
        attempt = Attempt.current()
        with compat.blaming_the_data(), attempt.on_block(self.name, "Lower its batch sizes.") as draws:
            if thread is None:
                outputs = outputs_of(loaded(), block, draws)
            else:
                outputs = thread.outputs_of(block, draws)
            with closing(outputs):
                for table, seconds in outputs:
                    if self.reporter is not None and seconds:
                        key = (attempt.task, attempt.blocks[self.name]) if attempt.task else None
                        self.reporter.send(0 if table is None else table.num_rows, seconds, key=key)
                        self.reporter.flush()
                    if table is not None:
                        loaded().note_sent(table)
                        yield table


class Predict:
    """An actor. With `overlaps`, it takes several calls at once. Importing it does not import torch."""

    def __init__(self, stage: ModelStage, overlaps: bool) -> None:
        self._stage = stage
        self._function: LoadedModel | None = None
        self._thread = ModelThread(self._loaded) if overlaps else None
        with collecting_rarely():
            import ray_torchsource._ray.predict.blocks  # noqa: F401

            gc.freeze()  # Modules live as long as the process.

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        yield from self._stage.score(self._loaded, block, self._thread)

    def _loaded(self) -> LoadedModel:
        # In a call, since only there does a model that ends the process get noticed.
        self._function = self._function or self._stage.load()
        return self._function


@dataclass
class _Loaded:
    """A model that this worker keeps between the tasks of one pass. `task` is the last that used it."""

    function: LoadedModel
    pass_id: str
    task: str
    used: float = field(default_factory=time.monotonic)


_models: dict[str, _Loaded] = {}
_lock = threading.RLock()
ON_EDITED_CODE.append(_models.clear)
atexit.register(_models.clear)  # Closing a model needs modules that Python takes down after this.


def score_in_task(stage: ModelStage, block: pa.Table) -> Iterator[pa.Table]:
    def loaded() -> LoadedModel:
        key = stage.stored.hex()
        task, _ = compat.task_attempt()
        if key in _models and _models[key].task != task:
            prepare_worker(stage.cpus)
        # The files that the model was loaded from may have changed since an earlier pass.
        if key in _models and _models[key].pass_id != compat.current_pass():
            del _models[key]
        if key not in _models:
            # Models that one fused task uses stay side by side.
            for other in [other for other, model in _models.items() if model.task != task]:
                del _models[other]
            _models[key] = _Loaded(stage.load(), compat.current_pass(), task)
            threading.Thread(target=_free_once_idle, args=(key, _models[key].used), daemon=True).start()
        _models[key].task = task
        return _models[key].function

    with _lock:
        try:
            yield from stage.score(loaded, block)
        finally:
            if model := _models.get(stage.stored.hex()):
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
