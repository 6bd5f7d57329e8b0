"""The predictor for PyTorch models."""

import logging
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import pyarrow as pa
import torch
from ray.data.preprocessor import Preprocessor
from ray.train import Checkpoint

from ray_torchsource._columns.tensors import as_tensor
from ray_torchsource._core.device import resolve_device
from ray_torchsource._core.timing import Stopwatch
from ray_torchsource._core.tree import Dtypes, cast, check_dtypes, map_leaves, summary
from ray_torchsource._ray.blocks.exporting import to_batch
from ray_torchsource._ray.blocks.importing import ARRAY_COLUMN, from_batch
from ray_torchsource._ray.checkpoint.models import ModelOrFactory
from ray_torchsource._ray.checkpoint.torch_checkpoint import TorchCheckpoint
from ray_torchsource._ray.predict.outputs import to_table
from ray_torchsource._ray.predict.predictor import Predictor
from ray_torchsource._scoring.adapters.base import Adapter, Calling
from ray_torchsource._scoring.borrowing import gpus_of
from ray_torchsource._scoring.inputs import Batch, argument_names
from ray_torchsource._scoring.outputs import Outputs
from ray_torchsource._scoring.reentrancy import stays_as_it_is
from ray_torchsource._scoring.running import check_autocast
from ray_torchsource._scoring.scorer import Raised, Scorer

logger = logging.getLogger(__name__)


class TorchPredictor(Predictor):
    """Runs a `torch.nn.Module` in eval mode, without gradients.

    Args:
        model: It is moved to the device, unless `use_gpu` finds it spread over several GPUs.
        preprocessor: What each batch goes through first.
        use_gpu: Score on this process's GPU.
        collate_fn: Turns a dict of NumPy columns into the model's input.
        autocast: True for the device's usual half precision, or a dtype.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        preprocessor: Preprocessor | None = None,
        use_gpu: bool = False,
        *,
        collate_fn: Callable[[dict[str, Any]], Any] | None = None,
        autocast: bool | torch.dtype | None = None,
    ) -> None:
        super().__init__(preprocessor)
        if not isinstance(model, torch.nn.Module):
            raise TypeError(
                f"model must be a torch.nn.Module, but got {summary(model)}. "
                "For a state dict or a factory, make a TorchCheckpoint and call from_checkpoint."
            )
        check_options(collate_fn=collate_fn, autocast=autocast)
        self.use_gpu = use_gpu
        self.device = resolve_device("auto" if use_gpu else None)
        if use_gpu and self.device.type == "cpu":
            logger.warning("A GPU was asked for, but this process has none. Scoring on the CPU.")
        if use_gpu and len(gpus_of(model)) > 1:  # It may fit on no single one.
            self.device = next(model.parameters()).device
        else:
            model.to(self.device)
        self.model = model.eval()
        self._argument_names = argument_names(model)
        self._collate_fn = collate_fn
        # Without a cycle, a worker frees the model as soon as it lets go of the predictor.
        self._scorer = Scorer(_CallModel(weakref.proxy(self), Calling(autocast=autocast)))
        self._is_sped_up = False

    @classmethod
    def from_checkpoint(
        cls,
        checkpoint: Checkpoint,
        model: ModelOrFactory | None = None,
        use_gpu: bool = False,
        **options: Any,
    ) -> "TorchPredictor":
        """Builds the predictor, with the checkpoint's preprocessor.

        Args:
            checkpoint: A `TorchCheckpoint`, or a Ray checkpoint with a state dict file.
            model: For a state dict, the module that receives it, or a function that returns one.
            use_gpu, **options: As for the constructor.
        """
        checkpoint = as_torch_checkpoint(checkpoint)
        module, preprocessor = checkpoint.get_model(model), checkpoint.get_preprocessor()
        return cls(model=module, preprocessor=preprocessor, use_gpu=use_gpu, **options)

    @classmethod
    def preferred_batch_format(cls) -> str:
        return "numpy"

    def call_model(self, inputs: Any) -> Any:
        """Runs the model. Override it to adapt inputs or outputs.

        Args:
            inputs: One batch, on the model's device.
        """
        if isinstance(inputs, Mapping) and inputs.keys() <= self._argument_names:
            return self.model(**inputs)
        return self.model(*inputs) if type(inputs) is tuple else self.model(inputs)

    def predict(self, data: Any, dtype: Dtypes = None) -> Any:  # type: ignore[override]
        """Scores one batch.

        Args:
            data: An array, a dict of arrays or a DataFrame.
            dtype: Casts every feature, or is a dict that casts some.
        """
        return super().predict(data, dtype=dtype)

    def _predict_numpy(self, data: Any, dtype: Dtypes = None) -> Any:  # type: ignore[override]
        table = from_batch(data if isinstance(data, Mapping) else {ARRAY_COLUMN: data})
        return to_batch(to_table(list(self._run([table], Stopwatch(), dtype))), "numpy")

    def _score(self, tables: Iterable[pa.Table], watch: Stopwatch, **kwargs: Any) -> Iterator[Any]:
        steps = ("predict", "_predict_numpy", "_predict_pandas")
        if self._preprocessor is not None or any(self._overrides(step, TorchPredictor) for step in steps):
            return super()._score(tables, watch, **kwargs)
        if not self._is_sped_up:  # Only here, on a worker, can nobody train the model afterwards.
            self.model = self._scorer.adapter.backend.faster(self.model, self._is_fixed)
            self._is_sped_up = True
        return self._run(tables, watch, **kwargs)

    def _is_fixed(self) -> bool:
        """A subclass's code or a `collate_fn` might write to the weights."""
        if type(self) is not TorchPredictor:
            return False
        return stays_as_it_is(self.model, self._collate_fn)

    def _run(self, tables: Iterable[pa.Table], watch: Stopwatch, dtype: Dtypes = None) -> Iterator[Outputs]:
        check_options(dtype=dtype)

        def collate(table: pa.Table) -> Batch:
            with watch.phase("conversion"):
                return Batch(self._inputs(table, dtype), table.num_rows)

        batches = (_TableBatch(table, collate) for table in watch.timed("conversion", tables))
        for _, answer in self._scorer.score(batches, watch):
            if isinstance(answer, Raised):
                raise answer.error
            yield answer

    def _inputs(self, table: pa.Table, dtype: Dtypes) -> Any:
        if self._collate_fn is None:
            inputs = {name: _dense(name, column) for name, column in to_batch(table, "torch").items()}
        else:
            inputs = map_leaves(as_tensor, self._collate_fn(to_batch(table, "numpy")))
        inputs = cast(inputs, dtype, "dtype")
        if isinstance(inputs, Mapping) and len(inputs) == 1:
            ((name, column),) = inputs.items()
            # A collate_fn that names an argument may mean one that is not the first.
            if self._collate_fn is None or name not in self._argument_names:
                return column
        return inputs


