"""A real S3 server, SeaweedFS, on a host of its own."""

import subprocess
import time
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from devtools.s3 import BUCKET, S3
from release_tests.namespaces import Host
from release_tests.steps import SEAWEEDFS

_PORT = 8333
_START_SECONDS = 120
_KEY = "test"  # The one in the URIs that `S3` makes.


def start_store(host: Host, log: Path) -> S3:
    """Returns once the store has one empty bucket. It runs until its host ends."""
    command = [str(SEAWEEDFS), "server", "-s3", "-dir=/tmp", f"-ip={host.address}", f"-s3.port={_PORT}"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=256", "-volume.max=64"]
    keys = {"AWS_ACCESS_KEY_ID": _KEY, "AWS_SECRET_ACCESS_KEY": _KEY}
    with log.open("w") as file:
        server = host.start(command, keys, stdout=file, stderr=subprocess.STDOUT)
    s3 = S3(f"http://{host.address}:{_PORT}")
    client = boto3.client(
        "s3",
        endpoint_url=s3.endpoint,
        region_name="us-east-1",
        aws_access_key_id=_KEY,
        aws_secret_access_key=_KEY,
        config=Config(retries={"total_max_attempts": 1}),
    )
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        try:
            client.create_bucket(Bucket=BUCKET)
        except (BotoCoreError, ClientError):
            time.sleep(0.5)
        else:
            return s3
    raise RuntimeError(f"SeaweedFS did not start. Its log is {log}.")
