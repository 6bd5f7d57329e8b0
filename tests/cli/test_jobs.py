import inspect
import json
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

import ray_torchsource as rts
from ray_torchsource.cli import main
from tests.cli import factories


def test_export_writes_the_rows_in_order_and_reports_the_skipped(cli, cluster, tmp_path):
    result = cli("export @damaged out --column-names x --column-names label --max-errors 2 --json")
    fields = json.loads(result.stdout)
    assert (fields["rows"], fields["report"]["skipped"]) == (48, [20, 41])
    rows = cluster.data.read_parquet(str(tmp_path / "out"), override_num_blocks=1).take_all()
    expected = [([n, n], n % 3) for n in range(50) if n not in (20, 41)]
    assert [(list(row["x"]), row["label"]) for row in rows] == expected
    again = json.loads(cli("export @Numbers out --column-names x,label --engine local --json").stdout)
    assert (again["rows"], again["new_rows"], again["failed"]) == (50, 2, [])
    assert "--overwrite" in cli("export @Numbers out --engine local", 2).stderr
    assert "Wrote 9 rows" in cli("export @Numbers out --engine local --overwrite --limit 9").stdout


def test_export_stops_an_endless_stream_at_the_limit(cli, engine):
    assert "Wrote 7 rows" in cli(f"export @endless out --limit 7 --engine {engine}").stdout
    assert "Wrote 293 rows" in cli("export @endless out --limit 300 --engine local").stdout
    assert pq.read_table("out")["n"].to_pylist() == list(range(300))


def test_expand_gives_a_row_for_each_chunk(cli):
    assert (
        "Wrote 4 rows"
        in cli("export @Numbers out --expand @as_often_as_its_label --limit 5 --engine local").stdout
    )
    rows = pq.read_table("out").to_pylist()
    assert [(row["key"], row["chunk"]) for row in rows] == [(1, 0), (2, 0), (2, 1), (4, 0)]


def test_predict_scores_with_the_flags_options(cli, cluster):
    import torch

    rts.TorchCheckpoint.from_state_dict({"weight": torch.tensor([[1.0, 2.0]])}).to_uri("model")
    flags = "--feature-columns item_0 --keep-columns index --index-column index --max-scoring-workers 1"
    result = cli(f"predict model @Numbers out --model @linear --batch-size 8 {flags} --json")
    assert json.loads(result.stdout)["report"]["rows_predicted"] == 50
    rows = pq.read_table("out").to_pylist()
    assert [(row["index"], *row["predictions"]) for row in rows] == [(n, 3 * n) for n in range(50)]


def test_predict_refuses_wrong_arguments_before_it_starts(cli, tmp_path):
    assert "MODEL" in cli("predict nowhere @Numbers out", 2).stderr
    assert "the word block" in cli("predict model @Numbers out --preprocess-batch-size big", 2).stderr
    assert list(tmp_path.iterdir()) == []


def test_every_plain_option_of_predict_is_a_flag():
    options = set(inspect.signature(rts.BatchPredictor.predict).parameters)
    flags = {parameter.name for parameter in main.commands["predict"].params}
    assert options - flags == {"self", "ray_remote_args", "monitor", "predict_kwargs"}


PHOTOS = """
import os

class Photos:
    def __len__(self):
        return 30

    def __getitem__(self, index):
        print("chatter")
        if index == 17 and os.environ.get("DAMAGED"):
            raise OSError("17.jpg is cut short")
        return index
"""


def run_on_its_own_ray(folder, *arguments):
    (folder / "photos.py").write_text(PHOTOS)
    # -P keeps the folder off the path, as it is for the installed command.
    command = [sys.executable, "-P", "-m", "ray_torchsource.cli", *arguments]
    return subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True)


