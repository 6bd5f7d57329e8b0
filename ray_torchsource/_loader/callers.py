"""How the caller reads a loader, as far as its code shows. An iterator cannot tell that from its calls."""

import dis
import functools
import sys
from types import CodeType

from ray_torchsource._core.code import start_of


def is_a_loop(depth: int) -> bool:
    """Whether the code that is `depth` calls above is a `for` loop that asks for its next item."""
    frame = sys._getframe(depth + 1)
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "FOR_ITER"


def is_a_peek(depth: int) -> bool:
    """Whether the code that is `depth` calls above is `next(iter(...))`, and so never asks again."""
    frame = sys._getframe(depth + 1)
    return _is_next_of_iter(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=256)
def _is_next_of_iter(code: CodeType, offset: int) -> bool:
    """A call and the name that it calls begin at one place in the source."""
    steps = list(dis.get_instructions(code))
    call = [step for step in steps if step.offset <= offset][-1]
    line, column = start_of(call)
    if column is None:
        return False
    names = {start_of(step): step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return names.get((line, column)) == "next" and names.get((line, column + len("next("))) == "iter"
