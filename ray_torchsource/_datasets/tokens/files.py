"""What one token file holds, from its own header and side files."""

import mmap
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_EVALUATION = 20240522
_LLMC_MAGIC = {20240520, 20240801, _LLMC_EVALUATION}


class TokenFile(NamedTuple):
    """`tokens` ids of `dtype`, from byte `offset` to the end of the file."""

    path: str
    dtype: np.dtype
    tokens: int
    offset: int = 0
    tokenizer: str | None = None
    parting: int | None = None  # The token between its documents, where that is needed and known.
    parts_before: bool = False  # That token opens each document, and does not end it.

    def check_size(self, size: int) -> None:
        expected = self.offset + self.tokens * self.dtype.itemsize
        if size != expected:
            raise ValueError(
                f"{self.path} {'is truncated' if size < expected else 'is too long'}: {self.tokens:,} tokens "
                f"of {self.dtype} take {expected:,} bytes, but it has {size:,}. Copy or write it again."
            )

    def map(self) -> np.ndarray:
        """Maps the tokens into memory, for as long as the array lives."""
        with open(self.path, "rb") as file:
            self.check_size(file.seek(0, 2))
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(memory, self.dtype, self.tokens, self.offset)


def read_header(path: Path, dtype: np.dtype | None) -> TokenFile:
    """Reads a file's description. `dtype` serves where the file records none."""
    size = path.stat().st_size
    file = _recorded(path, size)
    if file is None:
        return _raw(path, size, dtype)
    if dtype is not None and dtype.itemsize < file.dtype.itemsize:
        raise ValueError(
            f"{path} records its tokens as {file.dtype}, which is wider than dtype={dtype.name!r}. "
            "Leave dtype out: it is only for files that do not record theirs."
        )
    file.check_size(size)
    return file


def _recorded(path: Path, size: int) -> TokenFile | None:
    if path.suffix == ".ds":
        return _datatrove(path, size)
    if path.suffix == ".bin" and path.with_suffix(".idx").exists():
        return _megatron(path)
    with path.open("rb") as file:
        head = file.read(12)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return _npy(path)
    if len(head) == 12 and int.from_bytes(head[:4], "little") in _LLMC_MAGIC:
        return _llmc(path, *struct.unpack("<3i", head))
    return None


def _raw(path: Path, size: int, dtype: np.dtype | None) -> TokenFile:
    if dtype is None:
        raise ValueError(
            f"{path} has no header or side file that records the width of its tokens. If it holds token ids, "
            'pass dtype="uint16" for a vocabulary of up to 65,536 entries, or dtype="uint32" for a larger '
            "one. If it holds text, run `ray-torchsource tokenize` on it first."
        )
    if size % dtype.itemsize:
        raise ValueError(
            f"{path} has {size:,} bytes, which is no whole number of {dtype} tokens. "
            "It is truncated, or dtype is wrong."
        )
    return TokenFile(str(path), dtype, size // dtype.itemsize)


def _datatrove(path: Path, size: int) -> TokenFile | None:
    metadata, index = Path(f"{path}.metadata"), Path(f"{path}.index")
    if metadata.exists():
        lines = metadata.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        if len(lines) < 2 or not lines[1].strip().isdecimal():
            raise ValueError(f"{metadata} is damaged: its second line must be the number of tokens.")
        name, _, width = lines[0].strip().rpartition("|")
        if width in ("2", "4"):
            known = None if name.startswith("Unknown Tokenizer") else name
            return TokenFile(str(path), np.dtype(f"<u{width}"), int(lines[1]), tokenizer=known)
    if not index.exists():
        return None
    # The last document's end is the number of tokens, which gives their width.
    entries = index.stat().st_size // 8
    tokens = int(np.fromfile(index, "<u8", 1, offset=8 * entries - 8)[0]) if entries else 0
    if size not in (2 * tokens, 4 * tokens):
        raise ValueError(
            f"{path} or its index is truncated: {index.name} counts {tokens:,} tokens, "
            f"but the file has {size:,} bytes. Copy or write both again."
        )
    return TokenFile(str(path), np.dtype("<u2" if size == 2 * tokens else "<u4"), tokens)


def _megatron(path: Path) -> TokenFile:
    index = path.with_suffix(".idx")
    with index.open("rb") as file:
        head = file.read(MEGATRON_HEADER.size).ljust(MEGATRON_HEADER.size, b"\0")
    magic, version, code, sequences, boundaries = MEGATRON_HEADER.unpack(head)
    if (magic, version) != (b"MMIDIDX\0\0", 1):
        raise ValueError(f"{index} does not start as a Megatron index of version 1 does. Write it again.")
    if index.stat().st_size < len(head) + 12 * sequences + 8 * boundaries:
        raise ValueError(f"{index} is truncated: it cannot hold its {sequences:,} sequences. Copy it again.")
    if code not in _MEGATRON_DTYPES:
        raise ValueError(f"{index} records dtype code {code}, which is no integer type, so not token ids.")
    dtype = np.dtype(_MEGATRON_DTYPES[code])
    if not sequences:
        return TokenFile(str(path), dtype, 0)
    last_length = int(np.fromfile(index, "<i4", 1, offset=len(head) + 4 * sequences - 4)[0])
    last_start = int(np.fromfile(index, "<i8", 1, offset=len(head) + 12 * sequences - 8)[0])
    return TokenFile(str(path), dtype, last_start // dtype.itemsize + last_length)


def _npy(path: Path) -> TokenFile:
    try:
        array = np.load(path, mmap_mode="r")
    except ValueError as error:
        raise ValueError(f"{path} is truncated, or is no plain NumPy array ({error}).") from error
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise ValueError(
            f"{path} holds {array.dtype} of shape {array.shape}. Save the ids as one flat array of integers."
        )
    return TokenFile(str(path), array.dtype, array.size, array.offset)


def _llmc(path: Path, magic: int, version: int, tokens: int) -> TokenFile:
    if magic == _LLMC_EVALUATION:
        raise ValueError(f"{path} holds llm.c's evaluation questions, not a stream of tokens. Leave it out.")
    if (magic, version) not in _LLMC_DTYPES:
        raise ValueError(f"{path} has version {version} of llm.c's header, but only 1 and 7 are known.")
    return TokenFile(
        str(path), np.dtype(_LLMC_DTYPES[magic, version]), tokens, _LLMC_HEADER_BYTES, parts_before=True
    )
