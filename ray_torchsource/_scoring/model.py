"""A user's model, as a job calls it: from batches to named outputs."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from ray_torchsource._core.timing import Stopwatch
from ray_torchsource._core.tree import cast, copied, summary
from ray_torchsource._scoring.adapters import ATTENTION_MASK, adapter_for, set_up
from ray_torchsource._scoring.borrowing import borrowed
from ray_torchsource._scoring.channels_last import with_channels_last
from ray_torchsource._scoring.inputs import Batch
from ray_torchsource._scoring.outputs import OutputKinds, Outputs, check_rows, name_outputs
from ray_torchsource._scoring.padding import PaddingWatch
from ray_torchsource._scoring.running import run_batches


@dataclass(frozen=True)
class Calling:
    """How a model is called: the arguments of `predict` with these names."""

    inputs: Sequence[str] | None = None
    postprocess: Callable[[Any, Any], Any] | None = None
    autocast: bool | torch.dtype | None = None
    device: str | torch.device | None = "auto"
    dtype: torch.dtype | None = None  # For the inputs. Only the command sets it.


class Raised:
    """Stands for the outputs of a batch on which the model or `postprocess` raised."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Model:
    """It borrows the module until `close`.

    Args:
        module: The user's.
        calling: How it is called.
        spares_batches: Leave each batch as it is, even if the model writes to its input.
    """

    def __init__(self, module: nn.Module, calling: Calling, *, spares_batches: bool) -> None:
        self._calling = calling
        self._spares_batches = spares_batches
        self.output_kinds = OutputKinds(settles_doubts=True)
        self.input_names: tuple[str, ...] = ()
        self.shows_padding: bool | None = None  # None until a batch with an attention mask has been scored.
        set_up(module)
        with contextlib.ExitStack() as stack:
            self.device = stack.enter_context(borrowed(module, calling.device))
            faster = with_channels_last(module, autocast=bool(calling.autocast))
            self._adapter = adapter_for(faster, calling.inputs)
            self.close = stack.pop_all().close
        self.tolerance = _rounding(module, self.device, calling)

    def score(self, batches: Iterable[Batch | None], watch: Stopwatch) -> Iterator[Outputs | Raised]:
        """One answer for each batch, and empty outputs for a None. It may read ahead."""
        prepared = (batch and self._prepared(batch) for batch in batches)
        return run_batches(self._call, prepared, self.device, autocast=self._calling.autocast, watch=watch)

    def _prepared(self, batch: Batch) -> Batch:
        self.input_names = self._adapter.input_names(batch)
        if self._calling.dtype:
            batch = replace(batch, value=cast(batch.value, self._calling.dtype, "dtype"))
        fields = batch.fields()
        # Other fields need not go to the device.
        if self.input_names and fields and not self._calling.postprocess:
            needed = {name: fields[name] for name in self.input_names if name in fields}
            batch = replace(batch, value=needed, names=None)
        if self._spares_batches and self.device.type == "cpu":  # Another device gets a copy anyway.
            batch = replace(batch, value=copied(batch.value))
        return batch

    def _call(self, batch: Batch | None) -> Outputs | Raised:
        if batch is None:
            return {}
        try:
            output = self._adapter(batch)
        except Exception as error:
            error.add_note(
                f"The model's input was {self._input_in_words(batch)}. inputs and collate_fn shape it."
            )
            return Raised(error)
        mask = (batch.fields() or {}).get(ATTENTION_MASK) if self.shows_padding is None else None
        padding = PaddingWatch(mask) if isinstance(mask, torch.Tensor) and mask.ndim == 2 else None
        if self._calling.postprocess:
            try:
                with padding or contextlib.nullcontext():
                    output = self._calling.postprocess(output, batch.value)
            except Exception as error:
                return Raised(error)
        outputs = name_outputs(output, kinds=self.output_kinds, one_row=batch.rows == 1)
        check_rows(outputs, batch.rows)
        if padding is not None:
            self.shows_padding = padding.shows_padding(outputs)
        return outputs

    def _input_in_words(self, batch: Batch) -> str:
        fields = batch.fields()
        if fields is None or not self.input_names:
            return summary(batch.value)
        return summary({name: fields.get(name) for name in self.input_names})


def _rounding(module: nn.Module, device: torch.device, calling: Calling) -> float:
    """How far one row's outputs can differ between two runs, as a share of the largest."""
    if calling.autocast or any(
        weight.dtype in (torch.float16, torch.bfloat16) for weight in module.parameters()
    ):
        return 5e-2
    return 1e-4 if device.type == "cpu" else 5e-3  # A GPU's convolutions round to TF32.
