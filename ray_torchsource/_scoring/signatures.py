"""What the parameters of a user's function say: whether it builds a model, and whether it wants samples."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from ray_torchsource._core.tree import copied
from ray_torchsource._scoring.inputs import Batch

SAMPLES = "samples"
BOTH_FORMS = (
    "As the model, a function has one of two forms:\n"
    "    predict(lambda: build_model(name), data)    # Needs no argument, and returns the model.\n"
    "    predict(lambda batch: score(batch), data)   # Needs one argument, and returns the batch's outputs."
)


def _signature(function: Any) -> inspect.Signature | None:
    """None for a compiled function that does not tell."""
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None


def accepts(function: Any, count: int, *keywords: str) -> bool:
    """Whether it can be called with so many arguments and these keywords, as far as its signature tells."""
    if (signature := _signature(function)) is None:
        return True
    try:
        signature.bind(*[None] * count, **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def takes_no_argument(function: Any) -> bool:
    return callable(function) and _signature(function) is not None and accepts(function, 0)


def takes_one_argument(function: Any) -> bool:
    """Whether it is a function of one batch. A class is none, since it gives an instance."""
    if not callable(function) or inspect.isclass(function) or takes_no_argument(function):
        return False
    return accepts(function, 1)


def is_plain_factory(model: Any) -> bool:
    """Whether it needs no argument, and is not an object that merely passes any arguments on."""
    if not takes_no_argument(model):
        return False
    if inspect.isroutine(model) or inspect.isclass(model) or isinstance(model, partial):
        return True
    return hasattr(model, "__wrapped__") or not accepts(model, 1)


def wants_samples(function: Any) -> bool:
    """Whether a `call` or `postprocess` has a parameter named `samples`, besides its first two."""
    if function is None or (signature := _signature(function)) is None:
        return False
    return SAMPLES in signature.parameters and accepts(function, 2, SAMPLES) and not _is_bound(function)


def _is_bound(function: Any) -> bool:
    return isinstance(function, partial) and SAMPLES in function.keywords


def with_samples(function: Any, batch: Batch) -> Callable[[Any, Any], Any]:
    """A function of two arguments. Its samples are copies, since a batch that fails is scored again."""
    if batch.samples is None or not wants_samples(function):
        return function
    return partial(function, samples=copied(batch.samples))


def name_of(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))
