"""One process reads the text and writes the shards, in order; workers only turn pieces into tokens.

So the bytes cannot depend on the workers, and the workers need no access to the files.
"""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from ray_torchsource._jobs.tokenize.corpus import Corpus
from ray_torchsource._jobs.tokenize.destination import Destination
from ray_torchsource._jobs.tokenize.encoder import Encoded, Workers
from ray_torchsource._jobs.tokenize.output import Output
from ray_torchsource._jobs.tokenize.tokenizer import load_encoder

PIECE_BYTES = 2**19


@dataclass(frozen=True)
class Summary:
    output_prefix: str
    documents: int
    empty_documents: int
    bad_lines: int
    tokens: int
    dtype: str
    shards: int
    shards_reused: int


class _Label(NamedTuple):
    shard: int
    digest: str | None  # Of the whole shard's text, on its last piece.
    fraction: float


def tokenize_corpus(
    corpus: Corpus,
    prefix: str,
    *,
    tokenizer: str,
    eos_token: str | None,
    match_special: bool,
    shard_size: int,
    workers: Workers,
    on_progress: Callable[[float], None],
) -> Summary:
    destination = Destination(prefix)
    encoder = load_encoder(tokenizer, eos_token, match_special)
    with destination.locked():
        output = Output(destination, tokenizer, encoder, shard_size)
        cutter = _Pieces(corpus, output, on_progress)
        with closing(workers(encoder, cutter.pieces())) as results:
            for number, parts in groupby(cutter.label(results), key=lambda part: part[0].shard):
                output.write(number, ((encoded, label.digest) for label, encoded in parts))
        if not cutter.shards:
            raise ValueError(f"{', '.join(corpus.inputs)} holds no text: every document is empty.")
        output.finish(cutter.shards)
    records = output.manifest.shards
    return Summary(
        output_prefix=destination.name,
        documents=sum(record.documents for record in records),
        empty_documents=corpus.empty,
        bad_lines=corpus.bad,
        tokens=sum(record.tokens for record in records),
        dtype=f"uint{8 * encoder.token_bytes}",
        shards=cutter.shards,
        shards_reused=cutter.reused,
    )


class _Pieces:
    def __init__(self, corpus: Corpus, output: Output, on_progress: Callable[[float], None]) -> None:
        self._corpus, self._output, self._on_progress = corpus, output, on_progress
        self._labels: deque[_Label] = deque()
        self.shards = self.reused = 0

    def pieces(self) -> Iterator[list[str]]:
        """Yields the text that still needs tokens. A finished shard's text is only read and compared."""
        for documents, digest in _cut(self._corpus, self._output.manifest.shard_size):
            label = _Label(self.shards, digest, self._corpus.fraction_read)
            finished = self._output.has(label.shard)
            self._output.check_special_texts(documents)
            if digest is not None:
                self._output.check_text(label.shard, digest)
                self.shards, self.reused = self.shards + 1, self.reused + finished
            if finished:
                self._on_progress(label.fraction)
            else:
                self._labels.append(label)
                yield [document.decode() for document in documents]

    def label(self, results: Iterator[Encoded]) -> Iterator[tuple[_Label, Encoded]]:
        for encoded in results:
            label = self._labels.popleft()
            self._on_progress(label.fraction)
            yield label, encoded


def _cut(corpus: Corpus, shard_size: int) -> Iterator[tuple[list[bytes], str | None]]:
    """Cuts pieces. A shard ends with the document that fills it, and its last piece carries its digest."""
    piece: list[bytes] = []
    digest, in_shard, in_piece = hashlib.sha256(), 0, 0
    for document in corpus:
        if in_piece >= PIECE_BYTES:
            yield piece, None
            piece, in_piece = [], 0
        piece.append(document)
        digest.update(document + b"\xff")  # UTF-8 never holds this byte.
        in_shard, in_piece = in_shard + len(document), in_piece + len(document)
        if in_shard >= shard_size:
            yield piece, digest.hexdigest()
            piece, digest, in_shard, in_piece = [], hashlib.sha256(), 0, 0
    if piece:
        yield piece, digest.hexdigest()
