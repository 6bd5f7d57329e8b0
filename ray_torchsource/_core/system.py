"""What Windows lacks: forks, file locks, and reading a file at an offset."""

import os
import sys
from collections.abc import Callable


def at_fork(**hooks: Callable[[], object]) -> None:
    """As `os.register_at_fork`, where there are forks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def refuse_windows(name: str) -> None:
    """For the class or function of this public name."""
    if sys.platform == "win32":
        raise OSError(f"Windows cannot run {name}, which needs Linux or macOS. Run it inside WSL 2.")
