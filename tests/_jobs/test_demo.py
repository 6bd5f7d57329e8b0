import re
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

from devtools.loopback import ROOT


@pytest.mark.release
def test_the_demo_trains_scores_and_can_be_run_again(tmp_path):
    command = [sys.executable, "-m", "examples.demo", "--out", str(tmp_path)]
    for again in (False, True):
        printed = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
        assert ("Loading the model" in printed) == again
        assert float(re.search(r"held-out images: ([\d.]+)%", printed)[1]) > 95
        assert printed.count("equal a plain loop") == 2
        assert sorted(pq.read_table(tmp_path / "ray")["key"].to_pylist()) == list(range(5000))
