"""Embeds each line of a text file with MiniLM, through a Hugging Face collator.

python -m examples.text_embeddings TEXT_FILE OUT
"""

import hashlib
import sys
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer, DataCollatorWithPadding

import ray_torchsource as rts

NAME = "sentence-transformers/all-MiniLM-L6-v2"


class Lines(torch.utils.data.Dataset):
    def __init__(self, path):
        self.lines = list(dict.fromkeys(filter(str.strip, Path(path).read_text("utf-8").splitlines())))
        self.tokenizer = AutoTokenizer.from_pretrained(NAME)

    def __len__(self):
        return len(self.lines)

    def __getitem__(self, index):
        return self.tokenizer(self.lines[index], truncation=True, max_length=256)


def line_id(dataset, index):
    """A line keeps its key wherever it moves, so a second run embeds only new lines."""
    return hashlib.sha1(dataset.lines[index].encode()).hexdigest()


def encoder():
    return AutoModel.from_pretrained(NAME)


def mean_pool(output, batch):
    mask = batch["attention_mask"].unsqueeze(-1)
    return {"embedding": (output.last_hidden_state * mask).sum(1) / mask.sum(1)}


def embed(path, out, **options):
    lines = Lines(path)
    collator = DataCollatorWithPadding(lines.tokenizer)
    return rts.predict(
        encoder, lines, out, collate_fn=collator, postprocess=mean_pool, key=line_id, **options
    )


if __name__ == "__main__":
    print(embed(*sys.argv[1:3]).to_pandas())
