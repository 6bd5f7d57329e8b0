"""JSON: one value on each line, or values that span lines, such as one array."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ray_torchsource._datasets.tables.text import Skip

_CHUNK = 2**16
_NOT_SPACE = re.compile(r"[^ \t\n\r\ufeff]")


def read_lines(lines: Iterable[str], skip: Skip, *, above: int = 0) -> Iterator[tuple[int, Any]]:
    """Yields each line's number and value. `above` is how many lines of the file come before these."""
    for number, line in enumerate(lines, above + 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            skip(f"line {number} is not valid JSON ({cause}). Write one whole object on each line.")
        else:
            yield number, value


def spans_lines(start: str) -> bool:
    """Whether a file that starts so is an array, or an object that is laid out over several lines."""
    return bool(re.match(r"[\s\ufeff]*(\[|\{[ \t]*[\r\n])", start))


def read_values(start: str, read: Callable[[int], str], limit: int) -> Iterator[tuple[int, Any, bool]]:
    """Yields each value's line, the value, and whether it is an item of an array.

    It holds one item at a time, since the array can be larger than memory.
    """
    text = _Text(start, read, limit)
    while text.peek():
        if not text.skip("["):
            value = text.value()
            yield text.line, value, False
        elif not text.skip("]"):
            more = True
            while more:
                item = text.value()
                yield text.line, item, True
                more = text.skip(",")
            if not text.skip("]"):
                raise ValueError(
                    f"line {text.line} is not valid JSON (expecting ',' or ']'). Is it truncated?"
                )


class _Text:
    """`line` is where the last thing that was looked at starts."""

    def __init__(self, start: str, read: Callable[[int], str], limit: int) -> None:
        self._text, self._read, self._limit = start, read, limit
        self._at, self._counted, self.line = 0, 0, 1
        self._decode = json.JSONDecoder().raw_decode

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._counted, to)
        self._at = self._counted = to

    def _extend(self) -> bool:
        more = self._read(max(_CHUNK, len(self._text) - self._at))
        self._text, self._at, self._counted = self._text[self._at :] + more, 0, 0
        return bool(more)

    def peek(self) -> str:
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._extend():
                return ""
        self._move(found.start())
        return found[0]

    def skip(self, mark: str) -> bool:
        found = self.peek() == mark
        self._at += found
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, self._at = self._decode(self._text, self._at)
                return value
            except (ValueError, RecursionError) as error:
                # A value that is cut off looks like a bad one.
                too_long = len(self._text) - self._at > self._limit
                if too_long or not self._extend():
                    size = f", or is over the limit of {self._limit:,} characters" * too_long
                    cause = getattr(error, "msg", error)
                    raise ValueError(
                        f"the value at line {self.line} is not valid JSON ({cause}){size}."
                    ) from None
