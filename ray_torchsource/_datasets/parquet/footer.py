"""Opening Parquet and Arrow files so that no extension type's code runs.

Arrow hands a file's type metadata to whichever class is registered under the name that the file gives, as it
opens the file, and some of Ray's classes unpickle. So the names are hidden first. Each column then arrives as
its storage, with the name in its field's metadata, whatever the process has imported.
"""

import base64
import mmap
import re

import pyarrow as pa
import pyarrow.parquet as pq

_NAME, _HIDDEN_NAME = b"ARROW:extension:name", b"arrow:extension:name"
_SCHEMA, _HIDDEN_SCHEMA = b"ARROW:schema", b"arrow:schema"
# In Thrift: the key, its value's length, the value, and the end of the pair.
_STORED_SCHEMA = re.compile(rb"ARROW:schema\x18([\x80-\xff]{0,4}[\x00-\x7f])([A-Za-z0-9+/]+={0,2})\x00")
_MAGIC = b"PAR1"
_TAIL_BYTES = 2**16


def read_footer(file: pa.NativeFile) -> bytes:
    """The footer with its extension types hidden, as a Parquet file of its own."""
    size = file.size()
    tail = file.read_at(min(size, _TAIL_BYTES), max(0, size - _TAIL_BYTES))
    length = int.from_bytes(tail[-8:-4], "little") + 8
    if not tail.endswith(_MAGIC) or length > size:
        raise OSError(f"its {size:,} bytes do not end with a footer and Parquet's magic bytes")
    footer = tail[-length:] if length <= len(tail) else file.read_at(length, size - length)
    # Only a stored schema that was seen here keeps its key.
    safe = footer.replace(_SCHEMA, _HIDDEN_SCHEMA)
    if found := _STORED_SCHEMA.search(footer):
        length = sum((byte & 127) << 7 * place for place, byte in enumerate(found[1]))
        schema = base64.b64encode(base64.b64decode(found[2]).replace(_NAME, _HIDDEN_NAME))
        if length != len(schema) or length != len(found[2]):
            raise OSError("the Arrow schema in its footer is damaged")
        safe = safe[: found.start()] + footer[found.start() : found.start(2)] + schema + safe[found.end(2) :]
    return _MAGIC + safe


def parse_footer(footer: bytes) -> pq.ParquetFile:
    """A file that has `metadata` and `schema_arrow`, but no rows to read."""
    return pq.ParquetFile(pa.BufferReader(footer))


def open_parquet(
    file: pa.NativeFile, metadata: pq.FileMetaData | None = None, **options: object
) -> pq.ParquetFile:
    """`metadata` is from `parse_footer`, and saves reading it again."""
    metadata = metadata or parse_footer(read_footer(file)).metadata
    return pq.ParquetFile(file, metadata=metadata, page_checksum_verification=True, **options)


def open_arrow(content: mmap.mmap | bytearray) -> pa.RecordBatchReader:
    """Opens Arrow's stream format, which Hugging Face saves, or its file format, which wraps a stream.

    It changes `content`, which is the whole file.
    """
    start = 8 * (content[:6] == b"ARROW1")
    end = start + 8 + int.from_bytes(content[start + 4 : start + 8], "little")
    if content[start : start + 4] != b"\xff" * 4:
        raise OSError("it does not begin with an Arrow schema")
    content[start:end] = content[start:end].replace(_NAME, _HIDDEN_NAME)
    return pa.ipc.open_stream(pa.py_buffer(content)[start:])


def extension_of(field: pa.Field) -> tuple[str, bytes]:
    """The name and metadata of the field's hidden type, if it has one. Refuses the types that are pickles."""
    marks = field.metadata or {}
    name = marks.get(_HIDDEN_NAME, b"").decode(errors="replace")
    if "pickle" in name or name == "arrow.py_extension_type":
        raise ValueError(f"holds pickles ({name}), and loading those could run code")
    return name, marks.get(b"ARROW:extension:metadata", b"")
