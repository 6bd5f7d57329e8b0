from pathlib import Path

import numpy as np
import pytest

from ray_torchsource import Nanoset

CONFIG = """\
parallelism: {dp: 2}
tokens:
  sequence_length: 4
  train_steps: 30
  micro_batch_size: 5
  batch_accumulation_per_replica: 3
data_stages:
- name: general
  start_training_step: 1
  data:
    seed: 7
    dataset:
      dataset_path:
        a.npy: 0.8
        b.npy: 0.2
- name: annealing
  start_training_step: 21
  sequence_length: 8
  data:
    seed: null
    dataset:
      dataset_folder: [a.npy, b.npy]
      dataset_weights: [1e-1, 0.9]
"""
MAP = "\n        a.npy: 0.8\n        b.npy: 0.2"


@pytest.fixture
def build(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source("a", 40)
    source("b", 10, first=1000)

    def build(text=CONFIG, stage="general", encoding="utf-8", **overrides):
        Path("run.yaml").write_bytes(text.encode(encoding))
        return Nanoset.from_config("run.yaml", stage=stage, **overrides)

    return build


def tokens(ds):
    return [sample["input_ids"].tolist() for sample in ds]


def test_each_stage_gives_its_own_blend_for_as_long_as_its_steps_need(build):
    general, annealing = build(), build(stage="annealing")
    assert np.bincount(general.dataset_index).tolist() == [480, 120]
    assert np.bincount(annealing.dataset_index).tolist() == [30, 270]
    assert tokens(general) == tokens(
        Nanoset({"a.npy": 4, "b.npy": 1}, sequence_length=4, num_samples=600, seed=7)
    )
    by_hand = Nanoset({"a.npy": 1, "b.npy": 9}, sequence_length=8, num_samples=300, seed=42)
    assert tokens(annealing) == tokens(build(stage=1)) == tokens(by_hand)


@pytest.mark.parametrize(("paths", "counts"), [(" a.npy", [600]), (" [a.npy, b.npy]", [480, 120])])
def test_a_single_stage_takes_one_path_or_a_list(build, paths, counts):
    text = CONFIG.split("- name: annealing")[0].replace(MAP, paths).replace("steps: 30", "steps: 20")
    assert np.bincount(build(text, stage=None).dataset_index).tolist() == counts


def test_overrides_win_and_need_not_be_in_the_file(build):
    ds = build(CONFIG.replace("parallelism: {dp: 2}", ""), num_samples=10, dataset_weights=[0, 1])
    assert ds.dataset_index.tolist() == [1] * 10


def test_the_token_size_in_a_config_serves_raw_files(build):
    np.arange(70_000, 70_005, dtype="<u4").tofile("raw_input_ids.npy")
    ds = build(CONFIG.replace(MAP, " raw\n      token_size_in_bytes: 4"))
    assert ds[0]["input_ids"].tolist() == list(range(70_000, 70_005))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_gives_the_same_blend(build, encoding):
    assert tokens(build(CONFIG.replace("\n", "\r\n"), encoding=encoding)) == tokens(build())


@pytest.mark.parametrize("stage", [None, "final", 2])
def test_an_unclear_stage_lists_the_stages(build, stage):
    with pytest.raises(ValueError, match=r"run\.yaml: .*'general', 'annealing'"):
        build(stage=stage)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("b.npy: 0.2", "a.npy: 0.2", "line 15 repeats the key 'a.npy'"),
        ("0.2", "-0.2", "weight of b.npy is -0.2"),
        ("0.2", "0,2", "weight of b.npy is '0,2'"),
        (MAP, " [{a.npy: 1}]", "no dashes"),
        ("dataset_path", "hf_dataset_or_datasets", "dataset_folder or dataset_path"),
        ("dp: 2", "tp: 2", "parallelism.dp .* is missing"),
        ("steps: 30", "steps: many", "train_steps .* is 'many'"),
        ("step: 1\n", "step: 2\n", "one must start at 1"),
        ("  train_steps", "\ttrain_steps", "not valid YAML.*line 4"),
        ("{dp: 2}", "[" * 600, "nested too deeply"),
        ("{dp: 2}", "#" * 2**20, "larger than 1 MiB"),
        (CONFIG, "", "data_stages must be a list"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_config_is_named_with_the_cause(build, old, new, message):
    with pytest.raises(ValueError, match=rf"run\.yaml: .*{message}"):
        build(CONFIG.replace(old, new))
