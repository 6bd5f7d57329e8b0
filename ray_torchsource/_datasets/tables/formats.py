"""A file's format and compression, by the ending of its name."""

import lzma
from pathlib import PurePath
from typing import IO, Any

import pyarrow as pa

_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".txt", ".text"), "text"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".csv": "csv",
    ".tsv": "tsv",
}
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4", ".xz": "xz"}


def codec_of(path: PurePath) -> str | None:
    """The file's compression, if it has one."""
    return _CODECS.get(path.suffix.lower())


def ending_of(path: PurePath) -> str:
    """The ending as it is written, with that of the compression."""
    return PurePath(path.stem).suffix + path.suffix if codec_of(path) else path.suffix


def format_of(path: PurePath) -> str | None:
    """One of "csv", "tsv", "json", "text" and "parquet". None for an unknown ending."""
    name = PurePath(path.stem) if codec_of(path) else path
    return _FORMATS.get(name.suffix.lower())


def decompressed(raw: IO[bytes], codec: str | None) -> Any:
    """The file's content, as a binary stream."""
    if codec == "xz":
        return lzma.LZMAFile(raw)
    return raw if codec is None else pa.CompressedInputStream(raw, codec)
