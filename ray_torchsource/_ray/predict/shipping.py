"""Sending a model object to Ray's workers, so that it works there as it does here."""

import io
import pickle
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from ray.cloudpickle import CloudPickler
from torch import nn

from ray_torchsource._core.device import gpu_type, resolve_device
from ray_torchsource._core.torch_compat import models
from ray_torchsource._ray.read.shipping import UnpicklableError


class ShippedModel:
    """A copy of a model, as it is now. Making one raises UnpicklableError if it cannot leave this process."""

    def __init__(self, model: Any) -> None:
        while isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            model = model.module
        file = io.BytesIO()
        try:
            torch.save(model, file, _PICKLE_MODULE, pickle.HIGHEST_PROTOCOL)
            self._content = file.getvalue()
            if isinstance(model, nn.Module) and any(map(models.is_compiled, model.modules())):
                self.factory("cpu")()  # Those are made anew as they are loaded, and that is what may fail.
        except Exception as error:
            raise UnpicklableError(
                f"This {type(model).__name__} cannot be sent to Ray's workers ({error.__cause__ or error}). "
                "To score there, pass a function that builds it."
            ) from error

    def factory(self, device: str | None) -> Callable[[], Any]:
        """Its copies have on `device` what the model has on GPUs. With None, each tensor is where it was."""
        return partial(_load, self._content, device)


def _load(content: bytes, device: str | None) -> Any:
    def restored(storage: Any, location: str) -> Any:
        if location == "cpu" or gpu_type() is None:
            return storage
        target = location if device is None else str(resolve_device(device))
        return torch.serialization.default_restore_location(storage, target)

    return torch.load(io.BytesIO(content), restored, weights_only=False)


class _Pickler(CloudPickler):
    """Torch refuses to pickle some modules, at any depth of a model, and strips others of their compiling."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if issubclass(kind, torch.jit.ScriptModule):
            return _load_script, (_saved(torch.jit.save, value),)
        if issubclass(kind, torch.export.ExportedProgram):
            return _load_program, (_saved(torch.export.save, value),)
        if issubclass(kind, nn.Module) and (reduced := models.reduced_in_full(value)) is not None:
            return reduced
        return super().reducer_override(value)


_PICKLE_MODULE: Any = ModuleType("pickle")  # `torch.save` takes its pickler from a module.
_PICKLE_MODULE.Pickler = _Pickler


def _saved(save: Callable[[Any, Any], None], value: Any) -> bytes:
    file = io.BytesIO()
    save(value, file)
    return file.getvalue()


def _load_script(content: bytes) -> nn.Module:
    return torch.jit.load(io.BytesIO(content), map_location="cpu")


def _load_program(content: bytes) -> Any:
    return torch.export.load(io.BytesIO(content))
