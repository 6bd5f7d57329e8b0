import os
from pathlib import Path

SAMPLES = Path(__file__).parent / "samples"


def examples(usual, *, release):
    """How many examples a slow hypothesis test draws. `make release` sets ALL_EXAMPLES."""
    return release if os.environ.get("ALL_EXAMPLES") else usual
