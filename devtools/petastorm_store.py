"""Writing Petastorm stores with Petastorm's own schema and codecs.

Petastorm needs an old PyArrow, so this runs in the environment that `python -m benchmarks.parquet` makes:

    out/petastorm-venv/bin/python -m devtools.petastorm_store

writes tests/samples/petastorm again. PyArrow takes the place of Spark, which would need Java.
`sample_rows` imports no Petastorm, so the tests know what the store must hold.
"""

import json
import pickle
import shutil
from decimal import Decimal
from pathlib import Path

import numpy as np

SAMPLE = Path(__file__).resolve().parent.parent / "tests" / "samples" / "petastorm"


def write_store(folder, schema, rows, *, group_rows, partition=None):
    """Writes `rows` into one file, or into one for each value of the column `partition`."""
    import pyarrow as pa
    import pyarrow.parquet as pq
    from petastorm.etl.dataset_metadata import ROW_GROUPS_PER_FILE_KEY, UNISCHEMA_KEY
    from petastorm.unischema import dict_to_spark_row
    from pyspark.sql.pandas.types import to_arrow_type

    stored = pa.schema(
        (column.name, to_arrow_type(column.dataType))
        for column in schema.as_spark_schema()
        if column.name != partition
    )
    files = {}
    for row in rows:
        cells = dict(zip(schema.fields, dict_to_spark_row(schema, row), strict=True))
        name = f"{partition}={cells[partition]}/part-0.parquet" if partition else "part-0.parquet"
        files.setdefault(name, []).append(cells)
    shutil.rmtree(folder, ignore_errors=True)
    for name, cells in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.Table.from_pylist(cells, stored), folder / name, row_group_size=group_rows)
    groups = {name: pq.read_metadata(folder / name).num_row_groups for name in files}
    metadata = {UNISCHEMA_KEY: pickle.dumps(schema), ROW_GROUPS_PER_FILE_KEY: json.dumps(groups)}
    pq.write_metadata(stored.with_metadata(metadata), folder / "_common_metadata")


def ramp(shape, start, step, dtype):
    return (start + step * np.arange(np.prod(shape))).astype(dtype).reshape(shape)


def sample_rows():
    return [
        {
            "id": n,
            "part": np.uint8(n // 4),
            "small": np.uint8(250 + n),
            "ratio": np.float32(n / 3),
            "text": f"zeile {n} ü",
            "tag": f"tag{n}".encode(),
            "price": Decimal(n) / 8,
            "maybe": None if n % 2 else np.int32(-n),
            "matrix": np.asfortranarray(ramp((2, 3), n, 0.25, np.float32)),
            "ragged": None if n == 3 else ramp((n, 2), 2**40, 1, np.int64),
            "words": np.array(["a" * n, "bc"]),
            "packed": ramp((3, 2), n, 1000, np.uint16),
            "png": ramp((4, 5, 3), n, 4, np.uint8),
            "png16": ramp((4, 5, 3), n, 1001, np.uint16),
            "grey16": ramp((4, 5), n, 3001, np.uint16),
            "jpeg": np.full((8, 8, 3), (200, 100, 10 * n), np.uint8),
        }
        for n in range(6)
    ]


def write_sample():
    from petastorm import codecs
    from petastorm.unischema import Unischema, UnischemaField
    from pyspark.sql import types

    png = codecs.CompressedImageCodec("png")
    fields = [
        ("id", np.int64, (), codecs.ScalarCodec(types.LongType())),
        ("part", np.uint8, (), codecs.ScalarCodec(types.ShortType())),
        ("small", np.uint8, (), codecs.ScalarCodec(types.ShortType())),
        ("ratio", np.float32, (), None),
        ("text", np.unicode_, (), codecs.ScalarCodec(types.StringType())),
        ("tag", np.string_, (), codecs.ScalarCodec(types.StringType())),
        ("price", Decimal, (), codecs.ScalarCodec(types.DecimalType(10, 3))),
        ("maybe", np.int32, (), codecs.ScalarCodec(types.IntegerType()), True),
        ("matrix", np.float32, (2, 3), codecs.NdarrayCodec()),
        ("ragged", np.int64, (None, 2), codecs.NdarrayCodec(), True),
        ("words", np.unicode_, (None,), codecs.NdarrayCodec()),
        ("packed", np.uint16, (3, 2), codecs.CompressedNdarrayCodec()),
        ("png", np.uint8, (4, 5, 3), png),
        ("png16", np.uint16, (4, 5, 3), png),
        ("grey16", np.uint16, (4, 5), png),
        ("jpeg", np.uint8, (8, 8, 3), codecs.CompressedImageCodec("jpeg", 95)),
    ]
    schema = Unischema("Sample", [UnischemaField(*field) for field in fields])
    rows = [{**row, "tag": row["tag"].decode()} for row in sample_rows()]
    write_store(SAMPLE, schema, rows, group_rows=3, partition="part")
    # Stores written under Python 2 hold the schema in this form.
    SAMPLE.with_name("petastorm_schema_protocol_0.pickle").write_bytes(pickle.dumps(schema, 0))


if __name__ == "__main__":
    write_sample()
