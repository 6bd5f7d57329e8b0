"""The arguments that several commands take."""

import dataclasses
import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

import click

from ray_torchsource._reading.options import SHARDINGS, ReadOptions

Command = Callable[..., Any]
POSITIVE = click.IntRange(min=1)


def load(name: str, argument: str) -> Any:
    """Imports what MODULE:NAME names, looking in the current folder first."""

    def wrong(problem: str) -> click.BadParameter:
        return click.BadParameter(problem, param_hint=argument)

    module_name, _, attribute = name.partition(":")
    module_name = os.path.normpath(module_name).removesuffix(".py").replace(os.sep, ".")
    if not all(part.isidentifier() for part in f"{module_name}.{attribute}".split(".")):
        raise wrong(
            f"{name!r} must be a module and a name in it, as photos:train is for train in ./photos.py."
        )
    # Ray puts this folder on its workers' path by itself.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise wrong(
            f"no module {module_name!r} is installed or in {os.getcwd()}. Run this in its folder."
        ) from error
    try:
        return functools.reduce(getattr, attribute.split("."), module)
    except AttributeError as error:
        own = [
            key for key, value in vars(module).items() if getattr(value, "__module__", None) == module_name
        ]
        raise wrong(
            f"{module_name} has no {attribute!r}. It defines: {', '.join(own) or 'nothing'}."
        ) from error


def names(_context: click.Context, _parameter: click.Parameter, values: tuple[str, ...]) -> list[str] | None:
    """For a flag that lists columns: with commas, or by being repeated."""
    listed = [name.strip() for value in values for name in value.split(",")]
    if "" in listed:
        raise click.BadParameter(f"{','.join(values)!r} holds an empty name. Write it as image,label.")
    return listed or None


def columns_option(flag: str, text: str) -> Callable[[Command], Command]:
    return click.option(flag, multiple=True, callback=names, metavar="A,B", help=text)


def options(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """Several options as one decorator."""
    return lambda command: functools.reduce(lambda inner, add: add(inner), reversed(decorators), command)


def _flag(option: dataclasses.Field[Any]) -> Callable[[Command], Command]:
    """The flag that sets an argument of from_torch."""
    flag, text, minimum = f"--{option.name.replace('_', '-')}", *option.metadata.values()
    if option.name == "column_names":
        return columns_option(flag, text)
    if isinstance(option.default, bool):
        flag += f"/--no-{flag[2:]}" * option.default
        return click.option(flag, is_flag=True, default=option.default, help=text)
    kind: Any = click.Choice(SHARDINGS) if option.name == "sharding" else str
    kind = kind if minimum is None else click.IntRange(min=minimum)
    return click.option(flag, type=kind, default=option.default, help=text)


_FLAGS = {option.name: _flag(option) for option in dataclasses.fields(ReadOptions)}
_INSPECTED = "column_names", "unpack", "index_column", "sharding", "num_shards", "io_threads"
dataset_options = options(*(_FLAGS[name] for name in _INSPECTED))
read_options = options(
    *_FLAGS.values(),
    click.option("--override-num-blocks", type=POSITIVE, help="The number of read tasks."),
    click.option("--limit", type=POSITIVE, help="Do only the first so many samples."),
)
