"""The client for S3 and the stores that speak its protocol.

Arrow lists, writes and deletes. Two things are done without it:

- botocore finds the credentials. The library inside Arrow asks for temporary ones on a thread that a forked
  worker does not have.
- An object is read with one GET, which botocore signs and urllib3 sends. Arrow sends a HEAD first, and has at
  most 25 requests in flight.
"""

import contextlib
import threading
import time
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import Any
from urllib.parse import quote, urlsplit
from urllib.request import getproxies, proxy_bypass

import botocore.session
import urllib3
from botocore import UNSIGNED
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import ReadOnlyCredentials
from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError
from botocore.exceptions import ConnectionError as NoConnection
from pyarrow import fs

from ray_torchsource._core.remote.clients import BUSY_STATUSES, EtagClient, Fetched, Version
from ray_torchsource._core.retries import MayPass
from ray_torchsource._core.uris import split_uri

_CONNECTIONS = 256
# For each request. Our own tries repeat a whole listing or upload, which may take thousands.
_ARROW_TRIES = 3
_TIMEOUT = urllib3.Timeout(connect=5.0, read=20.0)


def parse(uri: str) -> tuple[dict[str, Any], str]:
    """The arguments of Arrow's `S3FileSystem` for an escaped URI, with the bucket's region, and the path."""
    has_keys = "@" in split_uri(uri)[0]
    if not has_keys:  # Or Arrow would set up its own search for credentials, which stalls in a fork.
        uri = uri.replace("://", "://none:none@", 1)
    filesystem, path = fs.FileSystem.from_uri(uri)
    _, (options,) = filesystem.__reduce__()
    options["region"] = filesystem.region
    if not has_keys:
        options.update(access_key=None, secret_key=None, session_token=None)
    return options, path


class S3Client(EtagClient):
    """A client for the store that `options`, the arguments of Arrow's `S3FileSystem`, describe."""

    uploads_whole = True

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options | {"allow_delayed_open": True}  # A small upload then takes one request.
        self._options["retry_strategy"] = fs.AwsStandardS3RetryStrategy(_ARROW_TRIES)
        self._lock = threading.Lock()
        self._session: Any = None
        self._credentials: Any = None
        self._arrow: tuple[ReadOnlyCredentials | None, fs.FileSystem] | None = None
        self._pool = urllib3.PoolManager(
            maxsize=_CONNECTIONS, ca_certs=options.get("tls_ca_file_path") or None
        )
        self._get_works: bool | None = None  # Whether our own GET does, which the first read shows.

    @property
    def filesystem(self) -> fs.FileSystem:
        """It is built anew whenever temporary keys have been renewed."""
        keys = self._keys()
        with self._lock:
            if self._arrow is None or self._arrow[0] != keys:
                options = dict(self._options)
                if keys is not None:
                    options.update(access_key=keys.access_key, secret_key=keys.secret_key)
                    options.update(session_token=keys.token)
                self._arrow = (keys, fs.S3FileSystem(**options))
            return self._arrow[1]

    def _keys(self) -> ReadOnlyCredentials | None:
        """Those in the URI, or else those that the AWS command line would use. None where there are none."""
        options = self._options
        if options["access_key"]:
            return ReadOnlyCredentials(options["access_key"], options["secret_key"], None)
        try:
            with self._lock:
                if self._session is None:
                    session = botocore.session.Session()
                    self._credentials = session.get_credentials()
                    self._session = session
            return self._credentials and self._credentials.get_frozen_credentials()
        except (NoConnection, HTTPClientError) as error:
            raise ConnectionError(f"No credentials for S3 could be had: {error}") from None
        except (BotoCoreError, ClientError) as error:
            answer = getattr(error, "response", {})
            if answer.get("ResponseMetadata", {}).get("HTTPStatusCode") in BUSY_STATUSES:
                raise MayPass(str(error)) from None
            raise PermissionError(f"No credentials for S3 could be had: {error}") from None

    def read(self, path: str) -> bytes:
        response = self._get(path, {})
        if response is not None and response.status == 200:
            return response.data
        content = super().read(path)
        self._note_that_arrow_has_read()
        return content

    def fetch_range(self, path: str, start: int, length: int) -> Fetched:
        response = self._get(path, {"Range": f"bytes={start}-{start + length - 1}"})
        if response is not None and response.status == 206:
            size = int(response.headers["Content-Range"].rpartition("/")[2])
            written = parsedate_to_datetime(response.headers["Last-Modified"])
            version = Version(size, int(written.timestamp()), response.headers.get("ETag", ""))
            return Fetched(response.data, version)
        fetched = super().fetch_range(path, start, length)
        if start < fetched.version.size:
            self._note_that_arrow_has_read()
        return fetched

    def _note_that_arrow_has_read(self) -> None:
        if self._get_works is None:
            self._get_works = False

    def _get(self, path: str, headers: dict[str, str]) -> urllib3.BaseHTTPResponse | None:
        """One signed GET.

        Where it gives no content, the caller asks Arrow, which names the cause. If only Arrow can read from
        this store, as from a directory bucket or under a private certificate, it gets all further reads.
        """
        if self._get_works is False:
            return None
        bucket, _, key = path.partition("/")
        if {".", ".."} & set(key.split("/")):  # urllib3 would resolve these, and so ask for another key.
            return None
        options = self._options
        with self._lock:  # Or each thread would look it up.
            base = _bucket_url(bucket, options["region"], options["scheme"], options["endpoint_override"])
        if _is_behind_a_proxy(base):
            return None
        url = base + quote(key)
        if keys := self._keys():
            headers = headers | _signature(url, keys, options["region"], int(time.time() // 60))
        try:
            response = self._pool.urlopen(
                "GET",
                url,
                headers=headers,
                timeout=_TIMEOUT,
                retries=False,
                redirect=False,
                decode_content=False,  # An object that is stored with a Content-Encoding stays as it is.
            )
        except urllib3.exceptions.HTTPError as error:
            if self._get_works:
                raise ConnectionError(f"{path} could not be read: {error}") from None
            return None
        if response.status in BUSY_STATUSES:
            raise MayPass(f"it answered {response.status} {response.reason}")
        if response.status in (200, 206):
            self._get_works = True
        return response


@lru_cache(maxsize=4096)
def _signature(url: str, keys: ReadOnlyCredentials, region: str, minute: int) -> dict[str, str]:
    """The headers that sign a GET. S3 takes them for any range and for minutes, so reads share them."""
    request = AWSRequest("GET", url)
    S3SigV4Auth(keys, "s3", region).add_auth(request)
    return dict(request.headers.items())


@lru_cache
def _bucket_url(bucket: str, region: str, scheme: str, endpoint: str) -> str:
    """What an object's quoted key is appended to."""
    if "://" in endpoint:
        return f"{endpoint.rstrip('/')}/{bucket}/"
    if endpoint:
        return f"{scheme}://{endpoint.rstrip('/')}/{bucket}/"
    # botocore knows each region's hosts, and reads the user's settings. Its request is stopped unsent.
    urls = []

    def stop(request: Any, **_: Any) -> None:
        urls.append(request.url)
        raise StopIteration

    config = Config(signature_version=UNSIGNED)
    client = botocore.session.Session().create_client("s3", region, use_ssl=scheme == "https", config=config)
    client.meta.events.register("request-created", stop)
    with contextlib.suppress(StopIteration):
        client.get_object(Bucket=bucket, Key="key")
    return urls[0].removesuffix("key")


@lru_cache
def _is_behind_a_proxy(url: str) -> bool:
    address = urlsplit(url)
    return address.scheme in getproxies() and not proxy_bypass(address.netloc)
