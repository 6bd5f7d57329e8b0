"""`python -m benchmarks.sides SIDE JOB DATA OUT` does one whole job, as that side's manual advises.

Each side imports only what it needs, and leaves Parquet files with the columns `key` and `predictions`.
"""

import json
import os
import sys
from pathlib import Path

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
BATCH = 32


def image_model(job):
    """From uint8 images. The job "decode" only averages each channel."""
    import torch

    class Model(torch.nn.Module):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def forward(self, images):
            return (
                images.float().mean((2, 3)) if self.net is None else self.net((images / 255 - 0.45) / 0.225)
            )

    if job == "decode":
        return Model(None)
    from torchvision import models

    torch.manual_seed(0)
    return Model(getattr(models, job)()).eval()


def torchvision_folder(root):
    from torchvision import datasets, transforms

    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.PILToTensor()]
    return datasets.ImageFolder(root, transforms.Compose(steps))


def gathered(outputs, count):
    """Into one tensor. In a list, they would make glibc's heap grow by a batch's activations each."""
    rows, done = None, 0
    for output in outputs:
        rows = output.new_empty(count, output.shape[1]) if rows is None else rows
        rows[done : done + len(output)] = output
        done += len(output)
    assert done == count
    return rows.numpy()


def write(out, keys, rows):
    import pyarrow as pa
    import pyarrow.parquet as pq

    Path(out).mkdir()
    predictions = pa.FixedSizeListArray.from_arrays(rows.reshape(-1), rows.shape[1])
    pq.write_table(
        pa.table({"key": keys, "predictions": predictions}), f"{out}/0.parquet", use_dictionary=False
    )


def loop(job, root, out, workers=CORES):
    import torch

    model, photos = image_model(job), torchvision_folder(root)
    if job == "decode" and workers:  # Its threads would only spin on the workers' cores.
        torch.set_num_threads(1)
    batches = torch.utils.data.DataLoader(photos, BATCH, num_workers=workers)
    with torch.inference_mode():
        rows = gathered((model(images) for images, _ in batches), len(photos))
    write(out, [path for path, _ in photos.samples], rows)


def ours(job, root, out, engine="local"):
    import ray_torchsource as rts

    rts.predict(image_model(job), rts.ImageFolder(root, resize=256, crop=224), out, engine=engine)


def ours_on_ray(job, root, out):
    ours(job, root, out, "ray")


def ours_unchanged(job, root, out):
    import ray_torchsource as rts

    rts.predict(image_model(job), torchvision_folder(root), out, engine="local")


def daft(job, root, out):
    import daft
    import numpy as np
    import torch

    @daft.cls(max_concurrency=1)
    class Score:
        def __init__(self):
            self.model = image_model(job)
            torch.set_num_threads(1 if job == "decode" else CORES)

        @daft.method.batch(return_dtype=daft.DataType.list(daft.DataType.float32()), batch_size=BATCH)
        def __call__(self, images):
            with torch.inference_mode():
                return list(
                    self.model(torch.from_numpy(np.stack(images.to_pylist())).permute(0, 3, 1, 2)).numpy()
                )

    files = daft.from_glob_path(f"{root}/*/*.jpg")
    images = daft.col("path").download().decode_image().resize(341, 256).crop((58, 16, 224, 224))
    files.select(daft.col("path").alias("key"), Score()(images).alias("predictions")).write_parquet(out)


def ray_data(job, root, out):
    import ray
    import torch

    model = image_model(job)

    def score(batch):
        images = torch.from_numpy(batch["image"][:, 16:240, 58:282].copy()).permute(0, 3, 1, 2)
        with torch.inference_mode():
            return {"key": batch["path"], "predictions": model(images).tolist()}

    ray.init(include_dashboard=False)
    images = ray.data.read_images(root, size=(256, 341), mode="RGB", include_paths=True)
    images.map_batches(score, batch_size=BATCH).write_parquet(out)


def spdl(job, root, out):
    import spdl.io
    import torch
    from spdl.pipeline import PipelineBuilder

    def decode(paths):
        steps = "scale=341:256:flags=bilinear,format=rgb24,crop=224:224:58:16"
        return spdl.io.to_torch(spdl.io.load_image_batch(paths, width=None, height=None, filter_desc=steps))

    model, paths = image_model(job), sorted(map(str, Path(root).glob("*/*.jpg")))
    torch.set_num_threads(1 if job == "decode" else CORES)
    builder = PipelineBuilder().add_source(paths).aggregate(BATCH)
    pipeline = (
        builder.pipe(decode, concurrency=CORES, output_order="input").add_sink(4).build(num_threads=CORES)
    )
    with pipeline.auto_stop(), torch.inference_mode():
        rows = gathered((model(images.permute(0, 3, 1, 2)) for images in pipeline), len(paths))
    write(out, paths, rows)


def _encoder():
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MINILM)

    def collate(texts):
        return tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")

    def pool(output, batch):
        summed = (output.last_hidden_state * batch["attention_mask"][..., None]).sum(1)
        return torch.nn.functional.normalize(summed)

    return AutoModel.from_pretrained(MINILM), collate, pool


def text_loop(job, path, out):
    import torch

    (model, collate, pool), texts = _encoder(), json.loads(Path(path).read_text())
    batches = torch.utils.data.DataLoader(texts, BATCH, collate_fn=collate, num_workers=1)
    with torch.inference_mode():
        rows = gathered((pool(model(**batch), batch) for batch in batches), len(texts))
    write(out, list(range(len(texts))), rows)


def text_ours(job, path, out):
    import ray_torchsource as rts

    (model, collate, pool), texts = _encoder(), json.loads(Path(path).read_text())
    rts.predict(model, texts, out, collate_fn=collate, postprocess=pool, engine="local")


def sentence_transformers(job, path, out):
    from sentence_transformers import SentenceTransformer

    texts = json.loads(Path(path).read_text())
    write(out, list(range(len(texts))), SentenceTransformer(MINILM).encode(texts, batch_size=BATCH))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
