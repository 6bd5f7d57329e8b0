import re
import subprocess
import sys

import pytest

from devtools.models import GPT2


@pytest.mark.release
@pytest.mark.model(GPT2)
def test_two_ranks_learn_from_a_blend_of_real_text(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    example = ["-m", "examples.train_on_tokens", "--folder", str(tmp_path), "--steps", "5"]
    result = subprocess.run([*launcher, "--nproc-per-node", "2", *example], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    first, last = map(float, re.findall(r"loss ([\d.]+)", result.stdout))
    assert last < first - 0.3
    assert "reference: 64 of 80 samples\ncode: 16 of 80 samples" in result.stdout
