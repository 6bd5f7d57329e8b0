"""A file's key: its path under the root, as valid text even where the name is not UTF-8."""

import re
from urllib.parse import unquote_to_bytes

from ray_torchsource._core.listing import path_bytes, path_text

# Hidden names are never listed, so no other file's key begins with a dot.
_ESCAPED = "./"
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_STRAY_BYTE_OR_PERCENT = re.compile("[\udc80-\udcff%]")


def key_of(name: str) -> str:
    """A UTF-8 name itself, and any other with percent escapes: Latin-1's `café.jpg` is `./caf%E9.jpg`."""
    if name.isascii() or not _STRAY_BYTE.search(name):
        return name
    return _ESCAPED + _STRAY_BYTE_OR_PERCENT.sub(lambda match: f"%{path_bytes(match[0])[0]:02X}", name)


def name_of(key: str) -> str:
    """The inverse of `key_of`."""
    if not key.startswith(_ESCAPED):
        return key
    return path_text(unquote_to_bytes(key.removeprefix(_ESCAPED)))


def printable(path: str) -> str:
    """A path as valid text for a message, which a job may have to store."""
    return path_bytes(path).decode("utf-8", "backslashreplace")
