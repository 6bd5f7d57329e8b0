"""What a command shows: its result alone on stdout, and an error as a message."""

import contextlib
import functools
import json
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import click

INTERRUPTED = 130
_FRAME = re.compile(r'^ *File "(.+)", line (\d+)', re.MULTILINE)


class Result(NamedTuple):
    text: str
    fields: dict[str, Any]


class Commands(click.Group):
    """Turns any command's exception into a message and an exit code."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            click.echo("\nInterrupted.", err=True)
            ctx.exit(INTERRUPTED)
        except (click.exceptions.Exit, click.Abort):
            raise
        except Exception as error:
            from ray_torchsource._core.storage import redact

            if ctx.params["show_traceback"]:
                click.echo(redact("".join(traceback.format_exception(error))), err=True)
            if isinstance(error, click.ClickException):
                error.message = redact(error.message)  # type: ignore[misc]
                raise
            raise click.ClickException(redact(_explain(error))) from error


def reporting(command: Callable[..., Result]) -> Callable[..., None]:
    """Gives a command `--json`, and prints the result that it returns."""

    @click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
    @functools.wraps(command)
    def run(as_json: bool, **arguments: Any) -> None:
        with _stdout_to_stderr():
            result = command(**arguments)
        click.echo(json.dumps({"version": 1, **result.fields}) if as_json else result.text)

    return run


def labelled(rows: Mapping[str, list[str]]) -> str:
    """Two columns: each label, and beside it its lines."""
    return "\n".join(
        f"{'' if number else label:<10}{line}"
        for label, lines in rows.items()
        for number, line in enumerate(lines)
    )


def as_text(text: str) -> str:
    """With escapes in the place of line breaks, and of all else that a terminal would act on."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Ray, its child processes and the user's code all print, and not only through sys.stdout."""
    stdout = sys.stdout
    stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _explain(error: BaseException) -> str:
    """The error's message and notes, and the line of the user's own code that it came from."""
    where = _last_own_line("".join(traceback.format_exception(error)))
    error = _unwrapped(error)
    lines = [f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())]
    return "\n".join([*lines, f"It came from {where}."] if where else lines)


def _unwrapped(error: BaseException) -> BaseException:
    """Ray wraps a worker's exception in others, whose messages are tracebacks."""
    inner = getattr(error, "cause", None) or error.__cause__
    is_rays = type(error).__module__.partition(".")[0] == "ray" or hasattr(error, "traceback_str")
    return _unwrapped(inner) if is_rays and isinstance(inner, BaseException) else error


def _last_own_line(trace: str) -> str | None:
    # From the text, since that is all that is left of a worker's traceback.
    here, ours = os.getcwd() + os.sep, os.path.dirname(os.path.dirname(__file__))
    for part in re.split(r"^(?:The above exception|During handling)", trace, flags=re.MULTILINE):
        for path, line in reversed(_FRAME.findall(part)):
            if path.startswith(here) and not path.startswith((ours, sys.prefix + os.sep)):
                return f"{path.removeprefix(here)}, line {line}"
    return None
