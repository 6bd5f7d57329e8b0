import json
import subprocess
import sys

import pytest

import ray_torchsource as rts
from tests._ray.read.datasets import die_once
from tests._ray.read.faulty import KINDS, LENGTH, faulty_read


@pytest.mark.parametrize("kind", KINDS)
def test_each_row_arrives_once_through_a_killed_worker(cluster, tmp_path, kind):
    rows = faulty_read(kind, lambda: die_once(tmp_path / "died")).take_all()
    assert (tmp_path / "died").exists()
    assert sorted(row["i"] for row in rows) == list(range(LENGTH))


def test_a_stream_that_replays_other_rows_fails_and_says_why(cluster, tmp_path):
    def drifting():
        offset = (tmp_path / "died").exists()
        for i in range(20_000):
            if i == 15_000:
                die_once(tmp_path / "died")
            yield {"i": i + offset, "padding": bytes(5000)}

    with pytest.raises(RuntimeError, match=r"replay differs at block 0, so rows would be lost or repeated"):
        rts.from_torch(drifting).materialize()


@pytest.mark.release
def test_each_row_arrives_once_through_a_removed_node(tmp_path):
    subprocess.run([sys.executable, "-m", "tests._ray.read.faulty", tmp_path], check=True)
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert rows == {kind: list(range(LENGTH)) for kind in KINDS}
