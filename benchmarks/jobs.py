"""Whole jobs, from the start of a process to Parquet on disk, against the loops that an expert would write.

    python -m benchmarks.jobs resnet18 minilm --data FOLDER     # some jobs, on data that is made once

sides.py, text_sides.py and audio_sides.py have each side's program, and the models are pretrained. The photos
are JPEGs of 500 x 375, resized to 256 and cropped to 224. The texts are docstrings of Python's standard
library, cut at 256 tokens. The program `espeak-ng` speaks the clips. Each decoder rounds its resize in a way
of its own, so outputs from photos need only be near. `make bench` installs the peers in .venv/peers. SPDL
also needs FFmpeg's libraries.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.__main__ import line
from benchmarks.harness import Row
from benchmarks.inputs import docstrings, linked, write_clips, write_texts
from benchmarks.processes import check_near, in_a_process, timed_with_outputs
from benchmarks.workloads import write_jpegs
from devtools import models
from devtools.loopback import confine

PEERS = {
    "loop": "the plain loop",
    "expert": "the expert's torch loop",
    "onnx": "the ONNX Runtime loop",
    "sentence_transformers": "sentence-transformers",
    "daft": "Daft",
    "spdl": "SPDL",
    "ray_data": "Ray Data",
}
OURS = {
    "ours": "",
    "ours_int8": ", in int8",
    "ours_unchanged": ", torchvision's dataset unchanged",
    "ours_on_ray": ", on Ray",
}
_LEAST_COSINE = 0.99
_DISTINCT_PHOTOS = 2000


def _photos(folder: Path, count: int) -> Path:
    distinct = min(count, _DISTINCT_PHOTOS)
    originals = folder / f"originals-{distinct}" / "photos"
    if not originals.exists():
        write_jpegs(originals, distinct)
    path = originals.with_name(f"photos-{count}")
    return path if path.exists() else linked(originals, count)


def _texts(folder: Path, count: int) -> Path:
    path = folder / f"texts-{count}.json"
    return path if path.exists() else write_texts(path, count)


def _clips(folder: Path, count: int) -> Path:
    path = folder / f"clips-{count}"
    return path if path.exists() else write_clips(path, docstrings(folder), count, most_words=8)


class Kind(NamedTuple):
    """Of data. `tolerance` is how far two sides' outputs may differ, as a share of the largest."""

    noun: str
    sides: str
    make: Callable[[Path, int], Path]
    tolerance: float


PHOTOS = Kind("JPEGs", "benchmarks.sides", _photos, 0.05)
TEXTS = Kind("texts", "benchmarks.text_sides", _texts, 1e-4)
CLIPS = Kind("clips", "benchmarks.audio_sides", _clips, 1e-4)


class Ratio(NamedTuple):
    """One of our sides against the fastest of some peers."""

    ours: str
    peers: Sequence[str]
    target: float | None = None


@dataclass(frozen=True)
class Job:
    title: str
    model: str
    kind: Kind
    count: int
    ratios: Sequence[Ratio]


_EXPERTS = ("onnx", "expert")
_LEVEL = [Ratio("ours", _EXPERTS, 1)]
_SHORT = [Ratio("ours", ["loop"], 0.95)]
_SHORT_ON_PHOTOS = [*_SHORT, Ratio("ours_unchanged", ["loop"], 0.95)]
_DECODING = [
    Ratio("ours", ["expert"], 1.5),
    Ratio("ours_unchanged", ["expert"]),
    Ratio("ours_unchanged", ["loop"], 1),
]
_TOOLS = [Ratio("ours", ["daft"], 1.4), Ratio("ours", ["spdl"], 1), Ratio("ours", ["loop"], 1.5)]
_FEW_PHOTOS = [Ratio("ours", _EXPERTS, 1), Ratio("ours_unchanged", _EXPERTS), Ratio("ours", ["loop"], 1.5)]
_MANY_PHOTOS = [
    Ratio("ours", _EXPERTS, 1.1),
    Ratio("ours_unchanged", _EXPERTS),
    Ratio("ours_int8", _EXPERTS, 2.3),
]
_EMBEDDING = [
    Ratio("ours", _EXPERTS, 1),
    Ratio("ours_int8", _EXPERTS),
    Ratio("ours", ["sentence_transformers"], 1.5),
    Ratio("ours_int8", ["sentence_transformers"], 2),
]

