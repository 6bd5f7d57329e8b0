import datetime as dt
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq

import ray_torchsource as rts


def test_from_torch_reads_it_in_several_tasks_with_exact_values(cluster, tmp_path):
    table = pa.table(
        {
            "id": pa.array(range(11), pa.int32()),
            "big": [None if n % 3 else 2**62 + n for n in range(11)],
            "price": [Decimal(n) / 4 for n in range(11)],
            "when": [dt.datetime(2024, 1, 1, microsecond=n, tzinfo=dt.UTC) for n in range(11)],
        }
    )
    pq.write_table(table, tmp_path / "data.parquet", row_group_size=4)
    ds = rts.from_torch(rts.ParquetDataset(tmp_path), num_shards=2)
    blocks = list(ds.iter_batches(batch_size=None, batch_format="pyarrow"))
    assert len(blocks) >= 2
    assert [row for block in blocks for row in block.to_pylist()] == table.to_pylist()
    assert blocks[0]["id"].type == pa.int32()
