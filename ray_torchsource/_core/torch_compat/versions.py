"""The releases of optional libraries whose internals we use and have tested. pyproject.toml has the same."""

import logging
import re
import sys
from functools import cache

# The first tested release, and the first that is too new.
TESTED = {
    "accelerate": ("1.16", "1.17"),
    "datasets": ("5.2", "6"),
    "lightning": ("2.6", "2.7"),
    "pytorch_lightning": ("2.6", "2.7"),
    "transformers": ("5.27", "5.28"),
    "webdataset": ("1.0", "2"),
}

logger = logging.getLogger("ray_torchsource")


def untested(library: str) -> str | None:
    """What to tell the user, if they have imported a release of `library` that we have not tested."""
    version = getattr(sys.modules.get(library), "__version__", None)
    first, too_new = TESTED[library]
    if version is None or _numbers(first) <= _numbers(version) < _numbers(too_new):
        return None
    return (
        f"ray-torchsource relies on internals of {library}, and has not been tested with its version "
        f"{version}. Run: pip install '{library}>={first},<{too_new}'"
    )


def refuse_untested(library: str) -> None:
    if message := untested(library):
        raise ImportError(message, name=library)


@cache
def warn_if_untested(library: str) -> None:
    if message := untested(library):
        logger.warning(message)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
