"""The tar format: a header of 512 bytes before each member, and blocks of zeros at the end.

Python's `tarfile` takes a damaged or missing header for the archive's end, which would lose samples in
silence, and it decodes every field of every header. This reads only names and sizes, in the ustar, GNU and
PAX formats.
"""

import re
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ray_torchsource._core.listing import path_text

BLOCK = 512
ZEROS = bytes(BLOCK)
MOST_EXTENSION_BYTES = 2**24
Read = Callable[[int, int], bytes]  # From an offset and a size to exactly those bytes.

_REGULAR = b"0\x007"
_LINKS = b"12"
_WITHOUT_CONTENT = b"123456"  # Links, devices, folders and pipes.
_LONG_NAME = ord("L")
_SPARSE = ord("S")
_PAX = b"xX"
_EXTENSIONS = b"LKxXg"  # Headers that describe what follows, and are no members themselves.
_PAX_RECORD = re.compile(rb"(\d{1,9}) ([^=]+)=")
_ADLER_MODULUS = 65521


class BadArchive(ValueError):
    """What is wrong with a tar file, and the fix. The text goes on from the file's name."""


class Member(NamedTuple):
    """An entry of a tar file. Its headers begin at `start`, and the next entry's at `stop`."""

    name: str
    is_file: bool
    is_link: bool
    start: int
    content_start: int
    content_stop: int
    stop: int


def members(read: Read, start: int, stop: int) -> Iterator[Member]:
    """The members from the offset `start`, up to `stop` or the first block of zeros."""
    position = start
    extended: dict[bytes, bytes] = {}
    while position < stop:
        content_start = position + BLOCK
        if content_start > stop:
            raise cut_off(stop)
        header = read(position, BLOCK)
        if header == ZEROS:
            break
        if not is_header(header):
            raise _damaged(position)
        kind = header[156]
        try:
            size = _content_size(header, extended)
        except ValueError:
            raise _damaged(position) from None
        following = content_start + -(-size // BLOCK) * BLOCK
        if following > stop:
            raise cut_off(stop)
        if kind in _EXTENSIONS:
            extended |= _extension(read, kind, position, size)
        else:
            name = path_text(extended.get(b"path") or _name(header))
            if kind == _SPARSE or b"GNU.sparse.major" in extended or b"GNU.sparse.size" in extended:
                raise BadArchive(f"stores {name!r} as a sparse file. Pack it again, without --sparse.")
            is_file = kind in _REGULAR and not name.endswith("/")
            yield Member(name, is_file, kind in _LINKS, start, content_start, content_start + size, following)
            start = following
            extended = {}
        position = following
    if extended:  # The member that they describe is missing.
        raise cut_off(position)


def is_header(block: bytes) -> bool:
    """Whether a block holds the sum of its own bytes, in which that field counts as spaces."""
    field = block[148:156]
    try:
        stored = _number(field)
    except ValueError:
        return False
    # Adler-32's lower half is one more than the sum, and far faster than `sum`.
    total = (zlib.adler32(block) & 0xFFFF) - (zlib.adler32(field) & 0xFFFF) + 8 * ord(" ")
    return (total - stored) % _ADLER_MODULUS == 0


def cut_off(size: int) -> BadArchive:
    return BadArchive(
        f"is cut off: it stops after {size:,} bytes, before the zeros that end a tar file. "
        "Copy it again, or close the writer that makes it."
    )


def _damaged(position: int) -> BadArchive:
    return BadArchive(f"is damaged: the header at byte {position:,} is not valid. Copy it again.")


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's form, for 8 GiB or more.
        return int.from_bytes(field[1:])
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def _content_size(header: bytes, extended: dict[bytes, bytes]) -> int:
    kind = header[156]
    if kind in _WITHOUT_CONTENT:
        return 0
    if b"size" in extended and kind not in _EXTENSIONS:
        size = int(extended[b"size"])
    else:
        size = _number(header[124:136])
    if size < 0:
        raise ValueError(size)
    return size


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    # GNU's format has other fields where ustar has the name's first part.
    if header[345] and header[257:263] == b"ustar\0":
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _extension(read: Read, kind: int, position: int, size: int) -> dict[bytes, bytes]:
    """What the extension header at `position` says of the next member, by PAX's keywords."""
    if size > MOST_EXTENSION_BYTES:
        raise BadArchive(
            f"has a header of {size:,} bytes at byte {position:,}, past the limit of "
            f"{MOST_EXTENSION_BYTES:,}. Pack it again, without extended attributes."
        )
    if kind == _LONG_NAME:
        return {b"path": read(position + BLOCK, size).partition(b"\0")[0]}
    if kind not in _PAX:
        return {}
    content = read(position + BLOCK, size).rstrip(b"\0")
    records = {}
    start = 0
    while start < len(content):  # Each record is "LENGTH keyword=value\n".
        match = _PAX_RECORD.match(content, start)
        if match is None:
            raise _damaged(position)
        start += int(match[1])
        if start <= match.end() or content[start - 1 : start] != b"\n":
            raise _damaged(position)
        records[match[2]] = content[match.end() : start - 1]
    return records
