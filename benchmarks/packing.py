"""Planning `Packed` for a million examples.

The lengths are those of the docstrings of Python's standard library under GPT-2's tokenizer, cut at a row's
length, and drawn from with replacement.
"""

import json
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

import ray_torchsource as rts
from benchmarks.harness import Row
from benchmarks.inputs import write_texts
from devtools.models import GPT2


def real_lengths(count: int) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        texts = json.loads(write_texts(Path(folder, "texts.json"), count).read_text())
    return np.array([len(ids) for ids in AutoTokenizer.from_pretrained(GPT2)(texts)["input_ids"]])


def run(quick: bool) -> Iterable[Row]:
    count = 10_000 if quick else 1_000_000
    drawn = np.random.default_rng(0).choice(real_lengths(200 if quick else 3000), count)
    for length in 512, 2048:
        lengths = np.minimum(drawn, length)
        start = time.perf_counter()
        packed = rts.Packed(range(count), length, lengths=lengths)
        seconds = time.perf_counter() - start

        rows = [packed.examples_of(row) for row in range(len(packed))]
        assert np.array_equal(np.sort(np.concatenate(rows)), np.arange(count))
        assert max(lengths[row].sum() for row in rows) <= length
        title = f"{count:,} examples in rows of {length:,} tokens"
        detail = f"{len(packed):,} rows; an example has {lengths.mean():.0f} tokens on average"
        yield Row(f"{title}: padding", 100 * packed.padding, "%", target=1, at_most=True, detail=detail)
        yield Row(f"{title}: planning", seconds, " s", target=2, at_most=True)
