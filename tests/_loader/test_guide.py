"""The guide's programs print what it shows, under each launcher that it names."""

import re
import subprocess
import sys

import pytest

from devtools.loopback import ROOT

GUIDE = (ROOT / "docs" / "loader.md").read_text()
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"]


def blocks(language):
    return [text for name, text in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", GUIDE) if name == language]


def printed_by(launcher, program, folder):
    (folder / "train.py").write_text(program)
    done = subprocess.run([*launcher, "train.py"], cwd=folder, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_in_one_process(tmp_path):
    assert printed_by([sys.executable], "\n".join(blocks("python")), tmp_path) == "".join(blocks("text"))


@pytest.mark.release
@pytest.mark.parametrize(
    ("launcher", "word"), [(TORCHRUN, "init_process_group"), ([sys.executable], "ray.train")]
)
def test_on_two_ranks(launcher, word, tmp_path):
    [program] = [block for block in blocks("py") if word in block]
    printed = printed_by(launcher, program, tmp_path)
    assert sorted(re.findall(r"rank \d: \[.*\]", printed)) == blocks("")[0].splitlines()
