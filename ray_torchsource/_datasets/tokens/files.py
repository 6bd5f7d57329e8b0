"""What one token file holds, from its own header and side files."""

import io
import mmap
import struct
from typing import NamedTuple

import numpy as np

from ray_torchsource._datasets.files.file import File

MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_EVALUATION = 20240522
_LLMC_MAGIC = {20240520, 20240801, _LLMC_EVALUATION}
_HEAD_BYTES = 4096  # NumPy pads its header to 64 bytes, and some other writers to a page.


class Recorded(NamedTuple):
    """What the record of `tokenize` says of a shard. It spares a request for the shard's own metadata."""

    tokens: int
    token_bytes: int
    tokenizer: str


class Listed(NamedTuple):
    """A token file and the side files that lie beside it. None has been read yet."""

    file: File
    document_index: File | None = None  # datatrove's `.ds.index`, or Megatron's `.idx`.
    metadata: File | None = None
    recorded: Recorded | None = None


class TokenFile(NamedTuple):
    """`tokens` ids of `dtype`, from byte `offset` to the end of the file."""

    listed: Listed
    dtype: np.dtype
    tokens: int
    offset: int = 0
    tokenizer: str | None = None
    parting: int | None = None  # The token between its documents, where that is needed and known.
    parts_before: bool = False  # That token opens each document, and does not end it.
    sequences: int = 0  # As a Megatron index counts them.
    boundaries: int = 0  # The entries of its list of documents.

    @property
    def file(self) -> File:
        return self.listed.file

    @property
    def path(self) -> str:
        return str(self.file)

    def check_size(self, size: int) -> None:
        expected = self.offset + self.tokens * self.dtype.itemsize
        if size != expected:
            raise ValueError(
                f"{self.path} {'is truncated' if size < expected else 'is too long'}: {self.tokens:,} tokens "
                f"of {self.dtype} take {expected:,} bytes, but it has {size:,}. Copy or write it again."
            )

    def read(self, start: int, count: int) -> np.ndarray:
        width = self.dtype.itemsize
        return np.frombuffer(self.file.read_range(self.offset + start * width, count * width), self.dtype)

    def map(self) -> np.ndarray:
        """Maps a local file's tokens into memory, for as long as the array lives."""
        with self.file.open() as file:
            self.check_size(file.seek(0, 2))
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(memory, self.dtype, self.tokens, self.offset)


def read_header(listed: Listed, dtype: np.dtype | None) -> TokenFile:
    """Reads a file's description. `dtype` serves where the file records none."""
    file = _recorded(listed)
    if file is None:
        return _raw(listed, dtype)
    if dtype is not None and dtype.itemsize < file.dtype.itemsize:
        raise ValueError(
            f"{file.path} records its tokens as {file.dtype}, which is wider than dtype={dtype.name!r}. "
            "Leave dtype out: it is only for files that do not record theirs."
        )
    file.check_size(listed.file.size)
    return file


def _recorded(listed: Listed) -> TokenFile | None:
    file = listed.file
    if file.path.endswith(".ds"):
        return _datatrove(listed)
    if listed.document_index is not None:
        return _megatron(listed, listed.document_index)
    head = file.read_range(0, _HEAD_BYTES)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return _npy(listed, head)
    if len(head) >= 12 and int.from_bytes(head[:4], "little") in _LLMC_MAGIC:
        return _llmc(listed, *struct.unpack_from("<3i", head))
    return None


