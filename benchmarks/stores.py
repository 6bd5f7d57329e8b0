"""`predict` over photos on an S3 server that adds 30 ms to each request, against the same on the local disk.

The model waits, as the host does for a GPU. Both sides take default arguments, and are timed from the listing
to the finished folder. The server is SeaweedFS, which shares this machine's cores with the job.
"""

import multiprocessing
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.harness import Row, race
from devtools.proxy import proxy_to
from devtools.s3 import BUCKET, S3
from devtools.stores import seaweedfs

DELAY = 0.03


def waiting_model(seconds: float, batch: dict) -> dict:
    time.sleep(seconds * len(batch["image"]))
    return {"colour": batch["image"][:, :, ::16, ::16].float().mean((2, 3))}


def score(photos: str, out: Path, seconds: float, options: dict) -> dict:
    import ray_torchsource as rts

    dataset = rts.ImageFolder(photos, **options)
    # The default where no cluster is named. The benchmarks' settings name one.
    result = rts.predict(partial(waiting_model, seconds), dataset, out, engine="local")
    rows = result.to_arrow().to_pydict()
    shutil.rmtree(out)
    return rows


def _serve(server: str, pipe) -> None:
    with proxy_to(server, delay=DELAY) as proxy:
        pipe.send(proxy.endpoint)
        pipe.recv()


@contextmanager
def far_away(s3: S3) -> Iterator[S3]:
    """The store behind a proxy, in a process that does not share the job's GIL."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(s3.endpoint, theirs), daemon=True)
    process.start()
    try:
        yield S3(ours.recv())
    finally:
        ours.send("end")
        process.join()


def write_photos(folder: Path, s3: S3, count: int) -> None:
    """JPEGs of 640 x 640, in the folder and in the store."""
    from PIL import Image

    from benchmarks.workloads import write_jpegs

    write_jpegs(folder / "small", min(count, 100))
    originals = sorted((folder / "small").glob("*/*.jpg"))
    for path in originals:
        Image.open(path).resize((640, 640)).save(path, quality=90)
    client = s3.client()

    def write(number: int) -> None:
        key = f"photos/{number % 10}/{number}.jpg"
        content = originals[number % len(originals)].read_bytes()
        (folder / key).parent.mkdir(parents=True, exist_ok=True)
        (folder / key).write_bytes(content)
        client.put_object(Bucket=BUCKET, Key=key, Body=content)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, range(count)))


def compare(folder: Path, far: S3, count: int, passes: int, seconds: float, options: dict) -> Row:
    sources = {"disk": str(folder / "photos"), "store": far.uri("photos")}
    sides = {
        name: partial(score, source, folder / "out", seconds, options) for name, source in sources.items()
    }
    taken = race(sides, passes=passes, warm=0)
    what = "resized to 224" if options else "of 640 x 640"
    return Row(
        f"{count:,} photos {what} on a store that adds 30 ms, against the local disk, "
        f"with a model that waits {seconds * 1000:g} ms for each",
        taken["disk"] / taken["store"],
        target=0.8,
        detail=f"{count / taken['store']:,.0f} against {count / taken['disk']:,.0f} photos a second",
    )


def run(quick: bool) -> Iterable[Row]:
    count = 100 if quick else 800
    passes = 1 if quick else 3
    with tempfile.TemporaryDirectory() as folder, seaweedfs() as s3, far_away(s3) as far:
        write_photos(Path(folder), s3, count)
        score(far.uri("photos/0"), Path(folder, "out"), 0.0, {"resize": 256})  # It imports all.
        for options in ({"resize": 256, "crop": 224}, {}):
            yield compare(Path(folder), far, count, passes, 0.004, options)
