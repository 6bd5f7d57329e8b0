"""Whole jobs in which a sample gives many rows. benchmarks/expanding_sides.py has each side's program.

A document is up to 20 docstrings of Python's standard library, and each of those is a chunk or a few. The
videos are H.264 with x264's usual groups of pictures, and pan across a photograph. The peers resize frames in
a way of their own, so their outputs need only be near. We have our default batch size.
"""

import json
import tempfile
from collections.abc import Iterable
from fractions import Fraction
from functools import partial
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from sklearn.datasets import load_sample_images

from benchmarks.harness import Row, race
from benchmarks.inputs import write_texts
from benchmarks.processes import compile_the_package, in_a_process

NAMES = {
    "documents_daft": "Daft",
    "documents_ray_data": "Ray Data",
    "videos_daft": "Daft",
    "videos_loop": "a PyAV loop in DataLoader workers",
}
# sentence-transformers sorts what it is given by length, and so pads the least in a large batch.
BATCH_SIZES = {"documents_daft": 1024, "documents_ray_data": 1024, "videos_daft": 32, "videos_loop": 32}
_CLIP_SECONDS = 10


def write_documents(path: Path, paragraphs: int) -> Path:
    texts = json.loads(write_texts(path.with_suffix(".json"), paragraphs).read_text())
    cuts = np.cumsum(np.random.default_rng(0).integers(1, 21, len(texts)))
    groups = np.split(np.array(texts, object), cuts[cuts < len(texts)])
    documents = [{"id": f"d{number}", "text": "\n\n".join(group)} for number, group in enumerate(groups)]
    pq.write_table(pa.Table.from_pylist(documents), path)
    return path


def write_clip(path: Path, height: int, rate: int) -> Path:
    width = height * 16 // 9
    photo = np.asarray(Image.fromarray(load_sample_images().images[0]).resize((2 * width, 2 * height)))
    frames = _CLIP_SECONDS * rate
    with av.open(path, "w") as output:
        stream = output.add_stream("libx264", rate, {"preset": "veryfast"}, width=width, height=height)
        for number in range(frames):
            top = number * height // frames
            left = number * width // frames
            pixels = np.ascontiguousarray(photo[top : top + height, left : left + width])
            output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        output.mux(stream.encode())
    return path


def write_videos(folder: Path, clip: Path, lengths: Iterable[int]) -> Path:
    """For each of `lengths`, a video of so many seconds that plays the clip again and again."""
    folder.mkdir()
    for number, seconds in enumerate(lengths):
        with av.open(folder / f"{number}.mp4", "w") as output:
            stream = None
            for start in range(0, seconds, _CLIP_SECONDS):
                with av.open(clip) as source:
                    stream = stream or output.add_stream_from_template(source.streams.video[0])
                    for packet in source.demux(video=0):
                        if packet.size:
                            shift = int(start / Fraction(packet.time_base))
                            packet.pts += shift
                            packet.dts += shift
                            packet.stream = stream
                            output.mux(packet)
    return folder


def write_lines(path: Path, count: int) -> Path:
    with path.open("w") as file:
        file.writelines(f"This is line {number} of the document.\n" for number in range(count))
    return path


def run_side(side: str, data: Path) -> Path:
    out = Path(tempfile.mkdtemp(dir=data.parent)) / "out"
    in_a_process(side, str(BATCH_SIZES.get(side)), data, out, "benchmarks.expanding_sides")
    return out


def outputs(out: Path, number: str) -> dict[tuple[str, float], list[float]]:
    """By the last part of each row's key, and its value in the column `number`."""
    rows = pq.read_table(out, columns=["key", number, "predictions"]).to_pylist()
    found = {(row["key"].rpartition("/")[2], round(row[number], 3)): row["predictions"] for row in rows}
    assert len(found) == len(rows)
    return found


def compare(
    title: str, ours: str, targets: dict[str, float], data: Path, number: str, tolerance: float
) -> Iterable[Row]:
    """`title` has a place for the count of rows. The outputs are compared outside the timing."""
    written = {}

    def run(side: str) -> None:
        written[side] = run_side(side, data)

    compile_the_package()
    seconds = race({side: partial(run, side) for side in [ours, *targets]}, passes=1, warm=0)
    expected = outputs(written[ours], number)
    values = np.array(list(expected.values()))
    for peer, target in targets.items():
        found = outputs(written[peer], number)
        assert found.keys() == expected.keys(), peer
        most = tolerance * np.abs(values).max()
        np.testing.assert_allclose([found[row] for row in expected], values, rtol=0, atol=most, err_msg=peer)
        detail = f"{seconds[ours]:.1f} s against {seconds[peer]:.1f} s in batches of {BATCH_SIZES[peer]}"
        workload = f"{title.format(len(expected))}, against {NAMES[peer]}"
        yield Row(workload, seconds[peer] / seconds[ours], target=target, detail=detail)


def memory(title: str, side: str, whole: Path, tenth: Path, rows: int) -> Row:
    """The figure is that of the process whose peak grows the most."""
    peaks = []
    for data, expected in (whole, rows), (tenth, rows // 10):
        out = run_side(side, data)
        assert pq.read_table(out, columns=["chunk"])["chunk"].to_pylist() == list(range(expected))
        peaks.append(np.array(json.loads((out / "_peaks.json").read_text())) / 2**20)
    (own, worker), (own_before, worker_before) = peaks
    detail = (
        f"{own:.0f} against {own_before:.0f} MiB in the job's process, and {worker:.0f} against "
        f"{worker_before:.0f} MiB in a worker"
    )
    growth = float(max(peaks[0] / peaks[1]))
    return Row(f"{title}: peak memory, against a tenth", growth, target=1.2, at_most=True, detail=detail)


def documents(scratch: Path, quick: bool) -> Iterable[Row]:
    data = write_documents(scratch / "documents.parquet", 200 if quick else 3000)
    targets = {"documents_daft": 1.5, "documents_ray_data": 1.5}
    yield from compare("MiniLM on {:,} chunks of documents", "documents_ours", targets, data, "chunk", 2e-3)


def videos(scratch: Path, quick: bool) -> Iterable[Row]:
    clip = write_clip(scratch / "720p.mp4", 720, 30)
    data = write_videos(scratch / "videos", clip, [10, 20] if quick else [60] * 12)
    targets = {"videos_daft": 1.5, "videos_loop": 1.0}
    yield from compare(
        "{:,} frames, one a second, of 720p videos", "videos_ours", targets, data, "seconds", 0.02
    )


def long_samples(scratch: Path, quick: bool) -> Iterable[Row]:
    seconds = 100 if quick else 7200
    clip = write_clip(scratch / "360p.mp4", 360, 5)
    whole = write_videos(scratch / "long", clip, [seconds])
    tenth = write_videos(scratch / "short", clip, [seconds // 10])
    yield memory(f"A 360p video of {seconds:,} s", "long_video", whole, tenth, seconds)
    lines = 10_000 if quick else 1_000_000
    whole = write_lines(scratch / "long.txt", lines)
    tenth = write_lines(scratch / "short.txt", lines // 10)
    yield memory(f"A document of {lines:,} chunks", "long_document", whole, tenth, lines)


def run(quick: bool) -> Iterable[Row]:
    with tempfile.TemporaryDirectory() as folder:
        for rows in documents, videos, long_samples:
            yield from rows(Path(folder), quick)
