"""An S3 server on loopback."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import quote

import boto3
from botocore.config import Config
from moto.server import ThreadedMotoServer

BUCKET = "bucket"


@dataclass(frozen=True)
class S3:
    endpoint: str

    def uri(self, key: str) -> str:
        """A URI that holds the endpoint and the keys, so PyArrow opens it in any process."""
        endpoint = quote(self.endpoint, safe="")
        return f"s3://test:test@{BUCKET}/{key}?endpoint_override={endpoint}&region=us-east-1"

    def client(self):
        """boto3's client, to set up and check objects without the code under test."""
        return boto3.client(
            "s3",
            endpoint_url=self.endpoint,
            region_name="us-east-1",
            aws_access_key_id="test",
            aws_secret_access_key="test",
            config=Config(retries={"total_max_attempts": 1}),
        )

    def create_bucket(self) -> dict:
        return self.client().create_bucket(Bucket=BUCKET)


@contextmanager
def s3_server() -> Iterator[S3]:
    """Runs moto's server, with one empty bucket."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    try:
        s3 = S3("http://{}:{}".format(*server.get_host_and_port()))
        s3.create_bucket()
        yield s3
    finally:
        server.stop()
