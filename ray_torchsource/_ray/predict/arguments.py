"""Checks of `predict`'s arguments, made on the driver before any worker starts."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from ray_torchsource._ray.predict.predictor import FunctionPredictor, Predictor
from ray_torchsource._ray.predict.torch_predictor import TorchPredictor, check_options


def check_predictor(cls: Any, kwargs: Mapping[str, Any]) -> None:
    if not (isinstance(cls, type) and issubclass(cls, Predictor)):
        raise TypeError(f"predictor_cls must be a subclass of Predictor, but got {cls!r}.")
    if _function(cls.from_checkpoint) is _function(Predictor.from_checkpoint):
        cls.from_checkpoint(None)
    cls._batch_format()
    _check_call(cls.from_checkpoint, 1, kwargs, f"{cls.__name__}.from_checkpoint")
    if _function(cls.from_checkpoint) is _function(TorchPredictor.from_checkpoint):
        if "preprocessor" in kwargs:
            raise TypeError("from_checkpoint takes no preprocessor. Call set_preprocessor on its result.")
        _check_call(cls, 0, {"model": None, "preprocessor": None, "use_gpu": False, **kwargs}, cls.__name__)
        check_options(**kwargs)


def check_predict_kwargs(cls: type[Predictor], kwargs: Mapping[str, Any]) -> None:
    """Catches a misspelt argument of `predict`, which would otherwise travel to the actors."""
    method = "predict" if cls._overrides("predict", Predictor) else f"_predict_{cls._batch_format()}"
    _check_call(getattr(cls, method), 2, kwargs, f"BatchPredictor.predict with a {cls.__name__}")
    if issubclass(cls, TorchPredictor):
        check_options(dtype=kwargs.get("dtype"))


def builds_plainly(cls: type[Predictor]) -> bool:
    """Whether it is built by our code alone, from the checkpoint."""
    base = TorchPredictor if issubclass(cls, TorchPredictor) else FunctionPredictor
    return cls.__init__ is base.__init__ and _function(cls.from_checkpoint) is _function(base.from_checkpoint)


def _function(method: Any) -> Any:
    return getattr(method, "__func__", method)


def _check_call(fn: Callable[..., Any], positional: int, kwargs: Mapping[str, Any], name: str) -> None:
    try:
        inspect.signature(fn).bind(*[None] * positional, **kwargs)
    except TypeError as error:
        raise TypeError(f"{name}: {error}.") from None
