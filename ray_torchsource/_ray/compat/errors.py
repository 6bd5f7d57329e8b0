"""Making Ray report a user's error once, and briefly."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray.exceptions import RayError, RayTaskError, UserCodeException

from ray_torchsource._core.errors import MissingOnNode, SampleError
from ray_torchsource._core.held import is_users_file
from ray_torchsource._core.storage import redact
from ray_torchsource._ray.driver_only import check_is_not_a_drivers_file
from ray_torchsource._ray.notes import in_worker

_FRAMES = 3


def _users_error(text: str, error: Exception) -> Exception:
    """`error` as one of the user's. Ray logs any other as a fault of its own, twice and at full length."""
    try:
        kind: Any = type(type(error).__name__, (type(error), UserCodeException), {"__reduce__": _reduce})
        marked = kind.__new__(kind)
    except TypeError:  # Some classes cannot be derived from.
        return error
    marked.args = error.args
    vars(marked).update(vars(error), _brief=(text, error))
    return marked


def _reduce(marked: Any) -> tuple[Any, ...]:
    return _users_error, marked._brief


@contextmanager
def blaming_the_data() -> Iterator[None]:
    """Goes around a read, so that Ray reports its error once, and with the user's frames alone."""
    try:
        yield
    except Exception as error:
        if not in_worker() or isinstance(error, RayError):
            raise
        try:
            check_is_not_a_drivers_file(error)
        except MissingOnNode as missing:
            raise _as_users(missing) from error
        raise _as_users(error) from error


def _as_users(error: Exception) -> Exception:
    origin = error.__cause__ if isinstance(error, SampleError) and error.__cause__ else error
    frames = traceback.extract_tb(origin.__traceback__)
    own = [frame for frame in frames if is_users_file(frame.filename)][-_FRAMES:]
    own = own or [frame for frame in frames[-1:] if "/ray_torchsource/" not in frame.filename]
    text = "".join([*traceback.format_list(own), *traceback.format_exception_only(error)])
    return _users_error(redact(text).rstrip(), error)


def made_brief(error: Exception) -> Exception:
    """Gives an error from `blaming_the_data` its short text, in place of the worker's whole traceback."""
    if isinstance(error, RayTaskError) and (brief := getattr(error.cause, "_brief", None)):
        error.traceback_str, error.__traceback__ = brief[0], None
        if type(error) is not RayTaskError:  # Ray made this class for this one error.
            kind: Any = type(error)
            kind.__str__, error.__notes__ = lambda _: f"\n{brief[0]}", []
    return error
