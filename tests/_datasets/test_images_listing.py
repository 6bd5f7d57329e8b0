"""Which files and classes ImageFolder finds, beside odd names and the output of jobs."""

import os
import pickle
from urllib.parse import unquote_to_bytes

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from pyarrow import fs
from torchvision import datasets

import ray_torchsource as rts
from ray_torchsource._datasets.keyed import file_hashes, keyed_of


def write(root, names):
    """Makes a folder for each name that ends in a slash, and else a PNG whose shade is its position."""
    for shade, name in enumerate(names):
        name = os.fsdecode(name)
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith("/"):
            path.mkdir(exist_ok=True)
        else:
            Image.new("L", (2, 2), shade).save(path, "PNG")
    return root


def labels(photos):
    return {sample["path"]: sample["label"] for sample in photos}


def shades(photos):
    return {sample["path"]: sample["image"][0, 0, 0].item() for sample in photos}


@pytest.mark.parametrize("pattern", ["", "*/*.png", "**/*.png"])
def test_names_that_are_not_utf8_are_read_under_keys_of_their_own(tmp_path, pattern):
    keys = {
        b"a/caf\xe9.png": "./a/caf%E9.png",
        b"a/caf\xe8.png": "./a/caf%E8.png",
        b"a/caf%E9.png": "a/caf%E9.png",
        b"a/\xe9%E9.png": "./a/%E9%25E9.png",
        b"a/\xe9\xe9.png": "./a/%E9%E9.png",
        "a/café.png".encode(): "a/café.png",
        b"\xe9t\xe9/1.png": "./%E9t%E9/1.png",
    }
    write(tmp_path, [*keys, b"a/r\xe9sum\xe9.txt", b"r\xe9sum\xe9.txt"])
    photos = pickle.loads(pickle.dumps(rts.ImageFolder(tmp_path / pattern)))
    assert shades(photos) == {key: shade for shade, key in enumerate(keys.values())}
    assert photos.classes == ["a", "./%E9t%E9"]

    expected = datasets.ImageFolder(tmp_path).samples
    in_order = [keys[os.fsencode(os.path.relpath(path, tmp_path))] for path, _ in expected]
    keyed = keyed_of(photos)
    assert keyed.keys(np.arange(7)).to_pylist() == [sample["path"] for sample in photos] == in_order
    states = [(os.stat(path).st_size, os.stat(path).st_mtime_ns, label) for path, label in expected]
    assert keyed.stamps(np.arange(7)).tolist() == file_hashes(states).tolist()


def test_a_key_leads_back_to_its_file_and_ignores_its_neighbours(tmp_path):
    key = rts.ImageFolder(write(tmp_path, [b"caf\xe9.png"]))[0]["path"]
    assert os.path.exists(os.path.join(os.fsencode(tmp_path), unquote_to_bytes(key)))
    assert shades(rts.ImageFolder(write(tmp_path, ["b.png", "caf%E9.png"])))[key] == 0


def test_a_root_that_is_not_utf8_is_read_and_its_errors_are_valid_text(tmp_path):
    root = write(tmp_path / os.fsdecode(b"\xe9"), ["a/1.png"])
    (root / os.fsdecode(b"a/\xe8.png")).touch()
    photos = rts.ImageFolder(root)
    assert photos[0]["path"] == "a/1.png"
    with pytest.raises(OSError) as caught:
        photos[1]
    assert rb"\xe9/a/\xe8.png could not be decoded" in str(caught.value).encode()


def test_a_note_whose_name_is_not_utf8_does_not_stop_parquet(tmp_path):
    pq.write_table(pa.table({"x": [1, 2]}), tmp_path / "part.parquet")
    write(tmp_path, [b"r\xe9sum\xe9.txt"])
    assert [row["x"] for row in rts.ParquetDataset(tmp_path)] == [1, 2]


OUTPUTS = {
    "finished": ["b/.job.parquet", "b/part-0.parquet", "b/_SUCCESS"],
    "locked": ["b/.lock"],
    "starting": ["b/.lock-12ab", "b/.staged-34cd"],
    "nested": ["b/run1/.job.parquet", "b/run1/part-0.parquet"],
    "nested and starting": ["b/2024/run1/.lock"],
    "nested beside other things": ["b/run1/.job.parquet", "b/run1.log", "b/run2/", "b/.DS_Store"],
    "inside a class": ["a/scores/.job.parquet"],
    "with a plot": ["b/.job.parquet", "b/plot.png"],
    "nested with a plot": ["b/run1/.job.parquet", "b/run1/plots/1.png"],
}


@pytest.mark.parametrize("pattern", ["", "*/*.png", "**/*.png", "[ad]/1.png"])
@pytest.mark.parametrize("output", OUTPUTS)
def test_a_jobs_output_is_no_class_but_an_empty_folder_is(tmp_path, output, pattern):
    write(tmp_path, ["a/1.png", "c/", "d/1.png", *OUTPUTS[output]])
    photos = rts.ImageFolder(tmp_path / pattern)
    assert photos.classes == ["a", "c", "d"]
    assert labels(photos) == {"a/1.png": 0, "d/1.png": 2}


@pytest.mark.parametrize(
    "names", [["b/.gitkeep"], ["b/deeper/"], ["b/.lock", "b/notes.txt"], ["b/x/2.png", "b/out/.job.parquet"]]
)
def test_any_other_folder_keeps_its_label_though_it_gives_no_sample(tmp_path, names):
    write(tmp_path, ["a/1.png", "c/1.png", *names])
    assert labels(rts.ImageFolder(tmp_path / "*/1.png")) == {"a/1.png": 0, "c/1.png": 2}


def test_images_in_a_jobs_output_are_left_out_with_a_warning_unless_it_is_the_root(tmp_path, caplog):
    write(tmp_path, ["outdoor/1.png", "out/.job.parquet", "out/plot.png"])
    assert labels(rts.ImageFolder(tmp_path)) == {"outdoor/1.png": 0}
    assert "out/plot.png are left out" in caplog.text
    assert list(shades(rts.ImageFolder(tmp_path / "out"))) == ["plot.png"]


def test_a_jobs_output_is_no_class_on_s3(s3, tmp_path):
    names = ["a/1.png", "b/run1/.job.parquet", "c/.lock-12ab", "d/é.png"]
    write(tmp_path, names)
    uri = s3.uri("images-beside-output")
    filesystem, path = fs.FileSystem.from_uri(uri)
    for name in names:
        with filesystem.open_output_stream(f"{path}/{name}") as file:
            file.write((tmp_path / name).read_bytes())
    assert labels(rts.ImageFolder(uri)) == {"a/1.png": 0, "d/é.png": 1}
