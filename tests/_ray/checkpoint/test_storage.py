"""Checkpoints in folders, on S3 and in pickles."""

import gc
import itertools
import json
import pickle
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from pyarrow import fs
from ray.train import Checkpoint
from torch import nn

from ray_torchsource import BatchMapper, Chain, Preprocessor, SampleError, TorchCheckpoint
from ray_torchsource._ray.checkpoint.files import Folder
from ray_torchsource._ray.checkpoint.layout import MANIFEST, add_preprocessor, read_run_record
from ray_torchsource._ray.checkpoint.preprocessors import StoredPreprocessor
from tests import SAMPLES
from tests._ray.checkpoint import trusted

SAMPLE = SAMPLES / "checkpoint-v1"


def numbered(number):
    """A checkpoint whose weight, batch size and preprocessor's addend all equal `number`."""
    mapper = BatchMapper(lambda batch: {"x": batch["x"] + number}, batch_size=number)
    return TorchCheckpoint.from_state_dict({"weight": torch.tensor([[float(number)]])}, preprocessor=mapper)


def numbers_in(checkpoint):
    preprocessor = checkpoint.get_preprocessor()
    return {
        checkpoint.get_model(nn.Linear(1, 1, bias=False)).weight.item(),
        preprocessor.transform_batch_size,
        preprocessor.transform_batch({"x": np.zeros(1)})["x"].item(),
    }


@pytest.fixture(params=["local", "s3"])
def place(request, tmp_path):
    """A function from a name to a fresh URI."""
    if request.param == "local":
        return lambda name: str(tmp_path / "a #1, 100% é?" / name)
    server = request.getfixturevalue("s3")
    return lambda name: server.uri(f"checkpoints/{tmp_path.name}/{name}")


def test_a_changed_batch_size_is_stored_only_by_to_uri(place):
    checkpoint = trusted(numbered(3).to_uri(place("model")))
    assert numbers_in(checkpoint) == {3}
    assert checkpoint.get_preprocessor() is checkpoint.get_preprocessor()
    checkpoint.get_preprocessor().set_transform_batch_size(16)
    assert numbers_in(trusted(place("model"))) == {3}
    for name in ("model", "copy"):
        assert numbers_in(trusted(checkpoint.to_uri(place(name)))) == {3, 16}


def test_a_save_leaves_no_file_of_the_one_before(place):
    for number in (1, 2):
        numbered(number).to_uri(place("model"))
    assert numbers_in(trusted(place("model"))) == {2}
    assert len(Folder.at(place("model")).sizes()) == 3


@pytest.mark.parametrize("killed", [True, False], ids=["killed", "raised"])
def test_a_save_that_stops_in_any_file_harms_nothing_and_never_loads(place, monkeypatch, killed):
    write = Folder.write
    for stop in range(3):
        kept, fresh = numbered(1).to_uri(place(f"kept{stop}")), place(f"fresh{stop}")
        for uri in (kept, fresh):
            writes = itertools.count()

            def write_half(folder, name, data, writes=writes, stop=stop):
                if next(writes) < stop:
                    return write(folder, name, data)
                write(folder, name, data[: len(data) // 2])
                raise KeyboardInterrupt

            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(Folder, "write", write_half)
                if killed:  # A killed process tidies nothing up.
                    patch.setattr(Folder, "delete", lambda *_: None)
                numbered(2).to_uri(uri)
        assert numbers_in(trusted(kept)) == {1}
        with pytest.raises(
            (ValueError, FileNotFoundError), match="interrupted" if killed else "no checkpoint"
        ):
            trusted(fresh)
    for uri in (kept, fresh):
        assert numbers_in(trusted(numbered(2).to_uri(uri))) == {2}


DAMAGE = {
    "missing": Path.unlink,
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "altered": lambda path: path.write_bytes(b"\xff" + path.read_bytes()[1:]),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("pattern", ["*.pt", "*.pkl", "*.json"])
def test_a_damaged_file_is_named(tmp_path, pattern, damage):
    numbered(1).to_uri(tmp_path)
    (path,) = tmp_path.glob(pattern)
    DAMAGE[damage](path)
    with pytest.raises(ValueError, match=f"is damaged: {path.name}"):
        numbers_in(trusted(tmp_path))
    assert numbers_in(trusted(numbered(1).to_uri(tmp_path))) == {1}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "format version 2.*Upgrade"),
        ({"files": []}, "no valid list of files"),
        ({"files": {"../x": {"bytes": 1, "sha256": None}}}, "outside the folder"),
        ({"model": {"kind": "module", "file": "other"}}, "lacks an entry"),
    ],
)
def test_a_manifest_that_we_cannot_follow_is_refused(tmp_path, change, message):
    numbered(1).to_uri(tmp_path)
    manifest = tmp_path / MANIFEST
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        trusted(tmp_path)


