"""The adapter for a program from `torch.export`."""

from typing import Any

import torch

from ray_torchsource._core.checks import is_instance
from ray_torchsource._scoring.adapters.base import Calling
from ray_torchsource._scoring.adapters.module import Forward
from ray_torchsource._scoring.fixed_size import in_batches_of
from ray_torchsource._scoring.inputs import Batch


class Exported(Forward):
    """Calls the program's module, with the batch size that it was exported for if it takes no other."""

    def __init__(self, model: Any, calling: Calling) -> None:
        super().__init__(model.module(), calling)
        self._size = _fixed_batch_size(model)

    @staticmethod
    def takes(model: Any, calling: Calling) -> bool:
        return is_instance(model, "torch.export", "ExportedProgram")

    def __call__(self, batch: Batch) -> Any:
        return in_batches_of(self._size, super().__call__, batch)


def _fixed_batch_size(program: Any) -> int | None:
    names = program.graph_signature.user_inputs
    examples = [node.meta.get("val") for node in program.graph.nodes if node.name in names]
    sizes = [value.shape[0] for value in examples if isinstance(value, torch.Tensor) and value.ndim]
    return sizes[0] if sizes and type(sizes[0]) is int else None
