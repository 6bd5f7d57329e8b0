import pyarrow as pa
import pyarrow.parquet as pq
import pytest


@pytest.fixture(scope="session")
def uneven(tmp_path_factory):
    """Ids 0 to 102, in files of 7, 0 and 1 row groups, among the litter that writers leave."""
    folder = tmp_path_factory.mktemp("uneven")
    for name, ids, group_rows in [("a", range(70), 10), ("b", range(0), 1), ("c", range(70, 103), 100)]:
        table = pa.table({"id": pa.array(ids, pa.int64()), "odd": pa.array([n % 2 for n in ids], pa.int8())})
        pq.write_table(table, folder / f"{name}.parquet", row_group_size=group_rows)
    (folder / "_temporary").mkdir()
    for name in ["_SUCCESS", ".a.parquet.crc", "README.md", "_temporary/d.parquet"]:
        (folder / name).write_text("not data")
    return folder


@pytest.fixture(scope="session")
def with_ray():
    """Registers Ray's extension types and ours, as any process that has used the Ray side does."""
    from ray_torchsource._ray.blocks import ray_types

    return ray_types
