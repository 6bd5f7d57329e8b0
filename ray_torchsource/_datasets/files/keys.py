"""A file's key: its path, as valid text even where the name is not UTF-8, or its URL without credentials."""

import re
from urllib.parse import unquote_to_bytes, urlsplit

from ray_torchsource._core.listing import path_bytes, path_text
from ray_torchsource._core.uris import redact, split_uri

# Hidden names are never listed, so no other file's key begins with a dot.
_ESCAPED = "./"
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_STRAY_BYTE_OR_PERCENT = re.compile("[\udc80-\udcff%]")
_SECRET_NAME = re.compile(
    r"^x-(amz|goog)-|secret|token|passw|credential|signature|(key|keyid|jwt|hmac)$"
    r"|(^|[_.-])(sig|auth|authorization|pwd|pass)$",
    re.IGNORECASE,
)
# What S3, CloudFront, Google and Azure put beside a signature, such as the time at which it ends.
_TERMS_OF_A_SIGNATURE = {
    *("expires", "policy", "key-pair-id", "googleaccessid"),
    *("sv", "ss", "srt", "sr", "sp", "st", "se", "si", "sip", "spr"),
    *("skoid", "sktid", "skt", "ske", "sks", "skv"),
}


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


def without_credentials(uri: str) -> str:
    """A URI or URL as a key: the same whoever reads it, and however often it is signed anew."""
    try:
        parts = urlsplit(uri)
        parts.port  # noqa: B018 (it raises where a slash in the password has cut the host off)
    except ValueError:
        return redact(uri.partition("?")[0])
    user, _, host = parts.netloc.rpartition("@")
    if is_url(uri):
        query = _public_query(parts.query)
        return f"{parts.scheme}://{host}{parts.path}" + (f"?{query}" if query else "")
    if user and ":" not in user:  # Azure's container stands here.
        host = parts.netloc
    return f"{parts.scheme}://{host}{split_uri(uri)[1]}"  # A store's query holds only its options.


def is_url(location: str) -> bool:
    return location[:8].lower().startswith(("http://", "https://"))


def _public_query(query: str) -> str:
    fields = query.split("&")
    names = [field.partition("=")[0] for field in fields]
    is_signed = any(name.lower() in ("sig", "signature") for name in names)
    kept = []
    for name, field in zip(names, fields, strict=True):
        if _SECRET_NAME.search(name) or (is_signed and name.lower() in _TERMS_OF_A_SIGNATURE):
            continue
        kept.append(field)
    return "&".join(kept)
