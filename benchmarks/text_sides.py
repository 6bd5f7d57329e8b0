"""`python -m benchmarks.text_sides SIDE MODEL DATA OUT` embeds a JSON list of texts, as sides.py does photos.

A text's vector is the normalised mean of its first 256 tokens' states.
"""

import json
import sys
from pathlib import Path

from benchmarks.sides import BATCH, gathered, in_batches, on_every_core, onnx_session, write

MOST_TOKENS = 256
SORTED_BATCH = 8


def _texts(path):
    return json.loads(Path(path).read_text())


def _encoder(name):
    import torch
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)

    def collate(texts):
        return tokenizer(texts, padding=True, truncation=True, max_length=MOST_TOKENS, return_tensors="pt")

    def pool(output, batch):
        summed = (output.last_hidden_state * batch["attention_mask"][..., None]).sum(1)
        return torch.nn.functional.normalize(summed)

    return AutoModel.from_pretrained(name), collate, pool


def loop(name, path, out):
    import torch

    model, collate, pool = _encoder(name)
    texts = _texts(path)
    batches = torch.utils.data.DataLoader(texts, BATCH, collate_fn=collate, num_workers=1)
    with torch.inference_mode():
        rows = gathered((pool(model(**batch), batch) for batch in batches), len(texts))
    write(out, list(range(len(texts))), rows)


def sentence_transformers(name, path, out):
    """It sorts the texts by length."""
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name)
    model.max_seq_length = MOST_TOKENS
    texts = _texts(path)
    write(out, list(range(len(texts))), model.encode(texts, batch_size=BATCH, normalize_embeddings=True))


def _sorted_batches(texts, collate):
    """The texts' numbers from the most tokens to the fewest, and their batches in that order."""
    masks = collate(texts)["attention_mask"]
    order = masks.sum(1).argsort(descending=True).tolist()
    return order, [
        collate([texts[number] for number in numbers]) for numbers in in_batches(order, SORTED_BATCH)
    ]


def expert(name, path, out):
    model, collate, pool = _encoder(name)
    order, batches = _sorted_batches(_texts(path), collate)
    write(out, order, on_every_core(lambda batch: pool(model(**batch), batch).numpy(), batches))


def onnx(name, path, out):
    import torch

    model, collate, pool = _encoder(name)

    class Pooled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, input_ids, attention_mask):
            batch = {"input_ids": input_ids, "attention_mask": attention_mask}
            return pool(self.model(**batch), batch)

    names = ["input_ids", "attention_mask"]
    example = collate(["A text.", "A longer text, so that the first is padded."])
    session = onnx_session(Pooled().eval(), {name: example[name] for name in names}, varying=[0, 1])

    def score(batch):
        return session.run(None, {name: batch[name].numpy() for name in names})[0]

    order, batches = _sorted_batches(_texts(path), collate)
    write(out, order, on_every_core(score, batches))


def ours(name, path, out, **options):
    import ray_torchsource as rts

    model, collate, pool = _encoder(name)
    rts.predict(model, _texts(path), out, collate_fn=collate, postprocess=pool, engine="local", **options)


def ours_int8(name, path, out):
    ours(name, path, out, precision="int8")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
