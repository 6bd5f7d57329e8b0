import subprocess
import sys
import time

import pyarrow.parquet as pq
import pytest


def saved_progress(folder):
    return [file for file in folder.glob("progress/*.parquet") if "pending" not in file.name]


@pytest.mark.release
def test_a_job_whose_driver_is_killed_resumes_and_writes_each_row_once(cluster, tmp_path):
    command = [
        sys.executable,
        "-m",
        "tests._ray.predict.resumable",
        cluster.get_runtime_context().gcs_address,
    ]
    with subprocess.Popen([*command, str(tmp_path), "1", "120"]) as driver:
        try:
            deadline = time.monotonic() + 300
            while not saved_progress(tmp_path):
                assert driver.poll() is None and time.monotonic() < deadline
                time.sleep(0.1)
        finally:
            driver.kill()
    subprocess.run([*command, str(tmp_path), "2", "200"], check=True, timeout=280)

    rows = pq.read_table(tmp_path / "scores").sort_by("index").to_pydict()
    assert (rows["index"], rows["double"]) == (list(range(200)), list(range(0, 400, 2)))
    assert set(rows["run"]) == {1, 2}
