import json
import subprocess
import sys

import pytest

from devtools.loopback import ROOT
from release_tests.summary import missed, summarise, table


@pytest.mark.release
def test_every_job_runs_on_two_nodes_and_marks_what_is_simulated(tmp_path):
    command = [sys.executable, "-m", "release_tests", "--small", "--out", tmp_path]
    done = subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    results = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*-2.json")}
    rows = {
        "waiting-2": 30,
        "tensors-2": 50,
        "images-2": 20,
        "prediction-2": 300,
        "feeding-2": 20,
        "ceilings-2": None,
    }
    assert {name: result.get("rows") for name, result in results.items()} == rows
    for result in results.values():
        assert (result["nodes"], result["simulated"][0]) == (2, "3 Ray nodes share 1 machine(s)")
    assert "the store is not Amazon's S3" in results["images-2"]["simulated"]
    assert results["prediction-2"]["report"]["rows_predicted"] == 300
    assert results["ceilings-2"]["image"]["row_bytes"] == 3 * 224 * 224 + 8
    assert "| consumer | 72 |" in done.stdout


@pytest.mark.parametrize(
    ("indices", "values", "complaint"),
    [([0, 1, 1], [0, 1, 1], "got 3, 2 distinct"), ([0, 1], [0, 1], "got 2"), ([0, 1, 2], [0, 1, 9], "wrong")],
)
def test_a_job_fails_on_a_repeated_lost_or_altered_row(cluster, indices, values, complaint):
    import pyarrow as pa

    from release_tests.job import consume

    ds = cluster.data.from_arrow(pa.table({"index": indices, "x": values}))
    with pytest.raises(AssertionError, match=complaint):
        consume(ds, 3, lambda batch: batch["x"].equal(batch["index"]))


def test_the_summary_gives_the_speed_up_and_where_the_lowest_ceiling_ends_it():
    def rates(rows, row_bytes):
        return {"rows_per_second": rows, "bytes_per_second": rows * row_bytes}

    runs = [
        {"job": "waiting", "nodes": nodes, "cpus": nodes, "simulated": [], **rates(rows, 1000)}
        for nodes, rows in [(1, 50), (6, 280)]
    ]
    ceilings = {
        "job": "ceilings",
        "driver": {"tasks_per_second": 1, "blocks_per_second": 500, "cpus": 500},
        "small": {"row_bytes": 10, "driver": rates(10**8, 10), "consumer": rates(10**6, 10)},
        "image": {"row_bytes": 10**4, "driver": rates(10**5, 10**4), "consumer": rates(1000, 10**4)},
    }
    summary = summarise([*runs, ceilings])
    assert missed(summary["scaling"]["waiting"])
    assert "| waiting | 1 to 6 | 50 to 280 | 5.60x | 5.7x, **missed** | 200 CPUs |" in table(summary)
    ceilings["driver"]["cpus"] = 150
    assert summarise([*runs, ceilings])["scaling"]["waiting"]["ends_at_cpus"] == 150
