"""Documents whose chunks are numbers, and what a plain loop makes of them. Ray's workers import this."""

import os
import signal

import torch
from torch import nn
from torch.utils.data import IterableDataset

# A chunk with one of these numbers fails there.
BAD_IN_EXPAND, BAD_IN_COLLATE, BAD_IN_MODEL, BAD_IN_STORE = BAD = (-1, -2, -3, -4)
ENDS_ITS_PROCESS = -5


def documents(**numbers):
    return [{"id": name, "numbers": list(own)} for name, own in numbers.items()]


class Streamed(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def chunks_of(document):
    for number in map(int, document["numbers"]):
        if number == BAD_IN_EXPAND:
            raise OSError("cannot be cut")
        if number == ENDS_ITS_PROCESS:
            os.kill(os.getpid(), signal.SIGKILL)
        note = (n for n in ()) if number == BAD_IN_STORE else f"number {number}"
        yield {"x": torch.full((1 + number % 3,), float(number)), "note": note}


def padded(chunks):
    if any(chunk["x"][0] == BAD_IN_COLLATE for chunk in chunks):
        raise ValueError("cannot be collated")
    return {"x": nn.utils.rnn.pad_sequence([chunk["x"] for chunk in chunks], batch_first=True)}


def masked(chunks):
    batch = padded(chunks)
    return {**batch, "attention_mask": batch["x"] != 0}


class Doubles(nn.Module):
    def forward(self, x, attention_mask=None):
        if (x == BAD_IN_MODEL).any() or (x == BAD_IN_COLLATE).any():  # The second, without a collate_fn.
            raise IndexError("cannot be scored")
        return 2 * x[:, 0]


def by_the_loop(samples):
    """For each document without a bad chunk, its outputs."""
    good = [sample for sample in samples if min(sample["numbers"], default=0) >= 0]
    return {
        sample["id"]: [Doubles()(**padded([chunk])).item() for chunk in chunks_of(sample)] for sample in good
    }


def with_rows(outputs):
    return {key: own for key, own in outputs.items() if own}


def outputs_in(table, name="predictions"):
    """For each key, its outputs. Its rows must stand together, with their chunks counted from 0."""
    outputs = {}
    for row in table.to_pylist():
        own = outputs.setdefault(row["key"], [])
        assert row["chunk"] == len(own) and row["key"] == next(reversed(outputs))
        own.append(row[name])
    return outputs