class _CallModel(Adapter):
    """The adapter whose model is a `TorchPredictor`, so that a subclass's `call_model` is what runs."""

    input_arguments = "feature_columns, dtype and collate_fn"

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.model.device

    def __call__(self, batch: Batch) -> Any:
        return self.model.call_model(batch.value)

    def modules(self) -> list[torch.nn.Module]:
        return [self.model.model]


@dataclass
class _TableBatch:
    """Rows of a table as the scorer's `Divisible`. They are collated only once it is known that they fit."""

    table: pa.Table
    collate: Callable[[pa.Table], Batch]

    @property
    def batch(self) -> Batch:
        return self.collate(self.table)

    def __len__(self) -> int:
        return self.table.num_rows

    def split(self, cuts: Sequence[int]) -> Iterator["_TableBatch"]:
        for start, stop in pairwise([0, *cuts, len(self)]):
            yield _TableBatch(self.table[start:stop], self.collate)


def as_torch_checkpoint(checkpoint: Checkpoint | None) -> TorchCheckpoint:
    if isinstance(checkpoint, TorchCheckpoint):
        return checkpoint
    if checkpoint is None or not (hasattr(checkpoint, "path") and hasattr(checkpoint, "filesystem")):
        raise TypeError(
            f"checkpoint must be a TorchCheckpoint or a Ray checkpoint, but got {summary(checkpoint)}. "
            "Use TorchCheckpoint.from_uri(path) for a folder, or TorchCheckpoint.from_model(model)."
        )
    return TorchCheckpoint(checkpoint.path, checkpoint.filesystem)


def check_options(*, collate_fn: Any = None, autocast: Any = None, dtype: Any = None, **_: Any) -> None:
    if collate_fn is not None and not callable(collate_fn):
        raise TypeError(f"collate_fn must be a function of one batch, but got {collate_fn!r}.")
    check_autocast(autocast)
    check_dtypes("dtype", dtype)


def _dense(name: str, column: Any) -> torch.Tensor:
    if isinstance(column, torch.Tensor):
        return column
    raise ValueError(
        f"The feature column {name!r} cannot be stacked into a tensor: it holds {_obstacle(column)}. "
        "Pass collate_fn to from_checkpoint to pad or encode it, or leave it out of feature_columns."
    )


def _obstacle(column: Any) -> str:
    if any(row is None for row in column):
        return "nulls"
    shapes = sorted({tuple(row.shape) for row in column if hasattr(row, "shape")})
    if len(shapes) > 1:
        return f"ragged rows, of shapes such as {shapes[0]} and {shapes[-1]}"
    if isinstance(column[0], list):
        return "lists that are ragged or hold more than numbers"
    return f"values of type {type(column[0]).__name__}"
