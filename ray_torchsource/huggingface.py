"""accelerate's Accelerator and transformers' Trainer, with the loader of `setup_dataloader` inside."""

from typing import TYPE_CHECKING, Any

from ray_torchsource._core.checks import require
from ray_torchsource._core.torch_compat.versions import refuse_untested

if not TYPE_CHECKING:
    require("accelerate", extra="huggingface")
    refuse_untested("accelerate")

from ray_torchsource._huggingface.accelerator import Accelerator

if TYPE_CHECKING:
    from ray_torchsource._huggingface.trainer import Trainer

__all__ = ["Accelerator", "Trainer"]


def __getattr__(name: str) -> Any:
    """`Trainer` loads on first use, since transformers takes seconds to import."""
    if name != "Trainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("transformers", extra="huggingface")
    refuse_untested("transformers")
    from ray_torchsource._huggingface.trainer import Trainer

    return Trainer
