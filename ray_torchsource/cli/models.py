"""What the `predict` command makes of its MODEL and its `--collate-fn`."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import click
import numpy as np
import pyarrow as pa

from ray_torchsource._columns.builder import BlockBuilder
from ray_torchsource._columns.decode import decode
from ray_torchsource._columns.types import is_number
from ray_torchsource._core.storage import is_uri, locate
from ray_torchsource._scoring.weights import read_state, with_weights
from ray_torchsource.cli.arguments import load

_WEIGHTS = (".pt", ".pth", ".safetensors")


def open_model(name: str, build: Any, *, trust: bool) -> Any:
    """A factory or a checkpoint. `build` is what `--model` names."""
    if ":" in name and not (is_uri(name) or os.path.exists(name)):
        return load(name, "MODEL")
    try:
        filesystem, path = locate(name)
        if path.lower().endswith(_WEIGHTS) and filesystem.get_file_info(path).is_file:
            if build is None:
                raise ValueError(
                    f"{path} holds only weights. Pass --model, the function that builds the model."
                )
            with filesystem.open_input_file(path) as file:
                return partial(with_weights, build, read_state(path, file.read_buffer()))
        from ray_torchsource._ray.checkpoint.torch_checkpoint import TorchCheckpoint

        (checkpoint := TorchCheckpoint.from_uri(name, trust=trust))._check_trust()
        return checkpoint
    except (OSError, ValueError) as error:
        raise click.BadParameter(str(error), param_hint="MODEL") from error


@dataclass(frozen=True)
class OnColumns:
    """A DataLoader's `collate_fn` around a `TorchPredictor`'s, which takes the features as NumPy columns."""

    function: Callable[[dict[str, np.ndarray]], Any]
    column_names: Sequence[str] | None
    features: Sequence[str] | None

    def __call__(self, samples: list[Any]) -> Any:
        names = (
            None if isinstance(samples[0], Mapping) else self.column_names
        )  # A preprocessor has named them.
        builder = BlockBuilder(column_names=names, select=self.features)
        builder.add(samples, range(len(samples)))
        batch = self.function({name: _in_numpy(column) for name, column in builder.finish().items()})
        return batch if isinstance(batch, Mapping) or type(batch) is tuple else (batch,)


def _in_numpy(column: np.ndarray | pa.Array) -> np.ndarray:
    if isinstance(column, np.ndarray):
        return column
    if is_number(column.type) and not column.null_count:
        return column.to_numpy(zero_copy_only=False, writable=True)
    return np.fromiter(decode(column, typed=True), object, len(column))
