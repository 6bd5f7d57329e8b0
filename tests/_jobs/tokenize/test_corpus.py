import csv
import json
import lzma
import os
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_torchsource._datasets.tables import json_text
from ray_torchsource._datasets.tables import text as text_files
from ray_torchsource._jobs.tokenize.corpus import Corpus
from tests._datasets.parquet.pickles import KINDS, let_ray_unpickle, pickled_table
from tests._datasets.parquet.test_folders import commit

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


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "cp1252"])
def test_another_encoding_is_read_once_it_is_named(name, encoding):
    with pytest.raises(ValueError, match="--encoding"):
        read(name, CLEAN[name].encode(encoding))
    assert read(name, encoding=encoding) == TEXTS
    with pytest.raises(ValueError, match="--encoding utf-17 is unknown"):
        read(name, encoding="utf-17")


@pytest.mark.parametrize(
    ("content", "as_text", "as_quotes"),
    [
        ('id\ttext\n1\t"a\n2\tb\n3\tc"\n4\td\n', ['"a', "b", 'c"', "d"], ["a\n2\tb\n3\tc", "d"]),
        ('text\n"a\nb"\n', ['"a', 'b"'], ["a\nb"]),
        ('id\ttext\n1\t"Hello"\n', ['"Hello"'], ["Hello"]),
    ],
)
def test_a_tsv_with_two_readings_is_refused_until_a_flag_decides(content, as_text, as_quotes):
    with pytest.raises(ValueError, match=r"line.? 2.*--quoting none.*--quoting csv"):
        read("a.tsv", content)
    assert (read("a.tsv", quoting="none"), read("a.tsv", quoting="csv")) == (as_text, as_quotes)


def test_a_title_may_stand_above_a_single_column():
    assert read("a.csv", "Reviews of 2024\n\ntext\none\n") == ["one"]


def test_a_tsv_of_one_column_may_hold_commas():
    assert read("a.tsv", "text\none, two\na;b|c\n") == ["one, two", "a;b|c"]


@given(st.lists(documents, max_size=5), st.sampled_from([None, 1]), st.integers(2, 9))
def test_a_json_array_is_read_wherever_its_chunks_end(texts, indent, chunk):
    rows = [{"id": 1.5, "text": text} for text in texts]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_files, "_START", chunk)
        patch.setattr(json_text, "_CHUNK", chunk)
        assert read("a.json", json.dumps(rows, indent=indent)) == read("a.json", json.dumps(texts)) == texts
        assert read("a.json", "\n".join(json.dumps(row, indent=1) for row in rows)) == texts


def test_a_json_array_may_be_longer_than_a_line_may(monkeypatch):
    monkeypatch.setattr(text_files, "MAX_CHARACTERS", 100)
    assert read("a.json", json.dumps([{"text": "x"}] * 9000)) == ["x"] * 9000
    with pytest.raises(ValueError, match="over the limit of 100 characters"):
        read("a.json", json.dumps([{"text": "x" * 9000}]))


def test_half_a_surrogate_pair_becomes_the_replacement_character():
    assert read("a.jsonl", r'{"text": "a\ud83d b \ud83d\ude00\ude00"}') == ["a\ufffd b \U0001f600\ufffd"]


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


