"""What the scorer asks of any kind of model."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ray_torchsource._scoring.backend.backend import Backend
from ray_torchsource._scoring.inputs import Batch
from ray_torchsource._scoring.signatures import wants_samples


@dataclass(frozen=True)
class Calling:
    """How a model is called: the arguments of `predict` with these names."""

    inputs: Sequence[str] | None = None
    postprocess: Callable[..., Any] | None = None
    autocast: bool | torch.dtype | None = None
    device: str | torch.device | None = "auto"
    dtype: torch.dtype | None = None  # For the inputs. Only the command sets it.
    call: Callable[..., Any] | None = None
    precision: str | None = None
    # For int8. The job fills it before it scores, and every copy of this `Calling` shares it.
    calibration: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def wants_samples(self) -> bool:
        return wants_samples(self.call) or wants_samples(self.postprocess)


class Adapter:
    """One kind of model. The defaults suit any object that takes its batches on the CPU.

    A subclass gives `takes` and `__call__`. This one is for a library that makes its own batches:

        class Encode(Adapter):
            collates = True

            @staticmethod
            def takes(model, calling):
                return is_instance(model, "encoders", "Encoder")

            def __call__(self, batch):
                return self.model.encode(batch.value)

    Attributes:
        collates: Without a `collate_fn`, a batch's value is the list of its samples, as they are.
        runs_users_code: Code of the user's stands between the batch and the model, and may drop the mask.
        backend: Its faster kernels. The scorer runs each call inside it.
        device: Where the scorer puts each batch. `opened` may change it.
        moves_batches: False leaves each batch where the dataset or `collate_fn` has put it.
        input_arguments: The user's arguments that shape the model's input, for an error's note.
    """

    collates = False
    runs_users_code = False
    device = torch.device("cpu")
    moves_batches = True
    input_arguments = "inputs and collate_fn"

    def __init__(self, model: Any, calling: Calling) -> None:
        """Leaves the model as it is, since a job may want no more than its identity."""
        self.model = model
        self.calling = calling
        calibration = calling.calibration if calling.precision else None
        self.backend = Backend(autocast=bool(calling.autocast), calibration=calibration)

    @staticmethod
    def takes(model: Any, calling: Calling) -> bool:
        """Whether the model is of this kind."""
        raise NotImplementedError

    def __call__(self, batch: Batch) -> Any:
        """The model's output."""
        raise NotImplementedError

    def identity(self) -> Any:
        """The object whose weights, settings and code decide the outputs."""
        return self.model

    def opened(self) -> AbstractContextManager[object]:
        """Goes around all calls. It makes the model ready, and afterwards leaves it as it was."""
        return nullcontext()

    def input_names(self, batch: Batch) -> tuple[str, ...]:
        """The fields that are the model's inputs. Empty if it gets the whole batch."""
        names = tuple(self.calling.inputs or ())
        batch.check_has(names)
        return names

    def takes_mask(self) -> bool:
        """Whether the model is sure to get a batch's attention mask, so that padding changes no row."""
        return False

    def sorts(self) -> bool:
        """Whether it takes a list of texts, and gives each the same output beside any others."""
        return False

    def generates(self) -> bool:
        """Whether it is likely to make tokens step by step, until the longest of a batch has ended."""
        return False

    def modules(self) -> list[nn.Module]:
        """The torch modules that are known to do the model's work."""
        return [self.model] if isinstance(self.model, nn.Module) else []

    def is_half_precision(self) -> bool:
        """Whether it has weights of 16 bits, so that two runs round differently."""
        dtypes = {weight.dtype for module in self.modules() for weight in module.parameters()}
        return not dtypes.isdisjoint([torch.float16, torch.bfloat16])
