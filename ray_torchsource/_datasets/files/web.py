"""Downloading an http(s) URL, with retries, time-outs and a limit on its size.

No error names the URL, which may hold credentials. The caller adds the file's key.
"""

import http.client
import io
import os
import re
import time
import urllib.request
from collections.abc import Callable
from functools import cache
from typing import IO, Any, TypeVar
from urllib.parse import unquote

import urllib3
from urllib3 import exceptions
from urllib3.connection import HTTPConnection, HTTPSConnection

from ray_torchsource._core.retries import MayPass, retried

MOST_BYTES = 2**30
SILENT_SECONDS = 30.0
# A whole answer may take this long, and a second more for each `BYTES_PER_SECOND` that have come.
WHOLE_SECONDS = 120.0
BYTES_PER_SECOND = 100_000
PAUSES = (0.5, 2.0)  # Before the second try, and before the third.
_LONGEST_PAUSE = 30.0
_PASSING_STATUSES = (408, 425, 429)
_CONNECTIONS_PER_HOST = 64
_PIECE = 2**18
_REDIRECTS_ONLY = urllib3.Retry(
    total=None, connect=False, read=False, other=0, status=0, redirect=10, respect_retry_after_header=False
)
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")

T = TypeVar("T")


def download(url: str, into: IO[bytes], most_bytes: int) -> None:
    """Writes all of a URL's content into an empty file, or raises an `OSError`."""

    def receive(response: urllib3.BaseHTTPResponse) -> None:
        if response.status != 200:
            raise OSError(f"the server answered {response.status} {response.reason}, and not with the file")
        into.seek(0)
        into.truncate()
        _copy(response, into, most_bytes)

    _get(url, {}, receive)


def read_range(url: str, start: int, length: int) -> tuple[bytes, int]:
    """Up to `length` bytes from `start` on, and the size of the whole file."""

    def receive(response: urllib3.BaseHTTPResponse) -> tuple[bytes, int]:
        stated = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
        if response.status != 206 or stated is None or int(stated[1]) != start:
            raise OSError("the server does not send parts of a file. Copy the file to a disk or a store")
        size = int(stated[3])
        content = io.BytesIO()
        _copy(response, content, length)
        if content.tell() < min(length, size - start):
            raise MayPass("the answer was cut off")
        return content.getvalue(), size

    return _get(url, {"Range": f"bytes={start}-{start + length - 1}"}, receive)


def _copy(response: urllib3.BaseHTTPResponse, into: IO[bytes], most_bytes: int) -> None:
    too_large = OSError(f"it is past the limit of {most_bytes:,} bytes. Copy it to a disk or a store")
    if (response.length_remaining or 0) > most_bytes:
        raise too_large
    for piece in response.stream(_PIECE):
        if into.tell() + len(piece) > most_bytes:
            raise too_large
        into.write(piece)


def _get(url: str, headers: dict[str, str], receive: Callable[[urllib3.BaseHTTPResponse], T]) -> T:
    """A list of URLs has many dead ones, so each gets far less patience than a store."""
    try:
        return retried(lambda: _try_to_get(url, headers, receive), PAUSES)
    except MayPass as failure:
        raise OSError(f"{failure}, in the last of {len(PAUSES) + 1} tries") from None


def _try_to_get(url: str, headers: dict[str, str], receive: Callable[[urllib3.BaseHTTPResponse], T]) -> T:
    try:
        response = _request(url, headers)
        try:
            _check_status(response)
            return receive(response)
        finally:
            response.close()  # A connection whose answer was read to its end is back in its pool by now.
            response.release_conn()
    except exceptions.LocationValueError:
        raise OSError("it is no valid URL. In a password, write / as %2F and @ as %40") from None
    except exceptions.MaxRetryError as error:  # Its own text holds the URL.
        raise MayPass(str(error.reason)) from None
    except exceptions.NewConnectionError as error:
        raise MayPass(f"no connection was made ({error.__cause__})") from None
    except exceptions.TimeoutError:
        raise MayPass("it timed out") from None
    except exceptions.HTTPError as error:
        raise MayPass(f"the answer was cut off or damaged ({error.args[0]})") from None


def _request(url: str, headers: dict[str, str]) -> urllib3.BaseHTTPResponse:
    address = urllib3.util.parse_url(url)
    client = _client(os.getpid(), _proxy_for(address.scheme, address.netloc))
    return client.request(
        "GET",
        address._replace(auth=None).url,
        headers=headers | urllib3.make_headers(basic_auth=unquote(address.auth or "", "latin-1") or None),
        timeout=SILENT_SECONDS,
        retries=_REDIRECTS_ONLY,
        preload_content=False,
    )


def _check_status(response: urllib3.BaseHTTPResponse) -> None:
    cause = f"the server answered {response.status} {response.reason}"
    if response.status >= 500 or response.status in _PASSING_STATUSES:
        asked = response.headers.get("Retry-After", "")
        raise MayPass(cause, min(int(asked), _LONGEST_PAUSE) if asked.isdecimal() else 0.0)
    if response.status >= 400:
        raise OSError(cause)


@cache
def _proxies() -> dict[str, str]:
    return urllib.request.getproxies()


def _proxy_for(scheme: str | None, host: str | None) -> str | None:
    proxy = _proxies().get(scheme or "")
    if proxy is None or urllib.request.proxy_bypass(host or ""):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


@cache
def _client(process: int, proxy: str | None) -> urllib3.PoolManager:
    """One for each process, since a forked worker must neither use nor close its parent's connections."""
    options: dict[str, Any] = {"num_pools": 8, "maxsize": _CONNECTIONS_PER_HOST}
    if proxy is None:
        client = urllib3.PoolManager(**options)
    else:
        address = urllib3.util.parse_url(proxy)
        login = urllib3.make_headers(proxy_basic_auth=unquote(address.auth or "", "latin-1") or None)
        client = urllib3.ProxyManager(address._replace(auth=None).url, proxy_headers=login, **options)
    client.pool_classes_by_scheme = {"http": _Pool, "https": _SecurePool}  # type: ignore[assignment]
    return client


class _TimedReader(io.RawIOBase):
    """Ends an answer that trickles in. A socket's own time-out starts anew with every byte."""

    def __init__(self, socket_reader: Any) -> None:
        self._reader = socket_reader
        self._deadline = time.monotonic() + WHOLE_SECONDS

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if time.monotonic() > self._deadline:
            raise TimeoutError
        count = self._reader.readinto(buffer)
        self._deadline += count / BYTES_PER_SECOND
        return count

    def close(self) -> None:
        self._reader.close()
        super().close()


class _TimedResponse(http.client.HTTPResponse):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.fp = io.BufferedReader(_TimedReader(self.fp.detach()))  # type: ignore[assignment]


class _Connection(HTTPConnection):
    response_class = _TimedResponse


class _SecureConnection(HTTPSConnection):
    response_class = _TimedResponse


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection


class _SecurePool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _SecureConnection
