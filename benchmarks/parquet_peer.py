"""Petastorm's side of benchmarks/parquet.py. It runs in Petastorm's environment, and answers one
line of JSON to each line of JSON: it writes a store, or reads one and returns a checksum."""

import json
import sys
from pathlib import Path

import numpy as np

from devtools.petastorm_store import write_store

SCALARS = [f"x{n}" for n in range(8)]
SIDE = 224


def checksum(kind, rows, get):
    """Touches every row, as cheaply as it can. All values are whole numbers, so order is no matter."""
    count = total = 0
    if kind == "scalars":
        for row in rows:
            count += 1
            total += int(get(row, "id")) + int(get(row, "x7"))
    else:
        for row in rows:
            count += 1
            total += int(get(row, "id")) + int(get(row, "value").item(100))
    return [count, total]


def picture(rng):
    """Smooth colours with grain, which compresses about as a photograph does."""
    import cv2

    colours = cv2.resize(rng.uniform(20, 235, (12, 12, 3)), (SIDE, SIDE), interpolation=cv2.INTER_CUBIC)
    return (colours + rng.normal(0, 3, colours.shape)).clip(0, 255).astype(np.uint8)


def write(kind, folder, length, group_rows):
    from petastorm import codecs
    from petastorm.unischema import Unischema, UnischemaField
    from pyspark.sql import types

    rng = np.random.default_rng(0)
    fields = [("id", np.int64, (), codecs.ScalarCodec(types.LongType()))]
    if kind == "scalars":
        fields += [(name, np.float32, (), codecs.ScalarCodec(types.FloatType())) for name in SCALARS]
        values = [dict(zip(SCALARS, row, strict=True)) for row in rng.integers(0, 1000, (997, 8))]
    elif kind == "arrays":
        fields.append(("value", np.float32, (32, 32), codecs.NdarrayCodec()))
        values = [{"value": array} for array in rng.integers(0, 1000, (length, 32, 32)).astype(np.float32)]
    else:
        fields.append(("value", np.uint8, (SIDE, SIDE, 3), codecs.CompressedImageCodec(kind)))
        # More pictures than a row group holds, so that Parquet finds no repeats.
        values = [{"value": picture(rng)} for _ in range(min(length, group_rows + 1))]
    schema = Unischema("Benchmark", [UnischemaField(*field) for field in fields])
    rows = ({"id": n, **values[n % len(values)]} for n in range(length))
    write_store(Path(folder), schema, rows, group_rows=group_rows)


def read(kind, folder, pool, workers):
    from petastorm import make_reader

    options = {"reader_pool_type": pool, "workers_count": workers, "shuffle_row_groups": False}
    with make_reader(Path(folder).as_uri(), **options) as reader:
        return checksum(kind, reader, getattr)


if __name__ == "__main__":
    # Petastorm prints remarks of its own.
    answers, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        command, *arguments = json.loads(line)
        print(json.dumps({"write": write, "read": read}[command](*arguments)), file=answers, flush=True)
