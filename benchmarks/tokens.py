"""Nanoset against nanotron's method, and `tokenize` against `datasets.map`.

Indices: three weighted sources of 10^8 samples in all. Each side runs once, in a fresh process, with its
imports done and its kernels compiled before the clock starts. Memory is the rise in peak resident size.
The peer restates nanotron's steps: a numba greedy loop, two shuffles, and joining the epochs. Ours builds
both full indices too, although reading needs neither. The lazy order is timed to its first and last sample.

Batches: a DataLoader with the default collate function, over a file in the page cache. One peer opens a
memmap for each sample, as nanotron's does; the other keeps it open. Both look up prebuilt indices.

Tokenising: whole processes, from JSONL to tokens on disk, so imports and the start of Ray count. The text
is Python's own library. The peer is a batched `map` on all cores with a fast tokenizer and no attention
mask, writing uint16. It runs with `num_proc`, and with the tokenizer's own threads; the faster one counts.
"""

import hashlib
import json
import multiprocessing
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, race

WEIGHTS = [0.6, 0.3, 0.1]
SEED = 1234
TOKENIZER = "openai-community/gpt2"


def run(quick: bool) -> Iterable[Row]:
    with tempfile.TemporaryDirectory() as folder:
        yield from indices(Path(folder), 10**5 if quick else 10**8)
        yield from batches(Path(folder), 512 if quick else 20_480)
        yield tokenising(Path(folder), 2**18 if quick else 100 * 10**6)


def greedy(size, weights, lengths):
    sources, samples = np.empty(size, np.uint64), np.empty(size, np.int64)
    taken = np.zeros(len(weights), np.int64)
    for draw in range(size):
        source = np.argmax(weights * max(draw, 1.0) - taken)
        sources[draw], samples[draw] = source, taken[source] % lengths[source]
        taken[source] += 1
    return sources, samples


