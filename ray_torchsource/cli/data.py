"""The DATA argument of `predict` and `export`."""

import os
import re
from typing import Any

import click

from ray_torchsource.cli.arguments import load

# No URI matches it, nor a pattern or a path with a drive.
_MODULE_AND_NAME = re.compile(r"[^:*?]+:[^\W\d][\w.]*")


def open_data(argument: str) -> Any:
    """What a job takes as its `data`, from MODULE:NAME or from a path, a pattern or a URI."""
    if _MODULE_AND_NAME.fullmatch(argument) and not os.path.exists(argument):
        return load(argument, "DATA")

    from ray_torchsource._core.listing import has_wildcard
    from ray_torchsource._core.storage import is_uri

    if not (is_uri(argument) or has_wildcard(argument) or os.path.exists(os.path.expanduser(argument))):
        raise click.BadParameter(
            f"{argument!r} does not exist. Pass a path, or a module and a name in it, as photos:train is for "
            "train in ./photos.py.",
            param_hint="DATA",
        )
    return _at_path(argument)


def _at_path(location: str) -> Any:
    """Picks the dataset for the files at a location. A job opens a table by its path."""
    return location
