"""Documents to token ids. This is all that a worker imports."""

import os
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np


class Encoded(NamedTuple):
    """Several documents' tokens end to end, and how many belong to each."""

    tokens: np.ndarray
    lengths: np.ndarray


@dataclass(frozen=True)
class Encoder:
    """A tokenizer that can travel: `definition` is the content of a tokenizer.json."""

    definition: str
    eos_id: int
    token_bytes: int

    def __call__(self, texts: list[str]) -> Encoded:
        encodings = parse(self.definition).encode_batch_fast(texts, add_special_tokens=False)
        documents = [encoding.ids for encoding in encodings]
        for ids in documents:
            ids.append(self.eos_id)
        lengths = np.array([len(ids) for ids in documents], dtype=np.int64)
        tokens = np.fromiter(chain.from_iterable(documents), f"<u{self.token_bytes}", int(lengths.sum()))
        return Encoded(tokens, lengths)


@lru_cache(maxsize=1)
def parse(definition: str) -> Any:
    from tokenizers import Tokenizer

    # A worker is one core. Left alone, each would start a thread for every core of its machine.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    tokenizer = Tokenizer.from_str(definition)
    # A saved tokenizer keeps the settings of its last use, which would cut, pad or randomise documents.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    if getattr(tokenizer.model, "dropout", None):
        tokenizer.model.dropout = None
    return tokenizer


Results = Generator[Encoded, None, None]
Workers = Callable[[Encoder, Iterator[list[str]]], Results]
