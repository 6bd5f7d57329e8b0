"""No code runs from data, and nothing leaks into a copy or a message."""

import json
import pickle
from pathlib import Path

import pyarrow as pa
import pytest
import torch
from pyarrow import fs
from ray.data.extensions import ArrowPythonObjectType
from torch import nn

import ray_torchsource as rts
from ray_torchsource._core.storage import locate, redact
from ray_torchsource._ray.blocks.exporting import to_batch
from ray_torchsource._ray.blocks.ray_types import NestedType
from ray_torchsource._ray.checkpoint.files import Folder
from ray_torchsource._ray.checkpoint.layout import add_preprocessor
from ray_torchsource._ray.checkpoint.preprocessors import StoredPreprocessor


class Touches:
    """Leaves a file behind when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __call__(self, *batch):
        return batch[0] if batch else nn.ReLU()

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("part", ["whole model", "function", "preprocessor"])
def test_nothing_is_unpickled_without_trust(cluster, tmp_path, part):
    touches, model = Touches(tmp_path / "ran"), nn.Linear(1, 1)
    if part == "preprocessor":
        saved = rts.TorchCheckpoint.from_state_dict(model.state_dict(), preprocessor=rts.BatchMapper(touches))
    else:
        model.extra = touches
        saved = rts.TorchCheckpoint.from_model(model if part == "whole model" else touches)
    opened = rts.TorchCheckpoint.from_uri(saved.to_uri(tmp_path / "model"))
    copied = rts.TorchCheckpoint(opened.to_uri(tmp_path / "copy"))
    for checkpoint in opened, pickle.loads(pickle.dumps(copied)):
        with pytest.raises(ValueError, match=f"{part}.*trust=True"):
            rts.TorchPredictor.from_checkpoint(checkpoint, nn.Linear(1, 1))
        with pytest.raises(ValueError, match=f"{part}.*trust=True"):
            rts.BatchPredictor(checkpoint, model=nn.Linear(1, 1)).predict(cluster.data.range(1))
    assert not (tmp_path / "ran").exists()


def test_a_strangers_weights_need_no_trust_beside_a_preprocessor_of_ones_own(tmp_path):
    weights = {"weight": torch.ones(1, 1)}
    stored = rts.TorchCheckpoint.from_state_dict(
        weights, preprocessor=rts.BatchMapper(Touches(tmp_path / "ran"))
    )
    checkpoint = rts.TorchCheckpoint.from_uri(stored.to_uri(tmp_path / "model"))
    checkpoint.set_preprocessor(rts.BatchMapper(lambda batch: {"x": batch["x"] * 2}))
    predictor = rts.TorchPredictor.from_checkpoint(checkpoint._portable(), nn.Linear(1, 1, bias=False))
    assert predictor.predict({"x": torch.ones(2, 1)})["predictions"].tolist() == [[2], [2]]
    assert not (tmp_path / "ran").exists()


def test_our_nested_type_hides_no_pickle(tmp_path):
    cells = pa.array([pickle.dumps(Touches(tmp_path / "ran"))], pa.large_binary())
    storage = pa.StructArray.from_arrays([ArrowPythonObjectType().wrap_array(cells)], ["inner"])
    column = NestedType(storage.type).wrap_array(storage)
    for convert in column.to_pylist, column[0].as_py, lambda: to_batch(pa.table({"x": column}), "numpy"):
        with pytest.raises(ValueError, match="could run code"):
            convert()
    assert not (tmp_path / "ran").exists()


def test_a_copy_leaves_out_what_links_outside_the_folder(tmp_path):
    (private := tmp_path / "private").mkdir()
    (private / "keys.json").write_text(json.dumps({"secret": 1}))
    (folder := tmp_path / "model").mkdir()
    torch.save({}, folder / "model.pt")
    (folder / "latest.pt").symlink_to("model.pt")
    (folder / "folder").symlink_to(private)
    for name in "notes.txt", ".metadata.json":
        (folder / name).symlink_to(private / "keys.json")
    rts.TorchCheckpoint.from_uri(folder).to_uri(tmp_path / "copy")
    assert {path.name for path in (tmp_path / "copy").iterdir()} == {
        "model.pt",
        "latest.pt",
        "torchsource.json",
    }


@pytest.mark.parametrize(
    "uri",
    [
        "s3://key:hunter2@bucket/x?region=us-east-1&unknown=1",
        "s3://key:hunter2/abc@bucket/x?region=us-east-1",
        "s3://key:12/hunter2@bucket/x?region=us-east-1",
        "nowhere://key:hunter2@bucket/x",
        "nowhere://bucket/x?secret_key=hunter2",
    ],
)
def test_a_uri_that_cannot_be_opened_shows_no_secret(uri):
    with pytest.raises(ValueError, match="cannot be opened") as caught:
        locate(uri)
    assert "hunter2" not in f"{caught.value} {caught.value.__context__} {redact(uri)}"


def test_a_store_that_cannot_rename_keeps_a_whole_checkpoint(tmp_path):
    from fsspec.implementations.local import LocalFileSystem

    class WithoutRename(fs.FSSpecHandler):
        def move(self, source, target):
            raise NotImplementedError("This store cannot rename.")

    store = fs.PyFileSystem(WithoutRename(LocalFileSystem()))
    torch.save({"weight": torch.ones(1, 1)}, tmp_path / "model.pt")
    add_preprocessor(Folder.at(tmp_path, store), StoredPreprocessor.of(rts.BatchMapper(len, batch_size=3)))
    checkpoint = rts.TorchCheckpoint(tmp_path, store, trust=True)
    assert checkpoint.get_model(nn.Linear(1, 1, bias=False)).weight.item() == 1
    assert checkpoint.get_preprocessor().transform_batch_size == 3
    assert not list(tmp_path.glob("*.draft"))
