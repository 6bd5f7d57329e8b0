"""`python -m benchmarks.sides SIDE JOB DATA OUT` does one whole job on photos.

Each side imports only what it needs, and leaves Parquet files with the columns `key` and `predictions`.
`loop` is the plain loop, the experts' loops are tuned, and each other tool is used as its manual advises.
"""

import io
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
BATCH = 32


def image_model(job):
    """From uint8 images. The job "decode" only averages each channel.

    Any other job is a pretrained model's name on the Hub, or torchvision's for one with random weights.
    """
    import torch

    class Means(torch.nn.Module):
        def forward(self, images):
            return images.float().mean((2, 3))

    class Logits(torch.nn.Module):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def forward(self, images):
            return self.net((images / 255 - 0.45) / 0.225)

    class Embeddings(Logits):
        def forward(self, images):
            return self.net((images / 255 - 0.45) / 0.225).pooler_output

    if job == "decode":
        return Means()
    if job.startswith("timm/"):
        import timm

        return Logits(timm.create_model(job.removeprefix("timm/"), pretrained=True)).eval()
    if "/" in job:
        from transformers import AutoModel

        return Embeddings(AutoModel.from_pretrained(job)).eval()
    from torchvision import models

    torch.manual_seed(0)
    return Logits(getattr(models, job)()).eval()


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


def onnx_session(model, example, *, varying):
    """A session of one thread. The tracer exports faster than `torch.export`, and is right for these models.

    `example` has the inputs by name, and `varying` lists the axes whose lengths change.
    """
    import onnxruntime
    import torch

    file = io.BytesIO()
    axes = {name: list(varying) for name in example}
    with torch.no_grad():
        torch.onnx.export(
            model, tuple(example.values()), file, input_names=list(example), dynamic_axes=axes, dynamo=False
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(file.getvalue(), options)


def on_every_core(score, batches):
    """Each core scores batches of its own. Torch's and ONNX Runtime's kernels release Python's lock."""
    import numpy as np
    import torch

    torch.set_num_threads(1)
    with ThreadPoolExecutor(CORES) as threads:
        return np.concatenate(list(threads.map(torch.inference_mode()(score), batches)))


def in_batches(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def _photos(root):
    return sorted(map(str, Path(root).glob("*/*.jpg")))


def _decoded(paths):
    """By torchvision's decoder, which with a uint8 resize is twice as fast as Pillow."""
    import torch
    from torchvision.io import ImageReadMode, decode_jpeg, read_file
    from torchvision.transforms.v2 import functional

    images = (decode_jpeg(read_file(path), ImageReadMode.RGB) for path in paths)
    return torch.stack([functional.center_crop(functional.resize(image, [256]), [224]) for image in images])


def expert(job, root, out):
    """Each core's process decodes and scores batches of its own, in channels_last."""
    import torch
    import torchvision.transforms.v2  # noqa: F401  Once, and not in each worker.

    model = image_model(job).to(memory_format=torch.channels_last)
    layout = torch.contiguous_format if job == "decode" else torch.channels_last
    size = BATCH if job == "decode" else 8

    @torch.inference_mode()
    def score(paths):
        return model(_decoded(paths).contiguous(memory_format=layout)).numpy()

    paths = _photos(root)
    batches = torch.utils.data.DataLoader(paths, size, num_workers=CORES, collate_fn=score)
    write(out, paths, gathered(map(torch.from_numpy, batches), len(paths)))


def onnx(job, root, out):
    """One session that each core calls on small batches beats one with all threads behind a DataLoader."""
    paths = _photos(root)
    session = onnx_session(image_model(job), {"images": _decoded(paths[:1])}, varying=[0])

    def score(batch):
        return session.run(None, {"images": _decoded(batch).numpy()})[0]

    write(out, paths, on_every_core(score, in_batches(paths, 4)))


def ours(job, root, out, engine="local", **options):
    import ray_torchsource as rts

    rts.predict(image_model(job), rts.ImageFolder(root, resize=256, crop=224), out, engine=engine, **options)


def ours_int8(job, root, out):
    ours(job, root, out, precision="int8")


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

    model = image_model(job)
    paths = _photos(root)
    torch.set_num_threads(1 if job == "decode" else CORES)
    builder = PipelineBuilder().add_source(paths).aggregate(BATCH)
    pipeline = (
        builder.pipe(decode, concurrency=CORES, output_order="input").add_sink(4).build(num_threads=CORES)
    )
    with pipeline.auto_stop(), torch.inference_mode():
        rows = gathered((model(images.permute(0, 3, 1, 2)) for images in pipeline), len(paths))
    write(out, paths, rows)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