def nanotron_indices(kernel, lengths, size):
    epoch = kernel(sum(lengths), np.array(WEIGHTS) / np.sum(WEIGHTS), np.array(lengths))
    for index in epoch:
        np.random.RandomState(SEED).shuffle(index)
    # nanotron joins one epoch more when they divide evenly. Leaving that out favours the peer.
    epochs = -(-size // sum(lengths))
    sources, samples = epoch
    del epoch, index
    sources = np.concatenate([sources] * epochs)[:size]
    samples = np.concatenate([samples] * epochs)[:size]
    return sources, samples


def sparse_sources(folder: Path, size: int) -> tuple[list[Path], list[int]]:
    lengths = [size // 2, size * 3 // 10, size // 5]
    paths = [folder / f"{size}_{number}.bin" for number in range(3)]
    for path, length in zip(paths, lengths, strict=True):
        with path.open("wb") as file:
            file.truncate(2 * (8 * length + 1))
    return paths, lengths


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def build_indices(side: str, folder: Path, size: int) -> tuple[float, int, str]:
    import numba

    from ray_torchsource import Nanoset

    kernel = numba.njit(greedy)

    def build(paths, lengths):
        if side == "peer":
            return nanotron_indices(kernel, lengths, sum(lengths))
        ds = Nanoset(paths, sequence_length=8, dataset_weights=WEIGHTS, seed=SEED, order=side, dtype="uint16")
        if side == "lazy":
            return ds[0]["input_ids"].numpy(), ds[-1]["input_ids"].numpy()
        return ds.dataset_index, ds.dataset_sample_index

    build(*sparse_sources(folder, 100))
    sources = sparse_sources(folder, size)
    before, start = peak_bytes(), time.perf_counter()
    built = build(*sources)
    seconds, memory = time.perf_counter() - start, peak_bytes() - before
    digest = hashlib.sha256()
    for index in built:
        for first in range(0, len(index), 2**20):
            digest.update(index[first : first + 2**20].astype(np.uint32).data)
    return seconds, memory, digest.hexdigest()


def indices(folder: Path, size: int) -> Iterable[Row]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        peer, ours, lazy = pool.map(
            partial(build_indices, folder=folder, size=size), ["peer", "nanotron", "lazy"]
        )
    if ours[2] != peer[2]:
        raise AssertionError("Our indices differ from those of nanotron's method.")
    name, mib = f"{size:,} samples", [side[1] / 2**20 for side in (peer, ours, lazy)]
    detail = f"{ours[0]:.2f} s against {peer[0]:.2f} s"
    yield Row(f"nanotron's indices, {name}: speed", peer[0] / ours[0], target=2, detail=detail)
    share, detail = 100 * mib[1] / max(mib[0], 1), f"{mib[1]:,.0f} MiB against {mib[0]:,.0f} MiB"
    yield Row(f"nanotron's indices, {name}: peak memory", share, "%", 50, at_most=True, detail=detail)
    share, detail = 100 * lazy[0] / peer[0], f"{1000 * lazy[0]:.1f} ms"
    yield Row(f"lazy order, {name}: share of the peer's time", share, "%", 1, at_most=True, detail=detail)
    yield Row(f"lazy order, {name}: added peak memory", mib[2], " MiB")


class MemmapReader:
    def __init__(self, paths, blend, length, keep_open):
        import torch

        self.paths, self.length, self.to_tensor = paths, length, torch.from_numpy
        self.sources, self.samples = blend.dataset_index, blend.dataset_sample_index
        self.maps = [np.asarray(np.memmap(path, np.uint16, "r")) for path in paths] if keep_open else None

    def __len__(self):
        return len(self.sources)

    def __getitem__(self, index):
        source, start = self.sources[index], int(self.samples[index]) * self.length
        tokens = self.maps[source] if self.maps else np.asarray(np.memmap(self.paths[source], np.uint16, "r"))
        return {"input_ids": self.to_tensor(tokens[start : start + self.length + 1].astype(np.int64))}


def batches(folder: Path, samples: int, length: int = 1024, batch_size: int = 32) -> Iterable[Row]:
    import torch

    from ray_torchsource import Nanoset

    torch.set_num_threads(1)  # As in a loader's worker.
    paths = [str(folder / f"random_{number}.bin") for number in range(3)]
    for number, path in enumerate(paths):
        np.random.default_rng(number).integers(50_257, size=samples * length // 2, dtype=np.uint16).tofile(
            path
        )
    blend = Nanoset(
        paths, sequence_length=length, dataset_weights=WEIGHTS, num_samples=samples, dtype="uint16"
    )

    def epoch(dataset):
        return [
            batch["input_ids"].numpy()[:, -1].tolist()
            for batch in torch.utils.data.DataLoader(dataset, batch_size)
        ]

    peers = {"opened for each sample": False, "kept open": True}
    sides = {name: partial(epoch, MemmapReader(paths, blend, length, keep)) for name, keep in peers.items()}
    seconds = race({"ours": partial(epoch, blend), **sides}, passes=5)
    for name in peers:
        yield Row(
            f"batches of {batch_size} x {length + 1:,} tokens, against a memmap {name}",
            seconds[name] / seconds["ours"],
            target=3,
            detail=f"{samples / seconds['ours']:,.0f} samples/s against {samples / seconds[name]:,.0f}",
        )


def write_corpus(path: Path, size: int) -> None:
    modules = sorted(Path(os.__file__).parent.glob("*.py"))
    text = "".join(module.read_text(encoding="utf-8") for module in modules)
    documents = [text[start : start + 4000] for start in range(0, len(text), 4000)]
    with path.open("w") as file:
        for _, document in zip(range(size // 4000), cycle(documents)):
            file.write(json.dumps({"text": document}) + "\n")


def map_with_datasets(corpus: str, cache: str, processes: str) -> None:
    import datasets
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER, model_max_length=10**9)

    def encode(texts):
        rows = tokenizer(texts, add_special_tokens=False, return_attention_mask=False)["input_ids"]
        end = [tokenizer.eos_token_id]
        return {"input_ids": [np.array(row + end, dtype=np.uint16) for row in rows]}

    text = datasets.Dataset.from_json(corpus, cache_dir=cache)
    options = {"input_columns": "text", "remove_columns": "text", "num_proc": int(processes) or None}
    digest = hashlib.sha256()
    for chunk in text.map(encode, batched=True, **options).data["input_ids"].chunks:
        digest.update(chunk.flatten().to_numpy().data)
    print(digest.hexdigest())


def tokenising(folder: Path, size: int) -> Row:
    corpus, out = folder / "corpus.jsonl", folder / "out"
    write_corpus(corpus, size)

    def python(*args, **env):
        shutil.rmtree(out, ignore_errors=True)
        env = {**os.environ, "HF_DATASETS_DISABLE_PROGRESS_BARS": "1", **env}
        return subprocess.check_output([sys.executable, *map(str, args)], env=env, text=True)

    def ours():
        options = ["--input", corpus, "--output-prefix", out / "p", "--tokenizer-name-or-path", TOKENIZER]
        python("-m", "ray_torchsource.cli", "tokenize", *options)
        return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(out.glob("*.ds")))).hexdigest()

    def peer(processes):
        threads = "false" if processes else "true"
        return python(
            "-m", "benchmarks.tokens", corpus, out, processes, TOKENIZERS_PARALLELISM=threads
        ).strip()

    # Brings the libraries into the page cache, for every side.
    python("-c", "import datasets, ray; from transformers import AutoTokenizer")
    peers = {"num_proc": partial(peer, os.cpu_count()), "threads": partial(peer, 0)}
    seconds = race({"ours": ours, **peers}, passes=1, warm=0)
    return Row(
        f"tokenising {size / 1e6:.3g} MB of JSONL, against datasets.map",
        min(seconds[name] for name in peers) / seconds["ours"],
        target=1,
        detail=", ".join(f"{name} {value:.1f} s" for name, value in seconds.items()),
    )


if __name__ == "__main__":
    map_with_datasets(*sys.argv[1:])
