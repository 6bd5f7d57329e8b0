"""The arguments that several commands take."""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

import click

Command = Callable[..., Any]
POSITIVE = click.IntRange(min=1)
NOT_NEGATIVE = click.IntRange(min=0)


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


# Each has the name of the argument of from_torch that it sets.
dataset_options = options(
    columns_option("--column-names", "Names for the fields of a tuple sample."),
    click.option("--unpack/--no-unpack", default=True, help="Make a column of each field of a sample."),
    click.option("--index-column", metavar="NAME", help="Add each sample's index under this name."),
    click.option(
        "--sharding",
        type=click.Choice(["auto", "worker_info", "none"]),
        default="auto",
        help="How a stream is split.",
    ),
    click.option("--num-shards", type=POSITIVE, help="Tasks that read a stream."),
    click.option("--io-threads", type=POSITIVE, default=1, help="Threads that fetch samples in each task."),
)
read_options = options(
    dataset_options,
    click.option("--shuffle", is_flag=True, help="Read a map-style dataset in a random order."),
    click.option("--seed", type=NOT_NEGATIVE, help="Fixes the order and the samples' random draws."),
    click.option("--epoch", type=NOT_NEGATIVE, help="The epoch whose order and draws to use."),
    click.option("--retries", type=NOT_NEGATIVE, default=0, help="Further tries of a failing sample."),
    click.option("--max-errors", type=NOT_NEGATIVE, default=0, help="Bad samples that may be skipped."),
    click.option("--verify/--no-verify", default=True, help="Check that all workers build the same dataset."),
    click.option("--override-num-blocks", type=POSITIVE, help="The number of read tasks."),
    click.option("--limit", type=POSITIVE, help="Stop after this many rows."),
)
