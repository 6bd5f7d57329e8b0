"""The loader's warnings."""

import logging
from functools import lru_cache

logger = logging.getLogger("ray_torchsource.loading")


@lru_cache(maxsize=64)
def say_once(message: str) -> None:
    """Every epoch tends to say the same."""
    logger.warning(message)
