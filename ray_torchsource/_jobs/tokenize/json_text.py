"""JSON: one object on each line, or values that span lines, such as one array."""

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from ray_torchsource._jobs.tokenize.columns import Skip, Values, need_column

_CHUNK = 2**16
_NOT_SPACE = re.compile(r"[^ \t\n\r\ufeff]")


def read_lines(lines: Iterable[str], column: str, skip: Skip) -> Values:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            skip(f"line {number} is not valid JSON ({cause}). Write one whole object on each line.")
            continue
        try:
            value = row[column] if type(row) is dict and column in row else _field(row, column, number)
        except ValueError as error:
            skip(str(error))
        else:
            yield number, value


def _field(row: Any, column: str, line: int) -> Any:
    if not isinstance(row, dict):
        raise ValueError(f"line {line} holds a {type(row).__name__}. Write a JSON object for each document.")
    return row[column if column in row else need_column(list(row), column, f"line {line}")]


def spans_lines(start: str) -> bool:
    """Whether a file that starts so is an array, or an object that is laid out over several lines."""
    return bool(re.match(r"[\s\ufeff]*(\[|\{[ \t]*\n)", start))


def read_values(start: str, read: Callable[[int], str], column: str, limit: int) -> Values:
    """Holds one item at a time, since the array can be larger than memory."""
    text = _Text(start, read, limit)
    while text.peek():
        if not text.skip("["):
            yield text.line, _field(text.value(), column, text.line)
        elif not text.skip("]"):
            more = True
            while more:
                item = text.value()
                yield (
                    text.line,
                    item if item is None or isinstance(item, str) else _field(item, column, text.line),
                )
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