def test_a_wrong_path_says_what_is_there(tmp_path):
    numbered(1).to_uri(tmp_path / "run" / "epoch1")
    with pytest.raises(FileNotFoundError, match="missing or empty"):
        trusted(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match=r"Pass one, such as .*epoch1"):
        trusted(tmp_path / "run")
    for use in (TorchCheckpoint.from_uri, numbered(1).to_uri):
        with pytest.raises(NotADirectoryError, match="is a file"):
            use(tmp_path / "run" / "epoch1" / MANIFEST)


def test_relative_paths_and_file_uris_name_the_same_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint = trusted(numbered(4).to_uri("model/"))
    monkeypatch.chdir(tmp_path.parent)
    assert numbers_in(checkpoint) == numbers_in(trusted((tmp_path / "model").as_uri())) == {4}


def test_the_committed_version_1_sample_opens():
    checkpoint = trusted(SAMPLE)
    chain = checkpoint.get_preprocessor()
    assert checkpoint.get_model(nn.Linear(2, 1, bias=False)).weight.tolist() == [[2, 3]]
    assert (chain.transform_batch_size, chain.concurrency) == (8, (1, 2))
    assert chain.preprocessors[0].transform_batch_size == "block"
    assert chain.transform_batch({"x": np.array([1.0, 5.0])})["x"].tolist() == [-1, 1]


def test_stored_preprocessors_name_no_private_module():
    class Mine(Preprocessor):
        def _transform_numpy(self, batch):
            return batch

    stored = StoredPreprocessor.of(Chain(BatchMapper(len), Mine(transform_batch_size=5, num_cpus=2)))
    assert b"ray_torchsource" in stored.pickled
    assert b"ray_torchsource." not in stored.pickled
    mine = stored.load().preprocessors[1]
    assert (mine.transform_batch_size, mine.num_cpus) == (5, 2)


def test_an_unpicklable_preprocessor_is_named_before_anything_is_written(tmp_path):
    lock = threading.Lock()
    checkpoint = TorchCheckpoint.from_model(nn.ReLU(), preprocessor=BatchMapper(lambda batch: lock))
    with pytest.raises(TypeError, match=r"BatchMapper\(<lambda>.* cannot be pickled"):
        checkpoint.to_uri(tmp_path / "model")
    assert list(tmp_path.iterdir()) == []


def test_a_portable_copy_needs_no_disk_and_its_weights_travel_as_buffers(tmp_path):
    model = nn.Linear(500, 500)
    TorchCheckpoint.from_model(model, preprocessor=BatchMapper(lambda batch: batch)).to_uri(tmp_path / "m")
    checkpoint = trusted(tmp_path / "m")
    checkpoint.get_preprocessor().set_transform_batch_size(16)
    buffers = []
    pickled = pickle.dumps(checkpoint._portable(), protocol=5, buffer_callback=buffers.append)
    shutil.rmtree(tmp_path / "m")
    arrived = pickle.loads(pickled, buffers=buffers)
    assert len(pickled) < 10_000
    assert torch.equal(arrived.get_model().weight, model.weight)
    assert arrived.get_preprocessor().transform_batch_size == 16