@pytest.mark.parametrize(
    ("others", "cause"),
    [
        (["a.py", "sub/b.py"], r"2 in all: .*a\.py, .*sub/b\.py"),
        (["test.txt"], r"several splits, such as train\.txt and test\.txt"),
        (["dev/0.txt"], r"several splits, such as train\.txt and dev/0\.txt"),
        (["_temporary/0/b.txt"], "unfinished"),
    ],
)
def test_a_folder_is_never_read_in_part_or_mixed_and_the_advised_pattern_works(others, cause):
    for name in ["train.txt", *others]:
        Path("in[1]", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in[1]", name).write_text(name)
    with pytest.raises(ValueError, match=cause) as refusal:
        read("in[1]")
    assert read(re.findall("'(.*?)'", str(refusal.value))[0]) == ["train.txt"]


def test_a_delta_table_gives_its_current_text():
    Path("t/_delta_log").mkdir(parents=True)
    for name in ("old", "new"):
        pq.write_table(pa.table({"text": [name]}), f"t/{name}.parquet")
    for name, content in commit(0, {"add": {"path": "new.parquet"}}).items():
        Path("t", name).write_text(content)
    assert read("t") == read("t/*.parquet") == ["new"]


@pytest.mark.parametrize("kind", KINDS)
def test_no_input_runs_a_pickle(tmp_path, monkeypatch, kind):
    let_ray_unpickle(monkeypatch)
    table = pickled_table(kind, tmp_path / "ran")
    for folder in ("parquet", "arrow", "saved"):
        Path(folder).mkdir()
    pq.write_table(table, "parquet/train.parquet")
    for path, new in {"arrow/train.arrow": pa.ipc.new_file, "saved/0.arrow": pa.ipc.new_stream}.items():
        with new(path, table.schema) as writer:
            writer.write(table)
    Path("saved/state.json").write_text('{"_data_files": [{"filename": "0.arrow"}]}')
    for name, split in [("parquet", None), ("parquet", "train"), ("arrow", "train"), ("saved", None)]:
        assert read(name, split=split) == ["safe"]
        with pytest.raises(ValueError, match=r"could run code|is not text"):
            read(name, split=split, column="x")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", CLEAN)
def test_a_split_of_text_files_keeps_texts_that_look_like_nulls_and_numbers(tmp_path, monkeypatch, name):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    Path("repo").mkdir()
    Path("repo", name.replace("a.", "test.")).write_text(CLEAN[name], encoding="utf-8")
    assert read("repo", split="test") == TEXTS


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
        ("a.jsonl", '{"a":' * 100_000, "line 1 is not valid JSON"),
        ("a.json", '[["x"]]', "line 1 holds a list"),
        ("a.json", '[{"text": "x"},\n{"text": "y"', "line 2 is not valid JSON"),
        ("a.json", '[{"text": "x"}\n', "line 2 is not valid JSON"),
        ("a.csv", "id,type,body\n1,text,hello\n", "no column 'text', only 'id', 'type', 'body'"),
        ("a.csv", "id,type,body\n\n1,text,hello\n", "no column 'text', only 'id', 'type', 'body'"),
        ("a.csv", "type,body\n1,text,hello\n", "no column 'text', only 'type', 'body'"),
        ("a.csv", "id,tags\n1,a|text|b\n", "no column 'text', only 'id', 'tags'"),
        ("a.csv", "word\nsome\n\ntext\nhere\n", "no column 'text', only 'word'"),
        ("a.jsonl", '{"text": 5}', "line 1 holds 5 .* not text"),
        ("a.csv", "id;body\n1;x\n", "no column 'text', only 'id', 'body'"),
        ("a.csv", "text,text\n1,x\n", "2 columns are named 'text'"),
        ("a.csv", CSV + "3,one, two\n", "line 5 has 3 cells, but the header has 2"),
        ("a.csv", CSV + '3,"open\n4,x\n', "line 5 is not valid CSV"),
        ("a.txt", "Café au lait".encode("cp1252"), "not UTF-8.*Caf.*--encoding"),
        ("a.txt", "plain".encode("utf-16"), "not UTF-8.*--encoding"),
        ("a.txt", "plain".encode("utf-16-le"), "not UTF-8.*--encoding"),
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
    monkeypatch.setattr(text_files, "MAX_CHARACTERS", 100)
    with pytest.raises(ValueError, match=r"a\.txt: .*over the limit of 100 characters"):
        read("a.txt", content, whole_text=whole_text)


@pytest.mark.parametrize(
    ("name", "content", "bad"),
    [
        (
            "a.jsonl",
            b'{"text": "a"}\n{"text": "cut\n[1]\n{"id": 1}\n{"text": 5}\n{"text": "\xff"}\n{"text": "b"}\n',
            5,
        ),
        ("a.csv", b"id,text\n0,a\n1\n2,x,y\n3,b\n", 2),
        ("a.txt", b"a\ncaf\xe9\nb\n", 1),
    ],
)
def test_max_errors_leaves_out_so_many_bad_lines_and_names_each(name, content, bad, caplog):
    Path(name).write_bytes(content)
    corpus = Corpus([name], max_errors=bad)
    assert (list(corpus), corpus.bad, caplog.text.count(f"{name}: line")) == ([b"a", b"b"], bad, bad)
    with pytest.raises(ValueError, match=r"is used up|not UTF-8"):
        list(Corpus([name], max_errors=bad - 1))
