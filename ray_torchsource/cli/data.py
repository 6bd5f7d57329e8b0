"""The DATA argument of `predict` and `export`, and the flags that say how its files are read."""

import math
import os
import re
from typing import Any

import click

import ray_torchsource
from ray_torchsource.cli.arguments import POSITIVE, load, options

# No URI matches it, nor a pattern or a path with a drive.
_MODULE_AND_NAME = re.compile(r"[^:*?]+:[^\W\d][\w.]*")
_SIZE = re.compile(r"([1-9]\d*)(?:, *([1-9]\d*))?")
_EVERY_FRAME = "all"
# Each kind's dataset, and those of its arguments that are flags. A job opens a table by its path.
_KINDS = {
    "table": (None, ()),
    "images": ("ImageFolder", ("resize", "crop", "interpolation", "draft", "transform")),
    "audio": ("AudioFolder", ("sample_rate", "mono", "transform")),
    "video": ("VideoFolder", ("fps", "resize", "crop")),
    "tar": ("TarDataset", ("transform",)),
    "files": ("Files", ("load",)),
}
_ARGUMENTS = dict.fromkeys(name for _, arguments in _KINDS.values() for name in arguments)


def _size(_context: click.Context, _parameter: click.Parameter, value: str | None) -> Any:
    if value is None:
        return None
    match = _SIZE.fullmatch(value)
    if match is None:
        raise click.BadParameter(f"{value!r} must be a number of pixels, or HEIGHT,WIDTH such as 360,640.")
    return int(match[1]) if match[2] is None else (int(match[1]), int(match[2]))


def _fps(_context: click.Context, _parameter: click.Parameter, value: str | None) -> Any:
    if value is None or value == _EVERY_FRAME:
        return value
    try:
        fps = float(value)
    except ValueError:
        fps = math.nan
    if not 0 < fps < math.inf:
        raise click.BadParameter(f"{value!r} must be a number above 0, or the word {_EVERY_FRAME}.")
    return fps


data_options = options(
    click.option("--kind", type=click.Choice(list(_KINDS)), help="What DATA holds. By default, by endings."),
    click.option("--resize", callback=_size, metavar="N|H,W", help="The shorter side of an image or frame."),
    click.option("--crop", callback=_size, metavar="N|H,W", help="Cut out the centre, after --resize."),
    click.option(
        "--interpolation",
        type=click.Choice(["bilinear", "bicubic", "lanczos", "nearest"]),
        help="How an image is resized.",
    ),
    click.option("--draft", is_flag=True, default=None, help="Decode JPEGs faster and less exactly."),
    click.option("--sample-rate", type=POSITIVE, help="Resample audio to this rate."),
    click.option("--mono/--no-mono", default=None, help="Average the audio's channels, as by default."),
    click.option(
        "--fps", callback=_fps, metavar="N|all", help="Frames for each second of video: 1 by default."
    ),
    click.option("--transform", metavar="MODULE:NAME", help="Changes each image, clip or sample of a shard."),
    click.option("--load", metavar="MODULE:NAME", help="Makes a sample of each open binary file."),
)


def open_data(argument: str, flags: dict[str, Any]) -> Any:
    """What a job takes as its `data`, from MODULE:NAME or from a path, a pattern or a URI.

    It takes the flags of `data_options` out of `flags`.
    """
    kind = flags.pop("kind")
    given = {name: value for name in _ARGUMENTS if (value := flags.pop(name)) is not None}
    if _MODULE_AND_NAME.fullmatch(argument) and not os.path.exists(argument):
        if kind or given:
            flag = _flag(next(iter(given), "kind"))
            raise click.UsageError(
                f"{flag} is for a path or a pattern, but {argument} is code. Leave it out."
            )
        return load(argument, "DATA")

    from ray_torchsource._core.listing import has_wildcard
    from ray_torchsource._core.storage import is_uri

    is_pattern = has_wildcard(argument) or "{" in argument
    if not (is_uri(argument) or is_pattern or os.path.exists(os.path.expanduser(argument))):
        raise click.BadParameter(
            f"{argument!r} does not exist. Pass a path, or a module and a name in it, as photos:train is for "
            "train in ./photos.py.",
            param_hint="DATA",
        )
    return _at_path(argument, kind, given)


def _at_path(location: str, kind: str | None, given: dict[str, Any]) -> Any:
    """The dataset for the files at a location, with the arguments that were `given` as flags."""
    from ray_torchsource.cli.kinds import kind_at

    possible = [name for name, (_, arguments) in _KINDS.items() if set(given) <= set(arguments)]
    kind = kind or kind_at(location, possible)
    dataset, arguments = _KINDS[kind]
    for name in given:
        if name not in arguments:
            takers = " or ".join(other for other, (_, taken) in _KINDS.items() if name in taken)
            raise click.UsageError(
                f"{_flag(name)} is for {takers}, but {location} is read as {kind}. Leave it out, or name "
                "another --kind."
            )
    if dataset is None:
        return location
    for name in "transform", "load":
        if name in given:
            given[name] = load(given[name], _flag(name))
    if given.get("fps") == _EVERY_FRAME:
        given["fps"] = None
    try:
        return getattr(ray_torchsource, dataset)(location, **given)
    except FileNotFoundError as error:
        raise click.BadParameter(str(error), param_hint="DATA") from error


def _flag(argument: str) -> str:
    return "--" + argument.replace("_", "-")
