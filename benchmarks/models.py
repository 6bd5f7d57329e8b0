"""Whole jobs with models that generate. benchmarks/model_sides.py has each side's program.

The texts are docstrings of Python's standard library. The program `espeak-ng` speaks the clips, which last
from 2 to 30 seconds. Each peer has the fastest batch size of those tried on two cores. We have our default.
"""

import json
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.harness import Row, race
from benchmarks.inputs import docstrings, write_clips
from benchmarks.processes import in_a_process

NAMES = {
    "whisper_pipeline": "the transformers pipeline",
    "whisper_daft": "Daft",
    "t5_loop": "a loop over generate",
}
BATCH_SIZES = {"whisper_pipeline": 16, "whisper_daft": 16, "t5_loop": 8}


def write_prompts(path: Path, texts: list[str], count: int) -> Path:
    path.write_text(json.dumps([f"Summarize: {text}" for text in texts[:count]]))
    return path


def texts_from(side: str, data: Path) -> list[tuple[str, str]]:
    """Runs one side, and gives its texts by the last part of their keys."""
    out = Path(tempfile.mkdtemp(dir=data.parent)) / "out"
    in_a_process(side, str(BATCH_SIZES.get(side)), data, out, "benchmarks.model_sides")
    rows = pq.read_table(out, columns=["key", "predictions"]).to_pylist()
    return sorted((str(row["key"]).rpartition("/")[2], row["predictions"].strip()) for row in rows)


def compare(title: str, ours: str, targets: dict[str, float], data: Path) -> Iterable[Row]:
    seconds = race({side: partial(texts_from, side, data) for side in [ours, *targets]}, passes=1, warm=0)
    for peer, target in targets.items():
        detail = f"{seconds[ours]:.1f} s against {seconds[peer]:.1f} s in batches of {BATCH_SIZES[peer]}"
        yield Row(
            f"{title}, against {NAMES[peer]}", seconds[peer] / seconds[ours], target=target, detail=detail
        )


def run(quick: bool) -> Iterable[Row]:
    clip_count = 4 if quick else 96
    prompt_count = 16 if quick else 384
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        texts = docstrings(scratch)
        clips = write_clips(scratch / "clips", texts, clip_count)
        targets = {"whisper_pipeline": 1.2, "whisper_daft": 1.2}
        yield from compare(f"whisper-tiny on {clip_count} clips", "whisper_ours", targets, clips)
        prompts = write_prompts(scratch / "prompts.json", texts, prompt_count)
        yield from compare(f"flan-t5-small on {prompt_count} prompts", "t5_ours", {"t5_loop": 1.5}, prompts)