def test_a_checkpoint_in_memory_works_as_a_ray_checkpoint(tmp_path):
    checkpoint = numbered(2)
    scratch = Path(checkpoint.path)
    checkpoint.get_preprocessor().set_transform_batch_size(9)
    checkpoint.update_metadata({"epoch": 7})
    copied = TorchCheckpoint.from_directory(checkpoint.to_directory(tmp_path), trust=True)
    for other in (copied, pickle.loads(pickle.dumps(checkpoint))):
        assert (numbers_in(other), other.get_metadata()) == ({2, 9}, {"epoch": 7})
    del checkpoint
    gc.collect()
    assert not scratch.exists()


def test_other_files_are_carried_along_and_never_overwritten(tmp_path):
    for name in ("first", "second"):
        (tmp_path / name / "extra").mkdir(parents=True)
        (tmp_path / name / "extra" / "notes.gz").write_text(name)
        torch.save({"weight": torch.tensor([[6.0]])}, tmp_path / name / "model.pt")
    checkpoint = trusted(tmp_path / "first")
    checkpoint.set_preprocessor(numbered(6).get_preprocessor())
    checkpoint._portable().to_uri(tmp_path / "copy")
    with pytest.raises(FileExistsError, match=r"a different extra/notes\.gz"):
        trusted(tmp_path / "second").to_uri(tmp_path / "copy")
    assert numbers_in(trusted(tmp_path / "copy")) == {6}
    assert (tmp_path / "copy" / "extra" / "notes.gz").read_text() == "first"


def test_a_run_adds_its_preprocessor_only_where_there_is_none(place, tmp_path):
    ours = StoredPreprocessor.of(numbered(5).get_preprocessor())
    (tmp_path / "plain").mkdir()
    torch.save({"weight": torch.tensor([[5.0]])}, tmp_path / "plain" / "model.pt")
    plain = Folder.at(place("plain"))
    plain.filesystem.create_dir(plain.path)
    fs.copy_files(str(tmp_path / "plain"), plain.path, destination_filesystem=plain.filesystem)
    TorchCheckpoint.from_state_dict({"weight": torch.tensor([[5.0]])}).to_uri(place("bare"))
    numbered(8).to_uri(place("own"))
    for name in ("plain", "bare", "own", "pruned"):
        add_preprocessor(Folder.at(place(name)), ours)
    found = [numbers_in(trusted(place(name))) for name in ("plain", "bare", "own")]
    assert found == [{5}, {5}, {8}]
    assert Folder.at(place("pruned")).sizes() == {}
    assert isinstance(trusted(place("own")), Checkpoint)


def test_version_1_opens_with_subclasses_and_code_that_names_our_functions():
    """A script defined its classes, so they are pickled whole, with the modules of the names they use."""
    checkpoint = trusted(SAMPLES / "checkpoint-v1-subclasses")
    pipeline, model = checkpoint.get_preprocessor(), checkpoint.get_model()
    shift, doubler, _ = pipeline.preprocessors
    assert [type(p).__base__ for p in (pipeline, shift, doubler)] == [Chain, Preprocessor, BatchMapper]
    assert (shift.transform_batch_size, doubler.transform_batch_size, pipeline.num_cpus) == (3, 5, 1)
    assert pipeline.transform_batch({"x": np.array([0, 1])})["x"].tolist() == [4, 8]
    assert model.score(np.ones(1, "float32"))["predictions"].tolist() == [10]
    with pytest.raises(SampleError, match="no x"):
        doubler.fn({})


def test_a_checkpoint_whose_run_died_before_it_added_the_preprocessor_says_so(tmp_path):
    folder = shutil.copytree(SAMPLES / "run-record-v1", tmp_path / "run")
    torch.save({"weight": torch.ones(1, 1)}, folder / "model")
    assert read_run_record(Folder.at(folder))["datasets"] == {"train": {"epoch": 1, "seeds": [7]}}
    checkpoint = trusted(folder)
    assert checkpoint.get_model(torch.nn.Linear(1, 1, bias=False)).weight.item() == 1
    for use in checkpoint.get_preprocessor, lambda: checkpoint.to_uri(tmp_path / "copy"):
        with pytest.raises(ValueError, match="lacks its run's preprocessor"):
            use()
