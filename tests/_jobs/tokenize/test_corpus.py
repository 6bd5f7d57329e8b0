import csv
import json
import lzma
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_torchsource._jobs.tokenize import formats
from ray_torchsource._jobs.tokenize.corpus import Corpus

TEXTS = ["007", 'Café; "crème", thé', "NA"]
JSONL = "".join(json.dumps({"id": i, "text": t}, ensure_ascii=False) + "\n" for i, t in enumerate(TEXTS))
CSV = 'id,text\n0,007\n1,"Café; ""crème"", thé"\n2,NA\n'
CLEAN = {"a.jsonl": JSONL, "a.csv": CSV, "a.txt": "\n".join(TEXTS) + "\n"}


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name, content=None, **options):
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [document.decode() for document in Corpus([name], **options)]


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize(
    "save",
    [
        str,
        str.rstrip,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n" + text.replace("\n", "\n\n  \n"),
    ],
    ids=["clean", "no last newline", "windows", "old mac", "blank lines"],
)
def test_files_as_people_save_them_give_the_same_documents(name, save):
    assert read(name, save(CLEAN[name])) == read(name.upper(), save(CLEAN[name])) == TEXTS


@pytest.mark.parametrize(
    "content",
    [
        'id;text\n0;007\n1;"Café; ""crème"", thé"\n2;NA\n',
        'text\tid\n007\t0\nCafé; "crème", thé\t1\nNA\t2\n',
        'sep=;\nid;text\n0;007\n1;"Café; ""crème"", thé"\n2;NA\n',
        "Reviews, 2024\n\n" + CSV,
        CSV.replace("id,text", "ID, Text "),
        CSV.replace("\n2", "\n,\n5,\n2"),
        CSV.replace("\n", ",,\n"),
        'id, "text"\n0, 007\n1, "Café; ""crème"", thé"\n2, NA\n',
        CSV.replace("\n2", "\n\ufeffid,text\n2"),
    ],
    ids=["semicolons", "tabs", "sep", "title", "case", "empty cells", "wider", "spaced", "joined"],
)
def test_spreadsheets_give_the_same_documents(content):
    assert read("a.csv", content) == TEXTS


documents = st.text(st.characters(codec="utf-8", exclude_characters="\r\ufeff"), min_size=1).filter(str.strip)


@given(st.lists(documents, max_size=5), st.sampled_from(",;\t|"))
def test_any_text_survives_the_standard_writers(texts, separator):
    with open("a.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("id", "text"), *enumerate(texts)])
    assert read("a.csv") == read("a.jsonl", "\n".join(json.dumps({"text": t}) for t in texts)) == texts


@pytest.mark.parametrize("codec", ["gz", "bz2", "zst", "lz4", "xz"])
def test_compressed_files_are_read_and_truncated_ones_refused(codec):
    name = f"a.jsonl.{codec}"
    if codec == "xz":
        Path(name).write_bytes(lzma.compress(JSONL.encode()))
    else:
        with pa.output_stream(name) as file:
            file.write(JSONL.encode())
    whole = Path(name).read_bytes()
    assert read(name) == TEXTS
    assert read(name, whole + whole) == TEXTS * 2
    with pytest.raises(ValueError, match=f"{name}: it is truncated"):
        read(name, whole[:-9])


def test_parquet_is_read_and_its_nulls_are_counted():
    pq.write_table(pa.table({"id": range(5), "body": [None, *TEXTS, ""]}), "a.parquet", row_group_size=2)
    corpus = Corpus(["a.parquet"], column="body")
    assert ([d.decode() for d in corpus], corpus.empty, corpus.fraction_read) == (TEXTS, 2, 1)
    with pytest.raises(ValueError, match=r"a\.parquet: it has no column 'text', only 'id', 'body'"):
        read("a.parquet")
    os.truncate("a.parquet", 100)
    with pytest.raises(ValueError, match=r"a\.parquet: it is truncated"):
        read("a.parquet")


def test_an_empty_file_among_others_is_pointed_out(caplog):
    Path("failed.jsonl").touch()
    assert read("a.jsonl", JSONL) == read(".") == TEXTS
    assert caplog.messages == ["failed.jsonl holds no text."]


def test_a_text_file_can_be_one_document():
    assert read("a.txt", "one\r\n\r\ntwo\r\n", whole_text=True) == ["one\n\ntwo\n"]


def test_a_folder_is_read_in_order_without_hidden_files_or_our_own():
    Path("in[1]/a").mkdir(parents=True)
    for name in ["b.txt", "a/z.txt", ".hidden.txt", "README.md", "p.tokenize.json"]:
        Path("in[1]", name).write_text(name)
    assert read("in[1]") == read("*/**") == ["a/z.txt", "b.txt"]


def test_hugging_face_datasets_are_read_by_split(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    train, test = (datasets.Dataset.from_dict({"text": texts}) for texts in (TEXTS, ["held out"]))
    datasets.DatasetDict(train=train, test=test).save_to_disk("saved")
    test.save_to_disk("single")
    train.to_parquet("repo/data/train-00000-of-00001.parquet")
    test.to_parquet("repo/data/test-00000-of-00001.parquet")
    assert read("saved") == read("repo", split="train") == TEXTS
    assert read("saved", split="test") == read("repo", split="test") == read("single") == ["held out"]
    for name in ("saved", "repo"):
        with pytest.raises(ValueError, match=f"{name}: .*split .dev.*test"):
            read(name, split="dev")
    with pytest.raises(ValueError, match="saved: it has no column 'body', only 'text'"):
        read("saved", column="body")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '{"body": "x"}', "line 4 has no column 'text', only 'body'"),
        ("a.jsonl", JSONL[:-5], "line 3 is not valid JSON"),
        ("a.jsonl", "[" * 100_000, "line 1 is not valid JSON"),
        ("a.json", '[{"text": "x"}]', "line 1 holds a list"),
        ("a.jsonl", '{"text": 5}', "line 1 holds 5 .* not text"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1 .* half of a character"),
        ("a.csv", "id;body\n1;x\n", "no column 'text', only 'id', 'body'"),
        ("a.csv", "text,text\n1,x\n", "2 columns are named 'text'"),
        ("a.csv", CSV + "3,one, two\n", "line 5 has 3 cells, but the header has 2"),
        ("a.csv", CSV + '3,"open\n4,x\n', "line 5 is not valid CSV"),
        ("a.txt", "Café au lait".encode("cp1252"), "not UTF-8.*Caf"),
        ("a.txt", "plain".encode("utf-16"), "not UTF-8"),
        ("a.txt", "plain".encode("utf-16-le"), "not UTF-8"),
        ("a.txt.gz", "plain text", "not what its name says"),
        ("a.xlsx", "x", "unknown ending"),
        ("a.jsonl", None, "does not exist"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_named_with_the_cause(name, content, message):
    with pytest.raises((ValueError, FileNotFoundError), match=f"{name}.*{message}"):
        read(name, content)


@pytest.mark.parametrize(("content", "whole_text"), [("x" * 101, False), ("line\n" * 21, True)])
def test_a_document_over_the_limit_is_refused(monkeypatch, content, whole_text):
    monkeypatch.setattr(formats, "MAX_CHARACTERS", 100)
    with pytest.raises(ValueError, match=r"a\.txt: .*over the limit of 100 characters"):
        read("a.txt", content, whole_text=whole_text)
