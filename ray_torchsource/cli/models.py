"""What the `predict` command makes of its MODEL."""

import os
from functools import partial
from typing import Any

import click

from ray_torchsource._core.storage import is_uri, locate
from ray_torchsource._scoring.weights import read_state, with_weights
from ray_torchsource.cli.arguments import load

_WEIGHTS = (".pt", ".pth", ".safetensors")


def open_model(name: str, build: Any, *, trust: bool) -> Any:
    """A model, a factory or a checkpoint. `build` is what `--model` names."""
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
