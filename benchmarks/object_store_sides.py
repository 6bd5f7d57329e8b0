"""Each side's program in the suite `object_store`."""

import multiprocessing
import time
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.tar_shards import decoder
from devtools.s3 import BUCKET, S3

WIDTH = 2049
BATCH = 32
_WINDOWS_IN_A_DOCUMENT = 8
IMPORTS = [
    *(
        "benchmarks.object_store_sides",
        "torchvision",
        "PIL.JpegImagePlugin",
        "litdata",
        "obstore",
        "webdataset",
    ),
    *("ray_torchsource._setup_dataloader", "ray_torchsource._core.remote.s3"),
    *("ray_torchsource._datasets.tokens.nanoset", "ray_torchsource._datasets.tar.dataset"),
]


class Read(NamedTuple):
    seconds: float
    numbers: np.ndarray
    last_tokens: np.ndarray
    state: Any


def as_a_script() -> None:
    import torch

    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)  # Its threads would only spin on the workers' cores.


def write_tokens(folder: Path, windows: int, files: int) -> np.ndarray:
    """Writes one corpus in both formats. A window's first token is its number. Returns each one's last."""
    import litdata
    import torch

    from ray_torchsource._datasets.tokens.manifest import SUFFIX, Manifest, ShardRecord, shard_path

    corpus = np.random.default_rng(0).integers(50_257, size=(windows, WIDTH), dtype=np.uint16)
    corpus[:, 0] = np.arange(windows)
    documents = corpus.reshape(-1, _WINDOWS_IN_A_DOCUMENT * WIDTH)

    (folder / "ours").mkdir()
    prefix = str(folder / "ours" / "web")
    manifest = Manifest("gpt2", "", 2, 0, complete=True)
    for number, shard in enumerate(np.split(documents, files)):
        path = shard_path(prefix, number)
        shard.tofile(path)
        np.arange(shard.shape[1], shard.size + 1, shard.shape[1], dtype="<u8").tofile(f"{path}.index")
        Path(f"{path}.metadata").write_text(f"gpt2|2\n{shard.size}\n{shard.size:,} T")
        manifest.shards.append(ShardRecord(len(shard), shard.size, ""))
    Path(prefix + SUFFIX).write_bytes(manifest.encoded())

    (folder / "litdata").mkdir()
    # The writer that `litdata.optimize` runs in its workers. It counts a chunk's size in tokens.
    writer = litdata.streaming.Cache(
        str(folder / "litdata"), chunk_size=corpus.size // files, item_loader=litdata.TokensLoader()
    )
    for number, document in enumerate(documents):
        writer[number] = torch.from_numpy(document)
    writer.done()
    writer.merge()
    return corpus[:, -1].copy()


def _nanoset(s3: S3, cache: str):
    import ray_torchsource as rts

    return rts.Nanoset(s3.uri("ours/web"), sequence_length=WIDTH - 1, stride=WIDTH, cache_dir=cache)


def fill_our_cache(s3: S3, cache: str) -> None:
    """With what an epoch leaves there, but in the files' order, which takes few requests."""
    tokens = _nanoset(s3, cache)
    for indices in np.array_split(np.argsort(tokens.dataset_sample_index), 16):
        tokens.__getitems__(indices.tolist())


def our_tokens(s3: S3, cache: str, workers: int):
    from torch.utils.data import DataLoader

    import ray_torchsource as rts

    return rts.setup_dataloader(DataLoader(_nanoset(s3, cache), BATCH, num_workers=workers))


def litdata_tokens(s3: S3, cache: str, workers: int):
    import litdata

    options = {"aws_access_key_id": "test", "aws_secret_access_key": "test", "region_name": "us-east-1"}
    tokens = litdata.StreamingDataset(
        f"s3://{BUCKET}/litdata",
        cache_dir=cache,
        item_loader=litdata.TokensLoader(block_size=WIDTH),
        shuffle=True,
        drop_last=True,
        max_cache_size="50GB",
        storage_options=options | {"endpoint_url": s3.endpoint},
    )
    return litdata.StreamingDataLoader(tokens, batch_size=BATCH, num_workers=workers)


def read_tokens(build, batches: int | None, state: Any) -> Read:
    began = time.perf_counter()
    loader = build()
    if state is not None:
        loader.load_state_dict(state)
    ends = []
    running = iter(loader)
    for batch in islice(running, batches):
        ids = (batch["input_ids"] if isinstance(batch, dict) else batch).long()
        ends.append(ids.numpy()[:, :: WIDTH - 1].copy())
    seconds = time.perf_counter() - began
    return Read(seconds, *np.concatenate(ends).T, loader.state_dict())


def _decoded(decode, key_field: str, sample: dict):
    return int(sample[key_field].rpartition("/")[2]), decode(sample["jpg"])


def build_index(s3: S3) -> float:
    import ray_torchsource as rts

    began = time.perf_counter()
    rts.TarDataset(s3.uri("shards"))
    return time.perf_counter() - began


def our_photos(s3: S3, names: list[str], workers: int):
    from torch.utils.data import DataLoader

    import ray_torchsource as rts

    photos = rts.TarDataset(s3.uri("shards"), transform=partial(_decoded, decoder(), "key"))
    return rts.setup_dataloader(DataLoader(photos, BATCH, shuffle=True, num_workers=workers))


def web_dataset_photos(s3: S3, names: list[str], workers: int):
    import webdataset
    from botocore.auth import S3SigV4QueryAuth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials
    from torch.utils.data import DataLoader

    requests = [AWSRequest("GET", f"{s3.endpoint}/{BUCKET}/shards/{name}") for name in names]
    for request in requests:
        S3SigV4QueryAuth(Credentials("test", "test"), "s3", "us-east-1").add_auth(request)
    shards = webdataset.WebDataset([request.url for request in requests], shardshuffle=100)
    photos = shards.shuffle(1000).map(partial(_decoded, decoder(), "__key__")).batched(BATCH)
    return DataLoader(photos, batch_size=None, num_workers=workers)


def read_photos(build) -> tuple[float, list[tuple[int, int]]]:
    """The seconds of an epoch, and each photo's number with one of its pixels."""
    began = time.perf_counter()
    pixels = []
    for numbers, images in build():
        pixels += zip(numbers.tolist(), images[:, 0, 100, 100].tolist(), strict=True)
    return time.perf_counter() - began, sorted(pixels)
