import re
import subprocess
import sys


def test_two_ranks_learn_from_a_blend_of_real_text(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    example = ["-m", "examples.train_on_tokens", "--folder", str(tmp_path), "--steps", "10"]
    result = subprocess.run([*launcher, "--nproc-per-node", "2", *example], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    first, last = map(float, re.findall(r"loss ([\d.]+)", result.stdout))
    assert last < first - 1
    assert "reference: 128 of 160 samples\ncode: 32 of 160 samples" in result.stdout
