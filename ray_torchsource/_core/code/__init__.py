"""What a function's code reads and changes, and which methods a call of an object can reach.

All of it is read from bytecode, which is there even where the source is not. None of the code is run.
"""

from ray_torchsource._core.code.effects import Default, Effects, Key, Read, Reference
from ray_torchsource._core.code.instructions import JUMPS, start_of, with_inner
from ray_torchsource._core.code.methods import (
    CALL_METHODS,
    assigned_in_a_call,
    closure_of,
    function_of,
    layers_of,
    reached_methods,
)
from ray_torchsource._core.code.reader import effects_of

__all__ = [
    "CALL_METHODS",
    "JUMPS",
    "Default",
    "Effects",
    "Key",
    "Read",
    "Reference",
    "assigned_in_a_call",
    "closure_of",
    "effects_of",
    "function_of",
    "layers_of",
    "reached_methods",
    "start_of",
    "with_inner",
]
