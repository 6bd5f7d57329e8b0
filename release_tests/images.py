"""Reads 224 x 224 JPEGs from S3, one request each. It uploads them first, and deletes them afterwards."""

import argparse
import io
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow.fs
import torch
from PIL import Image

from release_tests import job

FLAGS = job.flags(__doc__, rows=200_000)
FLAGS.add_argument("--uri", required=True, help="s3://BUCKET/PREFIX, under which it makes a new folder")
FLAGS.add_argument("--objects", type=int, default=10_000, help="distinct images; the rows cycle through them")


def shade(number):
    """The grey of an image's corner, by which the consumer knows it."""
    return number % 32 * 8


def jpeg(number: int) -> bytes:
    coarse = np.random.default_rng(number).integers(0, 256, (56, 56, 3), dtype=np.uint8)
    image = Image.fromarray(coarse).resize((224, 224))
    image.paste((shade(number),) * 3, (0, 0, 32, 32))
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


class StoredImages:
    def __init__(self, rows: int, uri: str, folder: str, objects: int) -> None:
        self.rows, self.folder, self.objects = rows, folder, objects
        self.filesystem, _ = pyarrow.fs.FileSystem.from_uri(uri)

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, index: int) -> dict[str, Image.Image]:
        with self.filesystem.open_input_stream(f"{self.folder}/{index % self.objects}.jpg") as file:
            return {"image": Image.open(io.BytesIO(file.read())).convert("RGB")}


def run(options: argparse.Namespace) -> job.Result:
    filesystem, prefix = pyarrow.fs.FileSystem.from_uri(options.uri)
    folder = f"{prefix}/images-{uuid.uuid4().hex}"

    def upload(number: int) -> None:
        with filesystem.open_output_stream(f"{folder}/{number}.jpg") as file:
            file.write(jpeg(number))

    def is_right(batch: dict[str, torch.Tensor]) -> bool:
        error = batch["image"][:, 0, 0, 0] - shade(batch["index"] % options.objects)
        return batch["image"].shape[1:] == (224, 224, 3) and bool(error.abs().max() <= 2)

    def factory_of(rows: int) -> partial:
        return partial(StoredImages, rows, options.uri, folder, options.objects)

    filesystem.create_dir(folder)
    try:
        with ThreadPoolExecutor(16) as threads:
            list(threads.map(upload, range(options.objects)))
        figures = job.time_read(factory_of, options, is_right)
    finally:
        filesystem.delete_dir(folder)
    is_aws = options.uri.startswith("s3://") and "endpoint_override" not in options.uri
    return job.publish("images", figures, options.out, [] if is_aws else ["the store is not Amazon's S3"])


if __name__ == "__main__":
    job.submit(run, FLAGS)
