"""Helpers for any code that reads bytecode."""

import dis
from collections.abc import Iterator
from types import CodeType

JUMPS = frozenset(dis.hasjrel + dis.hasjabs)


def with_inner(code: CodeType) -> Iterator[CodeType]:
    """A code object, and those of the functions and comprehensions that are written inside it."""
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from with_inner(constant)


def start_of(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    """The line and the column at which the instruction's expression begins."""
    positions = instruction.positions or dis.Positions()
    return positions.lineno, positions.col_offset
