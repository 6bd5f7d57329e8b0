import json
import subprocess
import sys

import pytest

from devtools.loopback import ROOT


def test_help_imports_nothing_heavy():
    script = """
import sys
from ray_torchsource.cli import main
for command in [[], ["inspect"], ["export"], ["predict"], ["tokenize"]]:
    assert main([*command, "--help"], standalone_mode=False) == 0
assert not {"torch", "ray", "numpy", "pyarrow"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--preprocess-batch-size" in done.stdout


def test_a_map_style_dataset_is_described(cli):
    line = "inspect @Numbers --column-names x,label --index-column index"
    fields = json.loads(cli(f"{line} --json").stdout)
    assert (fields["kind"], fields["length"]) == ("map-style dataset", 50)
    assert (set(fields["columns"]), fields["bytes_per_sample"] >= 24) == ({"x", "label", "index"}, True)
    text = cli(line).stdout
    assert all(part in text for part in ("Length    50", "x: float32", "into ranges of indices", " ms"))


def test_pickled_and_open_columns_are_told_apart(cli):
    assert json.loads(cli("inspect @mixed --json").stdout)["columns"] == {
        "n": "int64, rank 0",
        "object": "a Python object",
        "none": "only nulls so far",
        "tags": "list of (null)",
    }


def test_an_endless_stream_gets_advice_and_its_prints_stay_off_stdout(cli):
    result = cli("inspect @endless --json")
    fields = json.loads(result.stdout)
    assert (fields["length"], fields["max_tasks"]) == (None, 1)
    assert "shard_index" in fields["advice"][0]
    assert "chatter" in result.stderr


@pytest.mark.parametrize(
    ("name", "line"),
    [("sharded", "into any number of shards"), ("in_memory", "Length    3"), ("empty", "Length    0")],
)
def test_other_kinds_are_described(cli, name, line):
    assert line in cli(f"inspect @{name}").stdout


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        ("photos", 2, "must be a module and a name in it"),
        ("../photos:train", 2, "must be a module and a name in it"),
        ("no_such.module:train", 2, "no module 'no_such.module'"),
        ("@numbers", 2, "has no 'numbers'. It defines: Numbers, damaged"),
        ("@Numbers --io-threads 0", 2, "--io-threads"),
        ("@Numbers --column-names a,,b", 2, "empty name"),
        ("@Numbers --num-shards 2", 1, "are for streams"),
        ("@missing_data", 1, "FileNotFoundError: no folder /data/photos"),
        ("math:pi", 1, "not a dataset"),
        ("@interrupted", 130, "Interrupted"),
    ],
)
def test_a_mistake_gets_a_message_and_an_exit_code(cli, arguments, exit_code, message):
    assert message in cli(f"inspect {arguments}", exit_code).stderr


@pytest.mark.parametrize("source", ["\nimport not_installed\n", "\ndef broken(:\n"])
def test_a_fault_in_the_module_names_its_line(cli, tmp_path, source):
    (tmp_path / "faulty_module.py").write_text(source)
    assert "It came from faulty_module.py, line 2." in cli("inspect ./faulty_module.py:f", 1).stderr
    assert "Traceback" in cli("--traceback inspect faulty_module:f", 1).stderr
