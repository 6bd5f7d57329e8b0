"""A table as a value in a file's or a field's metadata, which Parquet wants to be text."""

import base64

import pyarrow as pa


def to_metadata(rows: pa.Table | pa.RecordBatch, compression: str | None = None) -> bytes:
    """An Arrow stream in base64."""
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    with pa.ipc.new_stream(sink, rows.schema, options=options) as writer:
        writer.write(rows)
    return base64.b64encode(sink.getvalue())


def from_metadata(text: bytes) -> pa.Table:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    table = pa.ipc.open_stream(base64.b64decode(text), options=options).read_all()
    table.validate(full=True)  # It may come from a file.
    return table
