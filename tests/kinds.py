"""The numbers 0 to N - 1, as each kind of dataset. Ray's workers import this module."""

import io
import os
import random
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from torch.utils.data import IterableDataset, TensorDataset, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

import ray_torchsource as rts

N = 16
FLAWED = 5
# The engines of `predict` and `export`, each with the words that its tests have in their names.
ENGINES = {"local": "", "ray": " on Ray"}


def number(sample):
    if isinstance(sample, Mapping | tuple | list):
        return number(next(iter(sample.values() if isinstance(sample, Mapping) else sample)))
    return int(np.asarray(sample).flat[0])


def numbers(samples):
    return list(map(number, samples))


def write_files(folder):
    import soundfile
    import webdataset

    np.save(folder / "tokens.npy", np.arange(N + 1, dtype=np.uint16))
    pq.write_table(pa.table({"n": range(N)}), folder / "rows.parquet", row_group_size=3)
    (folder / "rows.csv").write_text("\n".join(["n", *map(str, range(N))]))
    with webdataset.ShardWriter(str(folder / "%d.tar"), maxcount=N // 4, verbose=0) as writer:
        for n in range(N):
            writer.write({"__key__": str(n), "cls": n})
    (folder / "files").mkdir()
    for n in range(N):
        (folder / f"files/{n:02}.png").write_bytes(_png(n))
        soundfile.write(folder / f"files/{n:02}.wav", [float(n)], 8000, "FLOAT")
        np.save(folder / f"files/{n:02}.npy", [n])
    return folder


def map_style(folder):
    return list(range(N))


def tensors(folder):
    return TensorDataset(torch.arange(N))


def nanoset(folder):
    return rts.Nanoset(folder / "tokens.npy", sequence_length=1)


def packed(folder):
    return rts.Packed([[n, n] for n in range(N)], 3)


def parquet(folder):
    return rts.ParquetDataset(folder / "rows.parquet", shuffle=True)


def tar(folder):
    return rts.TarDataset(folder / "{0..3}.tar", transform=_class_of)


def _class_of(sample):
    return int(sample["cls"])


def data_frame(folder):
    import pandas as pd

    return pd.DataFrame({"n": range(N)})


def csv_file(folder):
    return folder / "rows.csv"


def files(folder):
    return rts.Files(folder / "files/*.npy", np.load)


def image_folder(folder):
    return rts.ImageFolder(folder / "files")


def audio_folder(folder):
    return rts.AudioFolder(folder / "files")


def video_folder(folder):
    """Each video has as many frames as its number, and one more."""
    from tests._datasets.media import video

    if not (root := folder / "videos").exists():
        root.mkdir()
        for n in range(N):
            (root / f"{n:02}.avi").write_bytes(video("avi", "mpeg4", times=range(n + 1)))
    return rts.VideoFolder(root, fps=None)


def hugging_face(folder):
    import datasets

    return datasets.Dataset.from_dict({"n": range(N)}).to_iterable_dataset(num_shards=4).shuffle(seed=0)


def datapipe(folder):
    return IterableWrapper(range(N)).shuffle().sharding_filter()


def web_dataset(folder):
    import webdataset

    shards = webdataset.WebDataset(str(folder / "{0..3}.tar"), shardshuffle=False)
    return shards.compose(_in_any_order).decode().to_tuple("cls")


def _in_any_order(samples):
    samples = list(samples)
    yield from random.Random(get_worker_info().seed if get_worker_info() else random.random()).sample(
        samples, len(samples)
    )


class Plain(IterableDataset):
    epoch = 0

    def __init__(self, folder):
        pass

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(N), N))


class SelfSharding(Plain):
    def __iter__(self):
        worker, everything = get_worker_info(), list(super().__iter__())
        return iter(everything[worker.id :: worker.num_workers] if worker else everything)


def _png(n):
    """A picture whose first pixel is `n`. The others are noise, so that half of its file is not enough."""
    pixels = np.random.default_rng(n).integers(0, 256, (16, 16), dtype=np.uint8)
    pixels[0, 0] = n
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def raises(n):
    if n == FLAWED:
        raise OSError("unreadable")
    return {"n": n}


def is_none(n):
    return None if n == FLAWED else {"n": n}


def is_a_cut_off_image(n):
    data = _png(n)
    return {"n": Image.open(io.BytesIO(data[: len(data) // 2] if n == FLAWED else data))}


def ends_its_process(n):
    if n == FLAWED:
        os._exit(1)
    return {"n": n}


class RefillsOneBuffer:
    def __init__(self):
        self.buffer = torch.zeros(2, dtype=torch.int64)

    def __call__(self, n):
        return {"n": self.buffer.fill_(n)}


class ByIndex:
    """The samples that `make` gives for the numbers."""

    def __init__(self, make):
        self.make = make

    def __len__(self):
        return N

    def __getitem__(self, index):
        return self.make(index)


class ByBatch(ByIndex):
    def __getitems__(self, indices):
        return [self.make(index) for index in indices]


class Streamed(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return (self.make(n) for n in range(N))


def twice(sample):
    return [{"n": number(sample)}] * 2


def collated_numbers(samples):
    return torch.tensor(numbers(samples))
