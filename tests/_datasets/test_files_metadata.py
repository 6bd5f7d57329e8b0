import pickle

import pyarrow.parquet as pq
import pytest
import torch
from pyarrow import fs

import ray_torchsource as rts
from tests._datasets.media import video
from tests._datasets.test_images import FILES, write

PHOTO = FILES["plain.JPG"]


def columns(files):
    return {s["path"]: {name: s[name] for name in s if name not in ("data", "image", "path")} for s in files}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.csv", "file_name,id,n\na/é.txt,007,1\nb.txt,NA,2\n".encode()),
        ("metadata.csv", "\ufeffid;File Name;n\r\nNA;.\\B.TXT;2\r\n\r\n007; a\\e\u0301.txt ;1\r\n".encode()),
        (
            "Metadata.CSV",
            "file_name,id,n\na/é.txt,007,1\nb.txt,NA,2\nb.txt,NA,2\ngone,x,3\n".encode(),
        ),
        (
            "metadata.jsonl",
            b'{"file_name":"b.txt","id":"NA","n":2}\n{"file_name":"a/\\u00e9.txt","id":"007","n":1}',
        ),
    ],
)
@pytest.mark.parametrize("pattern", ["", "**/*.txt"])
def test_a_table_adds_its_columns_however_it_was_saved(name, content, pattern, tmp_path):
    write(tmp_path, {"a/é.txt": b"", "b.txt": b"", name: content})
    files = pickle.loads(pickle.dumps(rts.Files(tmp_path / pattern)))
    assert columns(files) == {"a/é.txt": {"id": "007", "n": 1}, "b.txt": {"id": "NA", "n": 2}}
    assert files[-1]["n"] == 2


@pytest.mark.parametrize("source", [".", "*/*.txt", ["a", "b/*.txt"]])
def test_each_folder_may_have_its_own_and_a_file_without_a_row_gets_none(
    source, tmp_path, monkeypatch, caplog
):
    monkeypatch.chdir(tmp_path)
    tables = {
        "a/metadata.csv": b"file_name,id,score\n1.txt,7,1\n",
        "b/metadata.jsonl": b'{"file_name": "1.txt", "id": "x", "score": 0.5, "boxes": [{"x": 1}, {"y": 2}]}',
    }
    write(tmp_path, tables | dict.fromkeys(["a/1.txt", "b/1.txt", "b/2.txt"], b""))
    assert columns(rts.Files(source)) == {
        "a/1.txt": {"id": "7", "score": 1.0, "boxes": None},
        "b/1.txt": {"id": "x", "score": 0.5, "boxes": [{"x": 1}, {"y": 2}]},
        "b/2.txt": {"id": None, "score": None, "boxes": None},
    }
    assert "b/2.txt have no row" in caplog.text


def test_a_row_for_one_file_is_not_given_to_its_namesake_in_other_letters(tmp_path):
    write(tmp_path, {"a": b"", "A": b"", "metadata.csv": b"file_name,n\na,1\n"})
    assert columns(rts.Files(tmp_path)) == {"a": {"n": 1}, "A": {"n": None}}


def test_a_label_column_replaces_the_folders_and_other_taken_names_get_a_prefix(tmp_path):
    table = b"file_name,label,path,seconds\nclips/a.mp4,cat,old,9\n"
    videos = rts.VideoFolder(write(tmp_path, {"clips/a.mp4": video(times=[0]), "metadata.csv": table}))
    assert columns(videos._expand(videos[0])) == {
        "clips/a.mp4": {"seconds": 0.0, "label": "cat", "metadata_path": "old", "metadata_seconds": 9}
    }
    assert videos.classes == []


@pytest.mark.parametrize("content", [b"", b"name,n\na.jpg,1\n", b'LJ1|"Half a quote|x\nLJ2|a, b|c\n'])
def test_another_programs_table_is_left_out(content, tmp_path, caplog):
    write(tmp_path, {"a.jpg": PHOTO, "metadata.csv": content})
    assert columns(rts.ImageFolder(tmp_path)) == {"a.jpg": {}}
    assert "no column called file_name" in caplog.text
    assert rts.Files(tmp_path / "metadata.csv")[0]["data"] == content


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"file_name,n\na,1\na,2\n", "a has two different rows in"),
        (b'file_name,n\na,1\nb,"2\n', "metadata.csv"),
        ("file_name,n\na,1\n".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_faulty_table_is_named(content, words, tmp_path):
    with pytest.raises(ValueError, match=words):
        rts.Files(write(tmp_path, {"a": b"", "metadata.csv": content}))


def test_a_job_stores_the_columns_and_scores_again_only_the_file_whose_row_changed(s3, tmp_path):
    filesystem, path = fs.FileSystem.from_uri(uri := s3.uri("described"))

    def put(name, content):
        with filesystem.open_output_stream(f"{path}/{name}") as file:
            file.write(content)

    def run(table):
        put("metadata.csv", table)
        return rts.predict(
            torch.nn.Flatten(), rts.ImageFolder(uri, crop=2), tmp_path, engine="local"
        ).new_rows

    for name in "abc":
        put(f"cats/{name}.jpg", PHOTO)
    assert run(b"file_name,text,n\ncats/a.jpg,one,1\ncats/b.jpg,two,2\n") == 3
    assert run(b"n,file_name,text\n2,cats/b.jpg,second\n1,cats/a.jpg,one\n") == 1
    assert pq.read_table(tmp_path, columns=["key", "label", "text", "n"]).sort_by("key").to_pylist() == [
        {"key": "cats/a.jpg", "label": 0, "text": "one", "n": 1},
        {"key": "cats/b.jpg", "label": 0, "text": "second", "n": 2},
        {"key": "cats/c.jpg", "label": 0, "text": None, "n": None},
    ]
