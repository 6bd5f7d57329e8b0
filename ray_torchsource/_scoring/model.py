"""A user's model, borrowed for a job: on its device, tuned, and given back as it was."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn

from ray_torchsource._core.device import resolve_device
from ray_torchsource._core.errors import is_out_of_memory
from ray_torchsource._core.seeding import RandomStream
from ray_torchsource._core.timing import Stopwatch
from ray_torchsource._core.tree import cast, summary
from ray_torchsource._scoring.inputs import Arguments, Batch, choose_arguments
from ray_torchsource._scoring.outputs import (
    Outputs,
    agree,
    check_rows,
    has_floats,
    join_outputs,
    name_outputs,
)
from ray_torchsource._scoring.running import run_batches
from ray_torchsource._scoring.tuning import ROUNDING, Tuner
from ray_torchsource._scoring.weights import weights_digest

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Calling:
    """How a model is called: the arguments of `predict` with these names. Empty `inputs` are all fields."""

    inputs: Sequence[str] | None = None
    postprocess: Callable[[Any, Any], Any] | None = None
    autocast: bool | torch.dtype | None = None
    device: str | torch.device | None = "auto"
    dtype: torch.dtype | None = None  # For the inputs. Only the command sets it.


class Model:
    def __init__(self, module: nn.Module, calling: Calling) -> None:
        self._module, self._calling = module, calling
        self.weights = weights_digest(module)
        homes = list(dict.fromkeys(tensor.device for tensor in chain(module.parameters(), module.buffers())))
        placed = [home for home in homes if home.type not in ("cpu", "meta")]
        # A model that its user has put on accelerators stays there, and may span several.
        stays = bool(placed) and calling.device == "auto"
        self.device = placed[0] if stays else resolve_device(calling.device)
        self._home = None if stays or homes in ([], [self.device]) else homes[0]
        self._modes = [(layer, layer.training) for layer in module.modules()]
        self._tuner = Tuner(module, self.device)
        is_half = any(weight.dtype in (torch.float16, torch.bfloat16) for weight in module.parameters())
        # How far one row's outputs can differ between two runs. A GPU's convolutions round to TF32.
        self.tolerance = 5e-2 if calling.autocast or is_half else 1e-4 if self.device.type == "cpu" else 5e-3
        self.arguments: Arguments | None = None
        self._left_out: set[str] = set()
        self._most_rows: int | None = None
        try:
            (module.to(self.device) if self._home else module).eval()
        except BaseException:
            self.give_back()
            raise

    def give_back(self) -> None:
        self._tuner.undo()
        if self._home:
            self._module.to(self._home)
        for layer, training in self._modes:
            layer.training = training

    def score(self, batches: Iterable[Batch | None], watch: Stopwatch) -> Iterator[Outputs]:
        """One output for each batch, and an empty one for a None. It may read ahead."""
        return self._run(self._call_tuned, batches, watch)

    def score_alone(self, batch: Batch, *, raw: bool = False) -> Outputs:
        """Under fixed draws, so that even a model that samples gives the same answer each time."""
        devices = [self.device] if self.device.type == "cuda" else []
        with RandomStream(0), torch.random.fork_rng(devices):
            for device in devices:
                torch.cuda.default_generators[device.index].manual_seed(0)
            return next(self._run(partial(self._call, raw=raw), [batch], Stopwatch()))

    def ignores_padding(self, alone: Sequence[Batch], padded: Batch) -> bool:
        """Whether the rows of `alone` get the same outputs as the first rows of `padded`."""

        def agreeing(raw: bool) -> Outputs | None:
            together = self.score_alone(padded, raw=raw)
            for row, batch in enumerate(alone):
                its = {name: column[row : row + 1] for name, column in together.items()}
                if not agree(self.score_alone(batch, raw=raw), its, max(ROUNDING, self.tolerance / 3)):
                    return None
            return together

        if (outputs := agreeing(raw=False)) is None:
            return False
        # Classes can agree by chance, so then the model's own outputs have to.
        return has_floats(outputs) or bool(agreeing(raw=True))

    def _run(
        self, call: Callable[[Batch], Outputs], batches: Iterable[Batch | None], watch: Stopwatch
    ) -> Iterator[Outputs]:
        needed = (batch and self._needed(batch) for batch in batches)
        return run_batches(
            lambda batch: call(batch) if batch else {},
            needed,
            self.device,
            autocast=self._calling.autocast,
            watch=watch,
        )

    def _needed(self, batch: Batch) -> Batch:
        """Without the fields that nothing on the device will look at."""
        self.arguments = self.arguments or choose_arguments(self._module, batch, self._calling.inputs)
        if self._calling.dtype:
            batch = replace(batch, value=cast(batch.value, self._calling.dtype, "dtype"))
        if self._calling.postprocess or (fields := batch.fields()) is None:
            return batch
        return replace(batch, value={name: fields[name] for name in self.arguments.names}, names=None)

    def _call_tuned(self, batch: Batch) -> Outputs:
        while True:
            size = min(batch.rows, self._most_rows or batch.rows)
            parts = (
                [batch]
                if size == batch.rows
                else [batch.slice(at, at + size) for at in range(0, batch.rows, size)]
            )
            try:
                return join_outputs([self._tuner.run(part, self._call, spare=True) for part in parts])
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                self._halve(batch, size, error)

    def _halve(self, batch: Batch, size: int, error: Exception) -> None:
        try:
            batch.slice(0, 1)
        except TypeError:
            raise MemoryError(f"Scoring ran out of memory. Lower batch_size (now {size}).") from error
        if size == 1:
            raise MemoryError(
                "Scoring a single row ran out of memory. Try autocast, or a larger device."
            ) from error
        if self._most_rows is None:
            logger.warning(
                "A batch of %d rows ran out of memory, so batches are halved until they fit.", size
            )
        self._most_rows = (size + 1) // 2

    def _call(self, batch: Batch, *, raw: bool = False) -> Outputs:
        assert self.arguments is not None
        try:
            output = self.arguments.call(self._module, batch)
        except Exception as error:
            fields = batch.fields()
            given = batch.value if fields is None else {name: fields[name] for name in self.arguments.names}
            error.add_note(f"The model's input was {summary(given)}. inputs and collate_fn shape it.")
            raise
        if self._calling.postprocess and not raw:
            output = self._calling.postprocess(output, batch.value)
        outputs = name_outputs(output, left_out=self._left_out, one_row=batch.rows == 1)
        check_rows(outputs, batch.rows)
        return outputs
