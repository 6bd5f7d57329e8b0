"""Shards in datatrove's format, each whole or absent, and the record that lets a run go on."""

import hashlib
from collections.abc import Iterable
from typing import IO

import numpy as np

from ray_torchsource._datasets.tokens.manifest import SUFFIX, Manifest, ShardRecord, shard_path
from ray_torchsource._jobs.tokenize.destination import Destination
from ray_torchsource._jobs.tokenize.encoder import Encoded, Encoder, parse, special_texts

_MATCHED = "turned a special token's text into that token, so it goes on only with --match-special-tokens"


class Output:
    """The files under one prefix. It refuses to mix them with the work of another tokenizer or text."""

    def __init__(self, destination: Destination, tokenizer: str, encoder: Encoder, shard_size: int) -> None:
        self._destination = destination
        self.prefix = destination.name
        matching, literal = (
            hashlib.sha256(f"{encoder.eos_id} {encoder.definition}{mark}".encode()).hexdigest()
            for mark in ("", " literal")
        )
        digest = matching if encoder.match_special else literal
        if record := destination.earlier(SUFFIX):
            self.manifest = Manifest.load(record)
        elif destination.earlier(_shard(0)):
            raise self._refusal(f"has files, but no {SUFFIX} that says what they hold")
        else:
            self.manifest = Manifest(tokenizer, digest, encoder.token_bytes, shard_size)
        self._ambiguous: list[bytes] = []
        if self.manifest.tokenizer_digest == matching != digest:
            self._ambiguous = [
                text.encode() for text in special_texts(parse(encoder.definition), encoder.eos_id)
            ]
            if not _matches_as_written(encoder):
                raise self._refusal(_MATCHED)
        elif self.manifest.tokenizer_digest == literal != digest:
            raise self._refusal("was made without --match-special-tokens")
        elif self.manifest.tokenizer_digest != digest:
            raise self._refusal(f"was made with another tokenizer or --eos-token ({self.manifest.tokenizer})")
        if self.manifest.shard_size != shard_size:
            raise self._refusal(f"was made with --shard-size {self.manifest.shard_size}")

    def has(self, number: int) -> bool:
        """Whether this shard was finished, and its files are still whole."""
        if number >= len(self.manifest.shards):
            return False
        record = self.manifest.shards[number]
        sizes = {
            "": record.tokens * self.manifest.token_bytes,
            ".index": record.documents * 8,
            ".metadata": len(self._metadata(record.tokens)),
        }
        found = {ending: self._destination.earlier(_shard(number) + ending) for ending in sizes}
        return all(file is not None and file.size == sizes[ending] for ending, file in found.items())

    def check_text(self, number: int, digest: str) -> None:
        """Refuses text for this shard that differs from an earlier run's."""
        shards = self.manifest.shards
        if shards[number].text_digest != digest if number < len(shards) else self.manifest.complete:
            raise self._refusal(f"was made from other input (the text differs in shard {number})")

    def check_special_texts(self, documents: list[bytes]) -> None:
        """A prefix that matched special tokens goes on without, as long as both ways give the same tokens."""
        if self._ambiguous and any(map(b"\xff".join(documents).__contains__, self._ambiguous)):
            raise self._refusal(_MATCHED)

    def write(self, number: int, parts: Iterable[tuple[Encoded, str | None]]) -> None:
        """Writes a shard from its parts. The last comes with the digest of the shard's text."""
        shard = _shard(number)
        with self._destination.writing(shard) as file:
            ends, digest = _write_tokens(file, parts)
            if not self.manifest.shards:
                # Readers must learn that the folder is unfinished before they can see a shard in it.
                self._save_manifest()
            self._destination.write(f"{shard}.index", ends.tobytes())
            self._destination.write(f"{shard}.metadata", self._metadata(int(ends[-1])))
        self.manifest.shards[number : number + 1] = [ShardRecord(len(ends), int(ends[-1]), digest)]
        self._save_manifest()

    def finish(self, shards: int) -> None:
        if shards < len(self.manifest.shards):
            raise self._refusal("was made from other input, which was longer")
        if not self.manifest.complete:
            self.manifest.complete = True
            self._save_manifest()

    def _save_manifest(self) -> None:
        self._destination.write(SUFFIX, self.manifest.encoded())

    def _metadata(self, tokens: int) -> bytes:
        name = " ".join(self.manifest.tokenizer.splitlines())
        return f"{name}|{self.manifest.token_bytes}\n{tokens}\n{tokens:,} T".encode()

    def _refusal(self, cause: str) -> ValueError:
        return ValueError(
            f"{self.prefix} {cause}. Use another --output-prefix, "
            f"or delete {self.prefix}{SUFFIX} and its numbered .ds files to start again."
        )


def _matches_as_written(encoder: Encoder) -> bool:
    """False if a special token is also found in text that only normalises to it."""
    tokenizer = parse(encoder.definition)
    added = tokenizer.get_added_tokens_decoder()
    loose = any(t.normalized for number, t in added.items() if t.special or number == encoder.eos_id)
    return tokenizer.normalizer is None or not loose


def _shard(number: int) -> str:
    """What follows the prefix in a shard's name."""
    return shard_path("", number)


def _write_tokens(file: IO[bytes], parts: Iterable[tuple[Encoded, str | None]]) -> tuple[np.ndarray, str]:
    lengths = []
    for encoded, digest in parts:
        file.write(encoded.tokens.data)
        lengths.append(encoded.lengths.copy())  # A view would pin the tokens in Ray's object store.
        if digest is not None:
            return np.concatenate(lengths).cumsum().astype("<u8"), digest
    raise RuntimeError(f"The tokens of {file.name} ended early.")