JOBS = {
    "decoding": Job("Decoding", "decode", PHOTOS, 20_000, _DECODING),
    "tools": Job("Decoding", "decode", PHOTOS, 6000, _TOOLS),
    "ray": Job("Decoding", "decode", PHOTOS, 6000, [Ratio("ours_on_ray", ["ray_data"], 2)]),
    "resnet18-1000": Job("ResNet-18 on", models.RESNET, PHOTOS, 1000, _FEW_PHOTOS),
    "resnet18": Job("ResNet-18 on", models.RESNET, PHOTOS, 4000, _MANY_PHOTOS),
    "minilm": Job("MiniLM on", models.MINILM, TEXTS, 3000, _EMBEDDING),
    "resnet50": Job("ResNet-50 on", models.RESNET_50, PHOTOS, 500, _LEVEL),
    "dinov2": Job("DINOv2-small on", models.DINOV2, PHOTOS, 200, _LEVEL),
    "distilbert": Job("DistilBERT on", models.DISTILBERT_BASE, TEXTS, 500, _LEVEL),
    "wav2vec2": Job("wav2vec2 on", models.WAV2VEC2, CLIPS, 50, _LEVEL),
    "resnet18-100": Job("ResNet-18 on", models.RESNET, PHOTOS, 100, _SHORT_ON_PHOTOS),
    "minilm-100": Job("MiniLM on", models.MINILM, TEXTS, 100, _SHORT),
    "resnet50-100": Job("ResNet-50 on", models.RESNET_50, PHOTOS, 100, _SHORT),
    "dinov2-100": Job("DINOv2-small on", models.DINOV2, PHOTOS, 100, _SHORT),
    "distilbert-100": Job("DistilBERT on", models.DISTILBERT_BASE, TEXTS, 100, _SHORT),
    "wav2vec2-100": Job("wav2vec2 on", models.WAV2VEC2, CLIPS, 100, _SHORT),
}


def mean_cosine(found: np.ndarray, expected: np.ndarray) -> float:
    lengths = np.linalg.norm(found, axis=1) * np.linalg.norm(expected, axis=1)
    return float(np.mean(np.sum(found * expected, axis=1) / lengths))


def measure(job: Job, folder: Path, *, passes: int, quick: bool = False) -> Iterable[Row]:
    count = max(4, job.count // 50) if quick else job.count
    data = job.kind.make(folder, count)
    sides = dict.fromkeys(side for ratio in job.ratios for side in [*ratio.peers, ratio.ours])
    runs = {side: partial(in_a_process, side, job.model, data, module=job.kind.sides) for side in sides}
    seconds, found = timed_with_outputs(runs, folder, passes=passes)
    _, expected = found[0]  # A peer's.
    notes = {}
    for side, rows in found:
        if side == "ours_int8":
            cosine = mean_cosine(rows, expected)
            assert cosine >= _LEAST_COSINE, f"int8 has a mean cosine of {cosine}."
            notes[side] = f"; a mean cosine of {cosine:.4f}"
        else:
            check_near(side, rows, expected, job.kind.tolerance)
    for ours, peers, target in job.ratios:
        best = min(peers, key=seconds.__getitem__)
        detail = f"{seconds[ours]:.1f} s against {seconds[best]:.1f} s"
        detail += "".join(f"; {PEERS[peer]} {seconds[peer]:.1f} s" for peer in peers if peer != best)
        workload = f"{job.title} {count:,} {job.kind.noun}{OURS[ours]}, against {PEERS[best]}"
        yield Row(workload, seconds[best] / seconds[ours], target=target, detail=detail + notes.get(ours, ""))


def without(job: Job, sides: Sequence[str]) -> Job:
    ratios = [
        ratio._replace(peers=[peer for peer in ratio.peers if peer not in sides]) for ratio in job.ratios
    ]
    return replace(job, ratios=[ratio for ratio in ratios if ratio.peers and ratio.ours not in sides])


def run(quick: bool) -> Iterable[Row]:
    with tempfile.TemporaryDirectory() as folder:
        for job in JOBS.values():
            yield from measure(job, Path(folder), passes=1 if quick else 3, quick=quick)


def main() -> None:
    parser = argparse.ArgumentParser(description="Times some of the whole jobs.")
    parser.add_argument("jobs", nargs="+", choices=JOBS, metavar="JOB", help=f"any of: {', '.join(JOBS)}")
    parser.add_argument("--data", type=Path, help="a folder that keeps the data from run to run")
    parser.add_argument("--passes", type=int, default=3)
    parser.add_argument("--skip", nargs="+", default=[], choices=[*PEERS, *OURS], help="sides to leave out")
    options = parser.parse_args()
    confine()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.data or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name in options.jobs:
            for row in measure(without(JOBS[name], options.skip), folder.resolve(), passes=options.passes):
                print(line(row), flush=True)


if __name__ == "__main__":
    main()
