import sys

import pytest
from click.testing import CliRunner

from ray_torchsource.cli import main


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line, exit_code=0):
        result = CliRunner().invoke(main, line.replace(" @", " tests.cli.factories:").split())
        assert result.exit_code == exit_code, result.stderr
        if exit_code and "--traceback" not in line:
            assert (result.stdout, "Traceback" in result.stderr) == ("", False), result.stderr
        return result

    return run
