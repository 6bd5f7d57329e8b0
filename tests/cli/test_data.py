from pathlib import Path

import pyarrow.parquet as pq
import pytest


@pytest.mark.parametrize("data", ["in/a:b.csv", "in/*.csv", "in"])
def test_a_tables_path_or_pattern_is_the_data(cli, data):
    Path("in").mkdir()
    Path("in/a:b.csv").write_text("id,n\n007,1\n008,2\n")
    cli(f"export {data} out --key id --engine local --num-workers 0")
    assert pq.read_table("out", columns=["key", "n"]).to_pydict() == {"key": ["007", "008"], "n": [1, 2]}


def test_predict_takes_a_table(cli):
    Path("a.jsonl").write_text('{"x": [1.5, -2], "id": 4}')
    cli("predict torch.nn:ReLU a.jsonl out --feature-columns x --engine local --num-workers 0")
    assert pq.read_table("out").to_pylist() == [{"key": 0, "predictions": [1.5, 0], "id": 4}]


def test_a_name_that_is_neither_a_path_nor_a_module_is_a_wrong_argument(cli):
    assert "does not exist. Pass a path, or a module" in cli("export photos out", 2).stderr
