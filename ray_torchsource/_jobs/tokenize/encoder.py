"""Documents to token ids. This is all that a worker imports."""

import os
import re
import threading
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

# Threads that all missed the cache would each parse the tokenizer.
_PARSING = threading.Lock()


class Encoded(NamedTuple):
    """Several documents' tokens end to end, and how many belong to each."""

    tokens: np.ndarray
    lengths: np.ndarray


@dataclass(frozen=True)
class Encoder:
    """A tokenizer that can travel: `definition` is the content of a tokenizer.json.

    Unless `match_special` is set, a special token's text in a document is encoded as any other text.
    """

    definition: str
    eos_id: int
    token_bytes: int
    match_special: bool = False

    def __call__(self, texts: list[str]) -> Encoded:
        with _PARSING:
            tokenizer = (
                parse(self.definition) if self.match_special else _literal(self.definition, self.eos_id)
            )
        encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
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


def special_texts(tokenizer: Any, eos_id: int) -> list[str]:
    """Some tokenizers add their end token without marking it as special."""
    added = tokenizer.get_added_tokens_decoder().items()
    return [token.content for number, token in added if token.special or number == eos_id]


@lru_cache(maxsize=1)
def _literal(definition: str, eos_id: int) -> Any:
    from tokenizers import Regex, models, pre_tokenizers

    tokenizer = parse.__wrapped__(definition)
    texts = special_texts(tokenizer, eos_id)
    if (end := tokenizer.get_added_tokens_decoder().get(eos_id)) and not end.special:
        tokenizer.add_special_tokens([end.content])
    tokenizer.encode_special_tokens = True
    # These models would still find the token in their own vocabulary, unless its text is cut in two.
    known = [text for text in texts if len(text) > 1 and tokenizer.model.token_to_id(text) is not None]
    if known and isinstance(tokenizer.model, models.Unigram | models.WordLevel):
        starts = Regex("|".join(f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in known))
        steps = [tokenizer.pre_tokenizer, pre_tokenizers.Split(starts, "merged_with_previous")]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])
    return tokenizer


Results = Generator[Encoded, None, None]
Workers = Callable[[Encoder, Iterator[list[str]]], Results]
