"""The parts of a store's URI, and the credentials in it."""

import re

# An AWS secret may hold a slash, which users often leave unescaped.
_PASSWORD = re.compile(r"(://)[^/\s:@]*:\S*@")
_QUERY_SECRET = re.compile(r"([?&][\w-]*(?:secret|token|password|key|sig)[\w-]*=)[^&\s'\"]+", re.IGNORECASE)
_OPTIONS = re.compile(r"(.*)\?(\w+=.*)", re.DOTALL)


def is_uri(location: str) -> bool:
    return "://" in location


def split_uri(uri: str) -> tuple[str, str, str]:
    """A store's URI as its scheme and host, its path, and its options.

    The options begin at the last `?name=`. Any other `?` is part of the path, and so is a `#`:
    `s3://b/run#2/?.csv?region=x` gives `("s3://b", "/run#2/?.csv", "region=x")`.
    """
    address = uri
    options = ""
    if found := _OPTIONS.fullmatch(uri):
        address, options = found.groups()
    scheme, _, rest = address.partition("://")
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host}", slash + path, options


def has_a_slash_in_its_password(uri: str) -> bool:
    host, path, _ = split_uri(uri)
    return "@" in path and "@" not in host and _PASSWORD.match(uri, uri.index("://")) is not None


def redact(text: str) -> str:
    """`text` without the credentials of any URI in it."""
    return _QUERY_SECRET.sub(r"\1***", _PASSWORD.sub(r"\1***@", text))
