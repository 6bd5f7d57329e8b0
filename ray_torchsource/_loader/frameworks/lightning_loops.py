"""The loader in the loops of Lightning's Trainer.

The Trainer treats our loader as any iterable, and tells it nothing. So we find the loop among our callers.
"""

import sys
from collections import deque
from collections.abc import Iterator
from importlib import import_module
from traceback import walk_stack
from typing import Any

import torch

from ray_torchsource._core.checks import is_instance
from ray_torchsource._core.torch_compat.versions import warn_if_untested
from ray_torchsource._loader.frameworks import twins
from ray_torchsource._loader.frameworks.fillers import is_filler
from ray_torchsource._loader.frameworks.undoing import undone
from ray_torchsource._loader.passes import Reading
from ray_torchsource._loader.source import Piece

_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")
# A loop reaches a loader through these modules. Through any other, it is calling the user's code.
_READERS = (".loops.", ".utilities.combined_loader", ".utilities.data", ".connectors.data_connector")
# The step of each loop that evaluates.
_STEPS = {"_EvaluationLoop": "_evaluation_step", "_PredictionLoop": "_predict_step"}
_TRAINING_LOOPS = ("_FitLoop", "_TrainingEpochLoop")


def calling_loop() -> Any:
    """The Trainer's loop that is asking for a loader's length, sampler or batches, if one is."""
    if "lightning.pytorch" not in sys.modules and "pytorch_lightning" not in sys.modules:
        return None
    for frame, _ in walk_stack(sys._getframe(1)):
        module = frame.f_globals.get("__name__", "")
        package = module.partition(".")[0]
        if package in _PACKAGES:
            if not any(part in module for part in _READERS):
                return None
            if frame.f_code.co_qualname.partition(".")[0] in (*_STEPS, *_TRAINING_LOOPS):
                warn_if_untested(package)
                return frame.f_locals["self"]
    return None


def evaluates(loop: Any) -> bool:
    return any(hasattr(loop, step) for step in _STEPS.values())


def begin_training(loop: Any) -> None:
    _LoggedValues.of(loop.trainer.fit_loop.epoch_loop._results)


def evaluation_pieces(loader: Any, loop: Any, reading: Reading) -> Iterator[Piece]:
    """One pass for a validation, test or predict loop."""
    twin = twins.twin_of(loader)
    twin._ties.spares_fillers = True
    # The fetcher stays a batch ahead where it knows no length.
    twin._ties.read_ahead = lambda: int(getattr(loop._data_fetcher, "length", None) is None)
    twin._ties.seen_indices = []
    step = _Step.of(loop)
    for piece in twins.pieces_of(loader, twin, reading):
        if piece.error is None:
            step.waiting.append((loader, piece))
            if step.predicts and piece.indices is not None:
                twin._ties.seen_indices.append(piece.indices)
        yield piece


def batch_sampler(loader: Any, loop: Any) -> Any:
    """What a prediction writer's indices come from. It hides the user's sampler, whose epoch must stay."""
    twin = loader._ties.twin
    if twin is None or not twin._ties.seen_indices:
        return None
    overrides = import_module(type(loop).__module__.partition(".loops.")[0] + ".overrides.distributed")
    wrapper = object.__new__(overrides._IndexBatchSamplerWrapper)
    wrapper.seen_batch_indices = twin._ties.seen_indices
    return wrapper


class _Step:
    """Stands in for a loop's step. It runs a filler for its collectives, and keeps nothing of it."""

    def __init__(self, loop: Any, name: str) -> None:
        self._loop = loop
        self._name = name
        self.predicts = name == "_predict_step"
        # The latest batches, with their loaders. The loop reads at most one ahead.
        self.waiting: deque[tuple[Any, Piece]] = deque(maxlen=2)

    @classmethod
    def of(cls, loop: Any) -> "_Step":
        name = next(step for step in _STEPS.values() if hasattr(loop, step))
        if not isinstance(getattr(loop, name), cls):
            setattr(loop, name, cls(loop, name))
        if name == "_evaluation_step":
            _LoggedValues.of(loop._results)
        return getattr(loop, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Step, (self._loop, self._name)

    def __call__(self, batch: Any, *arguments: Any) -> None:
        if not self._is_filler(batch):
            self._run(batch, *arguments)
        elif self.predicts:
            self._predict_filler(batch, *arguments)
        else:
            self._evaluate_filler(batch, *arguments)

    def _run(self, *arguments: Any) -> None:
        getattr(type(self._loop), self._name)(self._loop, *arguments)

    def _is_filler(self, batch: Any) -> bool:
        if not any(piece.batch is batch for _, piece in self.waiting):
            return False
        while True:
            loader, piece = self.waiting.popleft()
            if piece.batch is batch:
                twins.describe(loader, piece)
                return is_filler(piece)

    def _evaluate_filler(self, *arguments: Any) -> None:
        logged = _LoggedValues.of(self._loop._results)
        logged.is_filler = True
        try:
            with undone(self._keepers()):
                self._run(*arguments)
        finally:
            logged.is_filler = False

    def _predict_filler(self, batch: Any, batch_idx: int, dataloader_idx: int, *others: Any) -> None:
        """No callback sees it, since any of them may be writing the predictions."""
        loop, trainer = self._loop, self._loop.trainer
        kept = loop._predictions[dataloader_idx]
        count = len(kept)
        callbacks = trainer.callbacks
        trainer.callbacks = []
        try:
            with undone(self._keepers()):
                self._run(batch, batch_idx, dataloader_idx, *others)
        finally:
            trainer.callbacks = callbacks
        del kept[count:]

    def _keepers(self) -> list[Any]:
        """The objects in which a step may keep its results."""
        trainer = self._loop.trainer
        module = trainer.lightning_module
        callbacks = [each for each in trainer.callbacks if not type(each).__module__.startswith(_PACKAGES)]
        parts = list(module.modules())
        for callback in callbacks:
            for value in vars(callback).values():
                parts += value.modules() if isinstance(value, torch.nn.Module) else ()
        metrics = [part for part in parts if is_instance(part, "torchmetrics", "Metric")]
        return [module, *callbacks, *metrics]


class _LoggedValues:
    """Stands in for the method through which `self.log` adds a value to an epoch's."""

    def __init__(self, results: Any) -> None:
        self._results = results
        self.is_filler = False

    @classmethod
    def of(cls, results: Any) -> "_LoggedValues":
        if not isinstance(results.update_metrics, cls):
            results.update_metrics = cls(results)
        return results.update_metrics

    @torch.compiler.disable
    def __call__(self, key: str, value: Any, batch_size: int) -> None:
        metric = self._results[key]
        if hasattr(metric, "cumulated_batch_size"):
            # Lightning averages the ranks' counts in their own type, which would turn 50.5 rows into 50.
            metric.cumulated_batch_size = metric.cumulated_batch_size.to(metric.value.dtype)
        update = type(self._results).update_metrics
        if not (self.is_filler and metric.is_tensor):
            update(self._results, key, value, batch_size)
            return
        before = metric.value
        if metric.meta.is_sum_reduction:
            value = torch.zeros_like(value)
        update(self._results, key, value, 0)  # It runs the step's collective, if there is one.
        metric.value = before
