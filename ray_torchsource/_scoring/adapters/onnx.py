"""The adapter for an ONNX Runtime session."""

from typing import Any

import numpy as np
import torch

from ray_torchsource._core.checks import is_instance
from ray_torchsource._scoring.adapters.base import Adapter, Calling
from ray_torchsource._scoring.fixed_size import in_batches_of
from ray_torchsource._scoring.inputs import ATTENTION_MASK, Batch, as_matrix, sole_input

_FLOATS = {"tensor(float16)": torch.float16, "tensor(float)": torch.float32, "tensor(double)": torch.float64}


class OnnxSession(Adapter):
    """Runs the session on the fields that its graph names. Several outputs keep the graph's names."""

    def __init__(self, model: Any, calling: Calling) -> None:
        super().__init__(model, calling)
        self._inputs = {node.name: node for node in model.get_inputs()}
        self._outputs = [node.name for node in model.get_outputs()]
        sizes = [node.shape[0] for node in self._inputs.values() if node.shape]
        self._size = sizes[0] if sizes and type(sizes[0]) is int and sizes[0] > 0 else None

    @staticmethod
    def takes(model: Any, calling: Calling) -> bool:
        return is_instance(model, "onnxruntime", "InferenceSession")

    def __call__(self, batch: Batch) -> Any:
        return in_batches_of(self._size, self._run, batch)

    def input_names(self, batch: Batch) -> tuple[str, ...]:
        fields = batch.fields()
        if fields is None or self.calling.inputs:
            return super().input_names(batch)
        if all(name in fields for name in self._inputs):
            return tuple(self._inputs)
        if batch.names is not None:
            return batch.names[: len(self._inputs)]
        if len(self._inputs) == 1 and (name := sole_input(fields)) is not None:
            return (name,)
        raise ValueError(
            f"The ONNX model takes {list(self._inputs)}, but the batch has the fields {list(fields)}. Name "
            "one field for each with inputs=, in that order."
        )

    def takes_mask(self) -> bool:
        return ATTENTION_MASK in self._inputs and ATTENTION_MASK in (self.calling.inputs or self._inputs)

    def is_half_precision(self) -> bool:
        return any(node.type == "tensor(float16)" for node in self.model.get_outputs())

    def _run(self, batch: Batch) -> Any:
        feed = {name: _as_array(value, self._inputs[name].type) for name, value in self._feed(batch).items()}
        outputs = self.model.run(None, feed)
        return outputs[0] if len(outputs) == 1 else dict(zip(self._outputs, outputs, strict=True))

    def _feed(self, batch: Batch) -> dict[str, Any]:
        """The value for each of the graph's inputs."""
        first = next(iter(self._inputs))
        if (fields := batch.fields()) is None:
            return {first: batch.value}
        chosen = {name: fields[name] for name in self.input_names(batch)}
        if chosen.keys() <= self._inputs.keys():
            return chosen
        if len(chosen) == len(self._inputs):
            return dict(zip(self._inputs, chosen.values(), strict=True))
        if len(self._inputs) == 1:
            return {first: as_matrix(chosen, _FLOATS.get(self._inputs[first].type))}
        raise ValueError(
            f"The ONNX model takes {list(self._inputs)}, but was given the fields {list(chosen)}."
        )


def _as_array(value: Any, onnx_type: str) -> Any:
    """Python's numbers are collated with 64 bits, so those take the width that the graph asks for."""
    if not isinstance(value, torch.Tensor):
        if onnx_type != "tensor(string)":
            raise TypeError(
                f"The ONNX model takes a {onnx_type}, but these rows make no tensor. Each must hold numbers, "
                "in the same shape."
            )
        return np.array(value, dtype=object)
    if value.dtype == torch.float64 and onnx_type in _FLOATS:
        value = value.to(_FLOATS[onnx_type])
    elif value.dtype == torch.int64 and onnx_type == "tensor(int32)" and value.int().long().equal(value):
        value = value.int()
    return value.contiguous().numpy()
