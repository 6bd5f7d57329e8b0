import json
import os
import subprocess
import sys

import psutil
import pytest

from devtools.loopback import ROOT
from release_tests.namespaces import in_new_namespaces, why_not_allowed
from release_tests.steps import JOBS
from release_tests.summary import has_missed, missed, summarise, table

ON_TWO_HOSTS = """
import socket, subprocess
from release_tests.namespaces import HEAD, Host, become_head

def run(host, command):
    print(host.start(command, stdout=subprocess.PIPE, text=True).communicate()[0].strip(), flush=True)

become_head()
listener = socket.create_server((HEAD, 80))
call = ["bash", "-c", f"timeout $0 bash -c 'echo > /dev/tcp/{HEAD}/80' && echo True || echo False"]
one, two = Host("one", 2), Host("two", 3)
run(one, ["sh", "-c", "touch /tmp/a /dev/shm/b; uname -n; ls -d /tmp/a /dev/shm/b"])
run(two, ["sh", "-c", "uname -n; ls -d /tmp/a /dev/shm/b"])
run(two, ["sh", "-c", "ip route | cut -d ' ' -f 1"])
run(one, [*call, "30"])
one.cut_link()
run(one, [*call, "0.3"])
run(two, [*call, "30"])
two.start(["setsid", "sleep", "1000"])
print("end", flush=True)
input()
"""


@pytest.fixture
def namespaces():
    if obstacle := why_not_allowed():
        pytest.skip(obstacle)


def release_tests(*arguments, **variables):
    command = [sys.executable, "-m", "release_tests", *arguments]
    environment = {**os.environ, **variables}
    return subprocess.run(
        command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )


def test_hosts_share_only_their_network_and_none_outlives_a_killed_command(namespaces):
    inner = in_new_namespaces([sys.executable, "-c", ON_TWO_HOSTS])
    command = [sys.executable, "-c", "import subprocess, sys; subprocess.call(sys.argv[1:])", *inner]
    with subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as outer:
        said = []
        while (line := outer.stdout.readline()) not in ("end\n", ""):
            said.append(line.strip())
        started = psutil.Process(outer.pid).children(recursive=True)
        outer.kill()
        assert outer.stdout.read() == ""  # It ends once no process holds the pipe.
    assert said == ["one", "/dev/shm/b", "/tmp/a", "two", "10.77.0.0/24", "True", "False", "True"]
    _, left = psutil.wait_procs(started[1:], timeout=30)
    assert len(started) > 8
    assert left == []


def test_without_namespaces_it_says_so_and_names_what_cannot_run(tmp_path):
    done = release_tests("link_down", "--out", tmp_path, PATH=str(tmp_path))
    assert done.returncode == 1
    assert "Namespaces are not allowed here" in done.stderr
    assert "do not run: link_down." in done.stderr


@pytest.mark.release
def test_without_namespaces_the_jobs_run_on_nodes_of_this_machine(tmp_path):
    (tmp_path / "unshare").write_text("#!/bin/sh\necho Operation not permitted >&2; exit 1\n")
    (tmp_path / "unshare").chmod(0o755)
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    done = release_tests("--small", "scoring", "ranks", "--out", tmp_path, PATH=path)
    assert done.returncode == 0, done.stderr[-5000:]
    assert "do not run: ranks." in done.stderr
    result = json.loads((tmp_path / "scoring-2.json").read_text())
    assert (result["rows"], result["simulated"][0]) == (2000, "3 Ray nodes share 1 machine(s)")


@pytest.mark.release
def test_every_job_runs_on_two_hosts_and_marks_what_is_simulated(namespaces, tmp_path):
    done = release_tests("--small", *JOBS, "--out", tmp_path)
    assert done.returncode == 0, done.stderr[-5000:]
    results = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*-2.json")}
    rows = {
        "waiting-2": 30,
        "tensors-2": 50,
        "images-2": 20,
        "prediction-2": 300,
        "scoring-2": 2000,
        "ranks-2": 2000,
        "feeding-2": 20,
        "ceilings-2": None,
    }
    assert {name: result.get("rows") for name, result in results.items()} == rows
    for result in results.values():
        assert (result["nodes"], result["simulated"][0]) == (2, "the hosts share one machine's cores")
    assert "the store is not Amazon's S3" in results["images-2"]["simulated"]
    assert results["prediction-2"]["report"]["rows_predicted"] == 300
    assert list(results["ranks-2"]["rows_by_host"]) == ["host3", "host4"]
    assert results["ceilings-2"]["image"]["row_bytes"] == 3 * 224 * 224 + 8
    assert "| consumer | 72 |" in done.stdout


@pytest.mark.parametrize(
    ("keys", "totals", "marker", "complaint"),
    [
        ([0, 1, 1, 2], [0, 256, 256, 512], "_SUCCESS", "got 4, 3 distinct"),
        ([0, 2], [0, 512], "_SUCCESS", "got 2"),
        ([0, 1, 2], [0, 512, 256], "_SUCCESS", "2 rows hold wrong values"),
        ([0, 1, 2], [0, 256, 512], "_LIMITED", "no _SUCCESS"),
    ],
)
def test_a_folder_fails_on_a_repeated_lost_or_altered_row(tmp_path, keys, totals, marker, complaint):
    import pyarrow as pa
    import pyarrow.parquet as pq

    from release_tests.scoring import checked

    pq.write_table(pa.table({"key": keys, "total": totals}), tmp_path / "part.parquet")
    (tmp_path / marker).touch()
    with pytest.raises(AssertionError, match=complaint):
        checked(str(tmp_path), 3)


@pytest.mark.parametrize(("seconds", "verdict"), [(119, "120 s |"), (121, "120 s, **missed** |")])
def test_a_fault_may_stop_the_rows_for_two_minutes(seconds, verdict):
    fault = {"job": "link_down", "nodes": 6, "rows": 1000, "seconds": 200, "longest_pause_seconds": seconds}
    summary = summarise([fault])
    assert f"| link_down | 6 | 1,000 | {seconds} s | {verdict}" in table(summary)
    assert has_missed(summary) == ("missed" in verdict)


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
