"""`python -m devtools.gpu`, without the packages that a GPU machine may lack."""

import os
import subprocess
import sys

from devtools.loopback import ROOT

ABSENT = [
    "ray",
    "simplejpeg",
    "braceexpand",
    "hypothesis",
    "moto",
    "pytest_timeout",
    "xdist",
    "sklearn",
    "av",
]


def run_without(modules, folder):
    (folder / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({modules}))")
    environment = {**os.environ, "PYTHONPATH": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "devtools.gpu"]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_it_collects_the_gpu_tests_and_compares_whole_jobs_with_both_loops(tmp_path):
    done = run_without(ABSENT, tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "simplejpeg is missing" in done.stdout
    assert "The GPU tests: passed" in done.stdout
    assert done.stdout.count("against the plain loop") == done.stdout.count("against the expert's loop") == 5


def test_it_names_what_it_cannot_do_without(tmp_path):
    done = run_without(["xxhash", "PIL"], tmp_path)
    assert done.returncode == 1
    assert "pip install xxhash pillow" in done.stderr
