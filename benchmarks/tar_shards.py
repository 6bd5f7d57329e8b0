"""Whole jobs over JPEGs in tar shards, from the start of a process to Parquet on disk.

Both sides run one function on each JPEG: Pillow decodes it, and torchvision resizes it to 256 and crops it to
224. The model only averages each channel. Ours starts without an index, and so builds one each time.
WebDataset runs with one worker per core and with two, and the faster counts.

`python -m benchmarks.tar_shards SIDE SHARDS OUT` does one side's job.
"""

import io
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from benchmarks import sides
from benchmarks.harness import Row

SHARDS = 6 * sides.CORES  # Every worker gets as many as the others.


def decoder():
    from PIL import Image
    from torchvision import transforms

    steps = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), transforms.PILToTensor()])
    return lambda content: steps(Image.open(io.BytesIO(content)).convert("RGB"))


def ours(folder, out):
    import ray_torchsource as rts

    decode = decoder()
    photos = rts.TarDataset(folder, transform=lambda sample: decode(sample["jpg"]))
    rts.predict(sides.image_model("decode"), photos, out, engine="local")


def web_dataset(folder, out, workers):
    import torch
    import webdataset

    torch.set_num_threads(1)  # Its threads would only spin on the workers' cores.
    model = sides.image_model("decode")
    shards = webdataset.WebDataset(sorted(map(str, Path(folder).glob("*.tar"))), shardshuffle=False)
    photos = shards.map_dict(jpg=decoder()).to_tuple("__key__", "jpg").batched(sides.BATCH)
    keys = []
    rows = []
    with torch.inference_mode():
        for names, images in torch.utils.data.DataLoader(photos, batch_size=None, num_workers=workers):
            keys += names
            rows += model(images).tolist()
    sides.write(out, keys, torch.tensor(rows).numpy())


PEERS = {f"{n} workers": partial(web_dataset, workers=n) for n in (sides.CORES, 2 * sides.CORES)}
SIDES = {"ours": ours, **PEERS}


def write_shards(folder: Path, count: int) -> Path:
    import webdataset

    from benchmarks.workloads import write_jpegs

    write_jpegs(folder / "photos", min(count, 1000))
    photos = sorted((folder / "photos").glob("*/*.jpg"))
    (folder / "shards").mkdir()
    pattern = str(folder / "shards" / "%03d.tar")
    with webdataset.ShardWriter(pattern, maxcount=-(-count // SHARDS), verbose=0) as writer:
        for number in range(count):
            photo = photos[number % len(photos)]
            writer.write({"__key__": f"{number:07d}", "jpg": photo.read_bytes(), "cls": photo.parent.name})
    return folder / "shards"


def in_a_process(side: str, shards: Path, out: Path) -> None:
    env = {**os.environ, "RAY_TORCHSOURCE_CACHE": str(out.with_name("cache"))}
    command = [sys.executable, "-m", "benchmarks.tar_shards", side, shards, out]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{side} failed:\n{done.stderr[-3000:]}")


def compare(count: int, passes: int) -> Row:
    from benchmarks.processes import timed

    with tempfile.TemporaryDirectory() as folder:
        shards = write_shards(Path(folder), count)
        runs = {side: partial(in_a_process, side, shards) for side in SIDES}
        seconds = timed(runs, Path(folder), passes=passes, tolerance=1e-5)
    best = min(PEERS, key=seconds.get)
    return Row(
        f"{count:,} JPEGs in tar shards, against WebDataset in a DataLoader, with the same decoder",
        seconds[best] / seconds["ours"],
        target=1,
        detail=f"{seconds['ours']:.1f} s against {seconds[best]:.1f} s with {best}",
    )


def run(quick: bool) -> Iterable[Row]:
    if quick:
        yield compare(20 * SHARDS, passes=1)
    else:
        yield compare(12_000, passes=5)


if __name__ == "__main__":
    SIDES[sys.argv[1]](*sys.argv[2:])