def _raw(listed: Listed, dtype: np.dtype | None) -> TokenFile:
    file = listed.file
    if dtype is None:
        raise ValueError(
            f"{file} has no header or side file that records the width of its tokens. If it holds token ids, "
            'pass dtype="uint16" for a vocabulary of up to 65,536 entries, or dtype="uint32" for a larger '
            "one. If it holds text, run `ray-torchsource tokenize` on it first."
        )
    if file.size % dtype.itemsize:
        raise ValueError(
            f"{file} has {file.size:,} bytes, which is no whole number of {dtype} tokens. "
            "It is truncated, or dtype is wrong."
        )
    return TokenFile(listed, dtype, file.size // dtype.itemsize)


def _datatrove(listed: Listed) -> TokenFile | None:
    file, index, metadata, recorded = listed
    if recorded is not None:
        dtype = np.dtype(f"<u{recorded.token_bytes}")
        return TokenFile(listed, dtype, recorded.tokens, tokenizer=recorded.tokenizer)
    if metadata is not None:
        lines = metadata.read().decode("utf-8-sig", "replace").splitlines()
        if len(lines) < 2 or not lines[1].strip().isdecimal():
            raise ValueError(f"{metadata} is damaged: its second line must be the number of tokens.")
        name, _, width = lines[0].strip().rpartition("|")
        if width in ("2", "4"):
            known = None if name.startswith("Unknown Tokenizer") else name
            return TokenFile(listed, np.dtype(f"<u{width}"), int(lines[1]), tokenizer=known)
    if index is None:
        return None
    # The last document's end is the number of tokens, which gives their width.
    entries = index.size // 8
    tokens = _number_at(index, 8 * entries - 8, 8) if entries else 0
    if file.size not in (2 * tokens, 4 * tokens):
        raise ValueError(
            f"{file} or its index is truncated: {index.key} counts {tokens:,} tokens, "
            f"but the file has {file.size:,} bytes. Copy or write both again."
        )
    return TokenFile(listed, np.dtype("<u2" if file.size == 2 * tokens else "<u4"), tokens)


def _megatron(listed: Listed, index: File) -> TokenFile:
    head = index.read_range(0, MEGATRON_HEADER.size).ljust(MEGATRON_HEADER.size, b"\0")
    magic, version, code, sequences, boundaries = MEGATRON_HEADER.unpack(head)
    if (magic, version) != (b"MMIDIDX\0\0", 1):
        raise ValueError(f"{index} does not start as a Megatron index of version 1 does. Write it again.")
    if index.size < len(head) + 12 * sequences + 8 * boundaries:
        raise ValueError(f"{index} is truncated: it cannot hold its {sequences:,} sequences. Copy it again.")
    if code not in _MEGATRON_DTYPES:
        raise ValueError(f"{index} records dtype code {code}, which is no integer type, so not token ids.")
    dtype = np.dtype(_MEGATRON_DTYPES[code])
    if not sequences:
        return TokenFile(listed, dtype, 0)
    last_length = _number_at(index, len(head) + 4 * sequences - 4, 4)
    last_start = _number_at(index, len(head) + 12 * sequences - 8, 8)
    tokens = last_start // dtype.itemsize + last_length
    return TokenFile(listed, dtype, tokens, sequences=sequences, boundaries=boundaries)


def _number_at(file: File, offset: int, length: int) -> int:
    return int.from_bytes(file.read_range(offset, length), "little")


def _npy(listed: Listed, head: bytes) -> TokenFile:
    header = io.BytesIO(head)
    try:
        if np.lib.format.read_magic(header) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(header)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(header)
    except ValueError as error:
        raise ValueError(f"{listed.file} is truncated, or is no plain NumPy array ({error}).") from error
    if len(shape) != 1 or dtype.kind not in "iu":
        raise ValueError(
            f"{listed.file} holds {dtype} of shape {shape}. Save the ids as one flat array of integers."
        )
    return TokenFile(listed, dtype, shape[0], header.tell())


def _llmc(listed: Listed, magic: int, version: int, tokens: int) -> TokenFile:
    file = listed.file
    if magic == _LLMC_EVALUATION:
        raise ValueError(f"{file} holds llm.c's evaluation questions, not a stream of tokens. Leave it out.")
    if (magic, version) not in _LLMC_DTYPES:
        raise ValueError(f"{file} has version {version} of llm.c's header, but only 1 and 7 are known.")
    dtype = np.dtype(_LLMC_DTYPES[magic, version])
    return TokenFile(listed, dtype, tokens, _LLMC_HEADER_BYTES, parts_before=True)
