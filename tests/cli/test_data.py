from pathlib import Path

import pyarrow.parquet as pq
import pytest
from PIL import Image

import ray_torchsource as rts
from ray_torchsource._core.storage import locate
from tests._datasets import media
from tests._datasets.tar.shards import write_numbered
from tests.cli import factories

LOCAL = "--engine local --num-workers 0"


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


def write(*names):
    for name in names:
        path = Path("in", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        ending = path.suffix.lower()
        if ending in (".jpg", ".png"):
            Image.radial_gradient("L").resize((40, 30)).save(path)
        elif ending in (".wav", ".mp4"):
            path.write_bytes(media.audio(ending[1:], "aac" if ending == ".mp4" else "pcm_s16le"))
        else:
            path.write_text("file_name,n\na.jpg,1\n")


@pytest.mark.parametrize(
    ("names", "arguments", "dataset"),
    [
        (["a.jpg", "_b.PNG", "README", "notes.txt", "metadata.csv"], "in", lambda: rts.ImageFolder("in")),
        (["a.jpg", "b.png"], "in/*.png --resize 8,12", lambda: rts.ImageFolder("in/*.png", resize=(8, 12))),
        (["a.jpg", "b.wav"], "in --resize 9 --crop 8", lambda: rts.ImageFolder("in", resize=9, crop=8)),
        (["a.jpg", "b.wav"], "in --kind audio --no-mono", lambda: rts.AudioFolder("in", mono=False)),
        (["a.wav", "b.mp4"], "in --sample-rate 8000", lambda: rts.AudioFolder("in", sample_rate=8000)),
        (["a.pdf", "b.txt"], "in", lambda: rts.Files("in")),
        (["a.txt", "b.md"], "in", lambda: rts.Files("in")),
        (["a.csv", "b.jpg"], "in --load @lines", lambda: rts.Files("in", factories.lines)),
        (["a.csv", "a.txt", "b.md"], "in", lambda: "in"),
        (["metadata.csv"], "in", lambda: "in"),
    ],
)
def test_files_are_read_as_their_kind_with_its_flags(cli, names, arguments, dataset):
    write(*names)
    cli(f"export {arguments} out {LOCAL}")
    assert pq.read_table("out") == rts.export(dataset(), "expected", engine="local", num_workers=0).to_arrow()


@pytest.mark.parametrize(("flags", "rows"), [("", 3), ("--fps 2", 6), ("--fps all --crop 8", 75)])
def test_a_video_gives_a_row_for_each_frame(cli, flags, rows):
    Path("a.mp4").write_bytes(media.video())
    cli(f"export a.mp4 out {flags} {LOCAL}")
    assert pq.read_table("out")["chunk"].to_pylist() == list(range(rows))


@pytest.mark.parametrize("data", ["in", "in/{00..02}.tar"])
def test_tar_shards_are_read_by_sample(cli, data):
    write_numbered(Path("in"))
    cli(f"export {data} out --transform @number {LOCAL}")
    assert pq.read_table("out")["number"].to_pylist() == list(range(30))


def test_a_store_and_a_url_are_read_as_their_kind_and_a_jobs_folder_among_the_files_is_not(cli, s3, web):
    write("a.jpg")
    web.files["a.jpg"] = Path("in/a.jpg").read_bytes()
    store, path = locate(s3.uri("kinds/a.jpg"))
    with store.open_output_stream(path) as file:
        file.write(web.files["a.jpg"])
    for data in "in", "in", s3.uri("kinds"), web.url("a.jpg") + "?size=2":
        cli(f"export {data} in/out --overwrite {LOCAL}")
        assert [row["image"].shape for row in rts.ParquetDataset("in/out")] == [(3, 30, 40)]


@pytest.mark.parametrize(
    ("names", "arguments", "message"),
    [
        (["a.jpg", "b.jpg", "c.wav"], "in", "(images: 2, such as 'a.jpg'; audio: 1, such as 'c.wav')"),
        (["a.md", "b.md", "logo.png"], "in", "--kind files"),
        (["a.jpg", "labels.csv"], "in", "several kinds"),
        (["a.csv"], "in --resize 8", "--resize is for images or video, but in is read as table"),
        (["a.jpg"], "in --fps 2", "holds no video"),
        (["a.jpg"], "in --resize 640x360", "HEIGHT,WIDTH"),
        (["a.jpg"], "in --fps nan", "above 0"),
        ([], "@Numbers --crop 8", "--crop is for a path"),
    ],
)
def test_an_unclear_kind_or_a_flag_of_another_is_a_wrong_argument(cli, names, arguments, message):
    write(*names)
    assert message in cli(f"export {arguments} out", 2).stderr
    assert not Path("out").exists()
