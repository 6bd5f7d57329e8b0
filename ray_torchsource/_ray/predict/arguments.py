"""Checks of `predict`'s arguments, made on the driver before any worker starts."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from ray_torchsource._core.checks import amount, whole_number
from ray_torchsource._ray.pools import Pool
from ray_torchsource._ray.predict.predictor import FunctionPredictor, Predictor
from ray_torchsource._ray.predict.torch_predictor import TorchPredictor, check_options


def asked_pool(least: Any, most: Any, cpus: Any, gpus: Any) -> Pool:
    least = 1 if least is None else whole_number("min_scoring_workers", least)
    if most is not None and whole_number("max_scoring_workers", most) < least:
        raise ValueError(f"max_scoring_workers={most} is below min_scoring_workers={least}.")
    gpus = _amount("num_gpus_per_worker", gpus, default=0)
    cpus = _amount("num_cpus_per_worker", cpus, default=0 if gpus else 1)
    return Pool(least, None if most is None else int(most), cpus, gpus)


def _amount(argument: str, value: Any, *, default: float) -> float:
    given = amount(argument, default if value is None else value) or 0.0
    if given > 1 and not given.is_integer():
        raise ValueError(f"{argument} must be from 0 to 1, or a whole number, but got {value!r}.")
    return int(given) if given.is_integer() else given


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
