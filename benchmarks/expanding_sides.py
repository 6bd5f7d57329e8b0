"""`python -m benchmarks.expanding_sides SIDE BATCH_SIZE DATA OUT` does one whole job.

Each side is written as its manual advises, and leaves Parquet files with the columns `key`, `predictions`,
and either `chunk` or `seconds`.
"""

import json
import resource
import sys
from pathlib import Path

from benchmarks.sides import CORES, MINILM, image_model

CHUNK_WORDS = 128
SIDE = 224


def cut(text):
    """A document's paragraphs, of which a long one gives several chunks."""
    for paragraph in text.split("\n\n"):
        words = paragraph.split()
        for start in range(0, len(words), CHUNK_WORDS):
            yield " ".join(words[start : start + CHUNK_WORDS])


def documents_ours(size, path, out):
    from sentence_transformers import SentenceTransformer

    import ray_torchsource as rts

    def chunks(document):
        return cut(document["text"])

    rts.predict(SentenceTransformer(MINILM), path, out, key="id", expand=chunks, engine="local")


def documents_daft(size, path, out):
    import daft
    from daft.functions import embed_text, unnest

    kind = daft.DataType.struct({"chunk": daft.DataType.int64(), "passage": daft.DataType.string()})

    @daft.func(return_dtype=daft.DataType.list(kind))
    def chunks(text):
        return [{"chunk": number, "passage": passage} for number, passage in enumerate(cut(text))]

    rows = daft.read_parquet(path).select(daft.col("id").alias("key"), chunks(daft.col("text")).alias("own"))
    rows = rows.explode("own").select("key", unnest(daft.col("own")))
    vectors = embed_text(daft.col("passage"), provider="transformers", model=MINILM, batch_size=int(size))
    rows.select("key", "chunk", vectors.alias("predictions")).write_parquet(out)


def documents_ray_data(size, path, out):
    import ray

    def chunks(document):
        passages = enumerate(cut(document["text"]))
        return [{"key": document["id"], "chunk": number, "passage": passage} for number, passage in passages]

    class Embed:
        def __init__(self):
            import torch
            from sentence_transformers import SentenceTransformer

            torch.set_num_threads(CORES)  # The other stages are brief, so the model may have every core.
            self.model = SentenceTransformer(MINILM)

        def __call__(self, batch):
            vectors = self.model.encode(list(batch["passage"]))
            return {"key": batch["key"], "chunk": batch["chunk"], "predictions": vectors.tolist()}

    ray.init(include_dashboard=False)
    rows = ray.data.read_parquet(path).flat_map(chunks)
    rows.map_batches(Embed, batch_size=int(size), compute=ray.data.ActorPoolStrategy(size=1)).write_parquet(
        out
    )


def videos_ours(size, root, out):
    import ray_torchsource as rts

    rts.predict(image_model("decode"), rts.VideoFolder(root, resize=(SIDE, SIDE)), out, engine="local")


def videos_daft(size, root, out):
    import daft
    import numpy as np
    import torch
    from daft.functions import video_file, video_frames

    @daft.cls(max_concurrency=1)
    class Score:
        def __init__(self):
            self.model = image_model("decode")
            torch.set_num_threads(1)

        @daft.method.batch(return_dtype=daft.DataType.list(daft.DataType.float32()), batch_size=int(size))
        def __call__(self, images):
            with torch.inference_mode():
                return list(
                    self.model(torch.from_numpy(np.stack(images.to_pylist())).permute(0, 3, 1, 2)).numpy()
                )

    # `daft.read_video_frames` never returns on two cores, in version 0.7.26.
    own = video_frames(video_file(daft.col("path")), width=SIDE, height=SIDE, sample_interval_seconds=1.0)
    videos = daft.from_glob_path(f"{root}/*.mp4").into_batches(1)  # So that they are decoded side by side.
    frames = videos.select(daft.col("path").alias("key"), own.alias("frame")).explode("frame")
    frame = daft.col("frame")
    outputs = Score()(frame["data"]).alias("predictions")
    frames.select("key", frame["frame_time"].alias("seconds"), outputs).write_parquet(out)


def videos_loop(size, root, out):
    import av
    import pyarrow as pa
    import pyarrow.parquet as pq
    import torch

    class Frames(torch.utils.data.IterableDataset):
        def __iter__(self):
            worker = torch.utils.data.get_worker_info()
            for path in sorted(Path(root).glob("*.mp4"))[worker.id :: worker.num_workers]:
                with av.open(path) as container:
                    last = -1
                    for frame in container.decode(video=0):
                        if int(frame.time) > last:
                            last = int(frame.time)
                            pixels = frame.to_ndarray(width=SIDE, height=SIDE, format="rgb24")
                            yield torch.from_numpy(pixels).permute(2, 0, 1), path.name, frame.time

    model = image_model("decode")
    torch.set_num_threads(1)  # Its threads would only spin on the workers' cores.
    columns = {"key": [], "seconds": [], "predictions": []}
    with torch.inference_mode():
        for images, names, seconds in torch.utils.data.DataLoader(Frames(), int(size), num_workers=CORES):
            columns["key"] += names
            columns["seconds"] += seconds.tolist()
            columns["predictions"] += model(images).tolist()
    Path(out).mkdir()
    pq.write_table(pa.table(columns), f"{out}/0.parquet")


def long_video(size, root, out):
    videos_ours(size, root, out)
    _note_peaks(out)


def long_document(size, path, out):
    """Each line of one file is a chunk, and gets a vector of 64 numbers."""
    import torch

    import ray_torchsource as rts

    def lines(sample):
        with open(sample, "rb") as file:
            for line in file:
                yield torch.frombuffer(bytearray(line.ljust(64)), dtype=torch.uint8).float()

    rts.predict(torch.nn.Linear(64, 64), [path], out, expand=lines, engine="local")
    _note_peaks(out)


def _note_peaks(out):
    """In bytes, of the job's process and of its largest worker."""
    # Unlike ru_maxrss, this does not start from the peak of the process that started this one.
    own = next(
        line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM")
    )
    worker = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    Path(out, "_peaks.json").write_text(json.dumps([1024 * int(own.split()[1]), 1024 * worker]))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
