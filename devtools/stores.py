"""Servers and emulators of object stores on loopback, and mounts of a bucket.

`make stores` installs them. Each server has one empty bucket, and `uri(key)` holds all that a client needs.
"""

import base64
import hmac
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlencode

import urllib3

from devtools.loopback import ROOT
from devtools.s3 import BUCKET, S3

SEAWEEDFS = ROOT / ".venv/seaweedfs/bin/weed"
AZURITE = ROOT / ".venv/azurite/node_modules/.bin/azurite-blob"
RCLONE = ROOT / ".venv/rclone/bin/rclone"
EMULATORS = ROOT / ".venv/emulators"
_START_SECONDS = 90
_ACCOUNT = "account"
_ACCOUNT_KEY = b"a key for the tests"


@dataclass(frozen=True)
class Gcs:
    endpoint: str

    def uri(self, key: str) -> str:
        host = self.endpoint.removeprefix("http://")
        return f"gs://anonymous@{BUCKET}/{key}?scheme=http&endpoint_override={host}"


@dataclass(frozen=True)
class Azure:
    """A storage account without a hierarchical namespace."""

    endpoint: str

    def uri(self, key: str) -> str:
        host = self.endpoint.removeprefix("http://")
        return f"abfs://{_ACCOUNT}@{host}/{BUCKET}/{key}?enable_tls=false&{_azure_token()}"


def _azure_token() -> str:
    """A shared access signature for the whole account."""
    terms = {"sp": "rwdlacu", "ss": "b", "srt": "sco", "st": "", "se": "2099-01-01", "sip": "", "spr": ""}
    terms["sv"] = "2019-12-12"
    signed = "\n".join([_ACCOUNT, *terms.values(), ""])
    terms["sig"] = base64.b64encode(hmac.digest(_ACCOUNT_KEY, signed.encode(), "sha256")).decode()
    return urlencode({name: value for name, value in terms.items() if value})


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def _running(command: list, is_ready: Callable[[], object], **variables: str) -> Iterator[None]:
    """Runs a program in a temporary folder, and waits until `is_ready` returns true without an error."""
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w+") as log:
        program = subprocess.Popen(command, cwd=folder, env=os.environ | variables, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _succeeds(is_ready):
                if program.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read()[-3000:]}")
                time.sleep(0.2)
            yield
        finally:
            program.kill()
            program.wait()


def _succeeds(check: Callable[[], object]) -> bool:
    try:
        return bool(check())
    except Exception:
        return False


@contextmanager
def seaweedfs(address: str = "127.0.0.1", launcher: Sequence[str] = ()) -> Iterator[S3]:
    """A real S3 server, which checks signatures. `launcher` is a command that runs it where `address` is."""
    names = [
        f"{server}.port{kind}" for server in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    command = [*launcher, SEAWEEDFS, "server", "-s3", "-dir=.", f"-ip={address}", "-master.telemetry=false"]
    command += ["-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256", "-volume.max=64"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    s3 = S3(f"http://{address}:{ports['s3.port']}")

    def takes_an_upload() -> bool:
        """It answers some 20 s before it makes room for objects."""
        client = s3.client()
        if not client.list_buckets()["Buckets"]:
            s3.create_bucket()
        for _ in range(8):  # The very first may get through early.
            client.put_object(Bucket=BUCKET, Key="first", Body=os.urandom(2**17))
        return client.delete_object(Bucket=BUCKET, Key="first")

    with _running(command, takes_an_upload, AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="test"):
        yield s3


@contextmanager
def azurite() -> Iterator[Azure]:
    """Microsoft's emulator of Azure's blob storage."""
    (port,) = _free_ports(1)
    azure = Azure(f"http://127.0.0.1:{port}")
    command = [AZURITE, "--blobHost", "127.0.0.1", "--blobPort", str(port), "--disableTelemetry"]
    command += ["--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]

    def create_container() -> bool:
        url = f"{azure.endpoint}/{_ACCOUNT}/{BUCKET}?restype=container&{_azure_token()}"
        return urllib3.request("PUT", url, retries=False).status == 201

    accounts = f"{_ACCOUNT}:{base64.b64encode(_ACCOUNT_KEY).decode()}"
    with _running(command, create_container, AZURITE_ACCOUNTS=accounts):
        yield azure


@contextmanager
def gcs_emulator() -> Iterator[Gcs]:
    (port,) = _free_ports(1)
    gcs = Gcs(f"http://127.0.0.1:{port}")
    # By itself it serves one connection at a time, and so blocks behind a client that keeps a file open.
    start = "import http.server as s, runpy; s.HTTPServer = s.ThreadingHTTPServer; "
    start += "runpy.run_module('gcp_storage_emulator', run_name='__main__')"
    command = [sys.executable, "-c", start, "start", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--in-memory", "--default-bucket", BUCKET]

    def has_bucket() -> bool:
        return urllib3.request("GET", f"{gcs.endpoint}/storage/v1/b/{BUCKET}", retries=False).status == 200

    with _running(command, has_bucket, PYTHONPATH=str(EMULATORS)):
        yield gcs


@contextmanager
def _mounted(command: list, **variables: str) -> Iterator[Path]:
    """Runs a program that mounts something on the folder which it gets as its last argument."""
    folder = Path(tempfile.mkdtemp(prefix="rts-mount-"))
    try:
        with _running([*command, folder], folder.is_mount, **variables):
            yield folder
    finally:
        subprocess.run(["fusermount3", "-uz", folder], check=False)
        folder.rmdir()


@contextmanager
def rclone_mount(s3: S3, *flags: str) -> Iterator[Path]:
    """The bucket as a folder, with rclone's defaults: a file is written once, from start to end."""
    command = [RCLONE, "mount", "--config", "", "--s3-provider", "Other", "--s3-endpoint", s3.endpoint]
    command += ["--s3-access-key-id", "test", "--s3-secret-access-key", "test", *flags, f":s3:{BUCKET}"]
    with _mounted(command) as folder:
        yield folder


@contextmanager
def mountpoint_stand_in() -> Iterator[Path]:
    """An empty folder under the rules of Mountpoint for Amazon S3."""
    with _mounted([sys.executable, ROOT / "devtools/mountpoint.py"], PYTHONPATH=str(EMULATORS)) as folder:
        yield folder
