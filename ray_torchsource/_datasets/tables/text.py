"""The lines of a text file, and the errors for a file that is no such text."""

import io
import lzma
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import IO

# Of a line, a cell or a JSON value. A tokenizer needs over 100 bytes of memory for each character.
MAX_CHARACTERS = 2**24
# Files that were joined end to end keep their byte-order marks, so any line may start with one.
BYTE_ORDER_MARK = "\ufeff"
_START = 4096

Skip = Callable[[str], None]
"""Is told why a line is bad, and raises a ValueError unless that line may be left out."""


def refuse(cause: str) -> None:
    """The `Skip` that leaves nothing out."""
    raise ValueError(cause)


@contextmanager
def explaining_bad_bytes(encoding: str | None, fix: str) -> Iterator[None]:
    """Turns a decoder's or a decompressor's error into a ValueError. `fix` is for a wrong encoding."""
    try:
        yield
    except UnicodeError as error:
        cause = str(error)
        if isinstance(error, UnicodeDecodeError):
            cause = f"near {error.object[max(0, error.start - 20) : error.end + 20]!r}"
        raise ValueError(f"it is not {encoding or 'UTF-8'} text ({cause}). {fix}") from error
    except (OSError, EOFError, lzma.LZMAError) as error:
        raise ValueError(f"it is truncated, or not what its name says ({error}). Copy it again.") from error


def read_start(text: IO[str], encoding: str | None, fix: str) -> str:
    """The first few thousand characters. `encoding` is the one that the user named, if any."""
    start = text.read(_START)
    # UTF-16 with no mark would pass for UTF-8.
    if encoding is None and "\0" in start[: start.find("\n") + 2 if "\n" in start else None]:
        raise ValueError(f"it is not UTF-8 text, since it holds NUL bytes. {fix}")
    return start


def read_lines(start: str, text: IO[str]) -> Iterator[str]:
    """All lines of `text`, from which `start` has been read already."""
    readline = partial(text.readline, MAX_CHARACTERS + 1)
    first_lines = io.StringIO(start + readline(), newline="")
    for number, line in enumerate(chain(first_lines, iter(readline, "")), 1):
        if len(line) > MAX_CHARACTERS:
            raise ValueError(f"line {number} is over the limit of {MAX_CHARACTERS:,} characters. Split it.")
        yield line