@pytest.mark.release
def test_workers_import_from_the_current_folder_and_stdout_holds_only_json(tmp_path):
    done = run_on_its_own_ray(tmp_path, "export", "photos:Photos", "out", "--override-num-blocks=1", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["rows"] == 30
    assert pq.read_table(tmp_path / "out")["item"].to_pylist() == list(range(30))


def test_a_bad_sample_fails_with_a_message_and_leaves_no_marker(cli, engine, tmp_path):
    message = cli(f"export @damaged out --engine {engine}", 1).stderr
    assert (
        "Error: SampleError: sample 20 of Numbers could not be read (OSError: cannot open 20.jpg)" in message
    )
    assert not (tmp_path / "out" / "_SUCCESS").exists()


@pytest.mark.release
def test_rays_own_log_shows_no_traceback_either(tmp_path, monkeypatch):
    monkeypatch.setenv("DAMAGED", "1")
    done = run_on_its_own_ray(tmp_path, "export", "photos:Photos", "out")
    assert (done.returncode, done.stdout, "Traceback" in done.stderr) == (1, "", False), done.stderr
    assert done.stderr.rstrip().endswith("It came from photos.py, line 11."), done.stderr


def test_a_secret_in_a_uri_is_never_printed(cli, s3):
    out = s3.uri("secrets/out").replace("test:test@", "test:hunter2@")
    done = cli(f"export tests.cli.factories:Numbers {out} --engine local --json")
    refused = cli(f"--traceback export tests.cli.factories:in_memory {out} --engine local", 2)
    assert json.loads(done.stdout)["out"].startswith("s3://***@bucket/secrets/out")
    assert "--overwrite" in refused.stderr
    assert "hunter2" not in done.stdout + done.stderr + refused.stderr


def test_predict_unpickles_a_model_only_with_trust(cli):
    import torch

    rts.TorchCheckpoint.from_model(torch.nn.Identity()).to_uri("model")
    assert "--trust" in cli("predict model @Numbers out", 2).stderr
    assert (
        "Wrote 50 rows"
        in cli("predict model @Numbers out --feature-columns item_0 --trust --engine local").stdout
    )


@pytest.mark.parametrize("model", ["@tripling", "w.pt --model @linear", "w.SafeTensors --model @linear"])
def test_the_model_is_a_factory_or_a_file_of_weights(model, cli):
    import safetensors.torch
    import torch

    torch.save(weights := {"weight": torch.tensor([[1.0, 2.0]])}, "w.pt")
    safetensors.torch.save_file(weights, "w.SafeTensors")
    cli(f"predict {model} @Numbers out --engine local --key @name --postprocess @halved")
    expected = [{"key": f"n{n}", "half": 1.5 * n, "item_1": n % 3} for n in range(50)]
    assert pq.read_table("out").to_pylist() == expected
    assert "--model" in cli("predict w.pt @Numbers other", 2).stderr


def test_collate_fn_gets_a_list_of_samples_and_the_features_are_its_batchs_fields(cli):
    flags = "--column-names x,label --feature-columns x --keep-columns label --dtype float32"
    cli(f"predict @tripling @Numbers out --engine local --collate-fn @shifted {flags}")
    expected = [{"key": n, "predictions": [3.0 * (n + n % 3)], "label": n % 3} for n in range(50)]
    assert pq.read_table("out").to_pylist() == expected


def test_call_is_a_flag_and_the_model_may_be_a_function_of_one_batch(cli):
    cli("predict @tripling @Numbers called --engine local --call @described")
    assert pq.read_table("called")["predictions"].to_pylist() == [f"{3 * n} of {n % 3}" for n in range(50)]
    cli("predict @labels_of @Numbers out --engine local")
    assert pq.read_table("out")["predictions"].to_pylist() == [n % 3 for n in range(50)]


def test_the_command_and_the_function_share_a_folder_under_one_collate_fn(cli):
    rts.predict(factories.tripling, factories.Numbers, "out", collate_fn=factories.unshifted, engine="local")
    result = cli("predict @tripling @Numbers out --engine local --collate-fn @unshifted --json")
    fields = json.loads(result.stdout)
    assert (fields["rows"], fields["new_rows"]) == (50, 0)


def test_stamp_version_and_prune_are_flags(cli):
    flags = "--engine local --key @name --json"
    cli(f"predict @tripling @Numbers out {flags}")
    refused = cli(f"predict @tripling @Numbers out {flags} --postprocess @same", 2).stderr
    assert "--version" in refused and "--overwrite" in refused
    flags += " --postprocess @same --version v2 --stamp item_1"
    fields = json.loads(cli(f"predict @tripling @first_ten out {flags} --prune").stdout)
    assert (fields["rows"], fields["new_rows"], fields["pruned_rows"]) == (10, 0, 40)
    assert "--limit" in cli(f"predict @tripling @Numbers out {flags} --prune --limit 5", 2).stderr


def test_another_collate_fn_is_refused(cli):
    flags = "--engine local --feature-columns x --dtype float32"
    for _ in range(2):
        cli(f"predict @tripling @Numbers out {flags} --collate-fn @shifted")
    assert "collate_fn" in cli(f"predict @tripling @Numbers out {flags} --collate-fn @unshifted", 2).stderr


def test_a_bad_sample_past_the_limit_costs_no_row_before_it(cli):
    cli("predict @tripling @with_a_gap out --engine local --postprocess @not_five --limit 20 --max-errors 1")
    assert pq.read_table("out")["key"].to_pylist() == [n for n in range(20) if n != 5]
