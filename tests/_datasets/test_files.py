"""`Files`, and the listing and fetching that all datasets of files share."""

import base64
import gzip
import json
import os
import pickle
import time
import traceback
from urllib.parse import parse_qsl

import pytest
from pyarrow import fs
from torch.utils.data import DataLoader

import ray_torchsource as rts
from ray_torchsource._datasets.files import web as client
from ray_torchsource._datasets.files.keys import without_credentials
from ray_torchsource._datasets.files.layout import FileKind
from ray_torchsource._datasets.files.listing import list_files
from ray_torchsource._store.identity import of_dataset
from tests._datasets.test_images import write


def contents(files):
    return [(sample["path"], sample["data"]) for sample in files]


def test_a_folder_gives_each_files_bytes_or_what_load_makes_of_it(tmp_path):
    write(tmp_path, {"b/1.json": b'{"n": 1}', "a.json": b"[2]", ".hidden": b"", "out/.job.parquet": b""})
    assert list(rts.Files(tmp_path)) == [
        {"data": b"[2]", "path": "a.json"},
        {"data": b'{"n": 1}', "path": "b/1.json"},
    ]
    assert list(rts.Files(tmp_path, json.load)) == [
        {"data": [2], "path": "a.json"},
        {"n": 1, "path": "b/1.json"},
    ]
    with pytest.raises(ValueError, match="Rename it"):
        rts.Files(tmp_path, lambda file: {"path": 1})[0]


def test_a_list_keeps_its_order_and_its_paths_as_they_are_written(tmp_path, monkeypatch):
    write(
        tmp_path, {"z": b"z", "a/1.txt": b"1", "a/2.bin": b"2", "b/[3].txt": b"3", os.fsdecode(b"\xe9"): b"e"}
    )
    monkeypatch.chdir(tmp_path)
    files = rts.Files(["./z", tmp_path / "z", "b/[3].txt", "a/", "*/*.bin", os.fsdecode(b"\xe9"), "gone"])
    monkeypatch.chdir("/")
    assert contents(files[index] for index in range(7)) == [
        ("z", b"z"),
        (f"{tmp_path}/z", b"z"),
        ("b/[3].txt", b"3"),
        ("a/1.txt", b"1"),
        ("a/2.bin", b"2"),
        ("a/2.bin", b"2"),
        ("./%E9", b"e"),
    ]
    with pytest.raises(FileNotFoundError, match="gone"):
        files[7]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ([], "list is empty"),
        (["a", None], "Item 1 of the list is a NoneType"),
        (["\n"], "is empty"),
        (3, "a int"),
    ],
)
def test_a_mistaken_source_is_named(source, words):
    with pytest.raises((TypeError, ValueError), match=words):
        rts.Files(source)


def test_every_kind_of_place_is_read_whole_and_in_ranges_in_forked_workers(s3, web, tmp_path):
    content = bytes(range(256))
    filesystem, folder = fs.FileSystem.from_uri(s3.uri("listed"))
    with filesystem.open_output_stream(f"{folder}/a #1") as file:
        file.write(content)
    web.files["a"] = content
    uri = s3.uri("listed/NAME").replace("NAME", "a #1")
    places = [write(tmp_path, {"a": content}) / "a", uri, web.url("a"), s3.uri("listed")]

    listed = pickle.loads(pickle.dumps(list_files(places, FileKind("file"))))
    assert [file.key for file in listed] == [
        str(places[0]),
        f"s3://{folder}/a #1",
        places[2],
        f"s3://{folder}/a #1",
    ]
    assert listed.sizes.tolist() == [256, 256, -1, 256]
    for file in listed:
        assert (file.read_range(3, 2), file.read_range(254, 9)) == (b"\3\4", b"\xfe\xff")
        with file.open() as opened:
            opened.seek(-6, os.SEEK_END)
            assert (opened.read(2), opened.tell(), opened.read()) == (content[250:252], 252, content[252:])

    files = rts.Files(places * 4)
    files.__getitems__(range(4))  # The workers inherit open connections.
    assert [data for batch in DataLoader(files, 4, num_workers=2) for data in batch["data"]] == [content] * 16


def cut_off(handler):
    handler.answer(200, b"half", {"Content-Length": 8})
    handler.close_connection = True


def trickle(start):
    def answer(handler):
        handler.wfile.write(start)
        for _ in range(1000):
            handler.wfile.write(b"x")
            time.sleep(0.01)

    return answer


def unstated_size(handler):
    handler.answer(200, bytes(5000), {"Content-Length": None})
    handler.close_connection = True


FAILURES = {
    "missing": (None, "404 Not Found", 1),
    "busy": (lambda handler: handler.answer(503), "503 Service Unavailable, in the last of 3 tries", 3),
    "cut off": (cut_off, "cut off", 3),
    "silent": (lambda handler: time.sleep(1), "timed out", 3),
    "slow headers": (trickle(b"HTTP/1.1 200 OK\r\nName: "), "timed out", 3),
    "slow body": (trickle(b"HTTP/1.1 200 OK\r\nContent-Length: 1000\r\n\r\n"), "timed out", 3),
    "large": (bytes(5000), "past the limit of 2,000 bytes", 1),
    "large and unstated": (unstated_size, "past the limit", 1),
    "large when unpacked": (
        lambda handler: handler.answer(200, gzip.compress(bytes(5000)), {"Content-Encoding": "gzip"}),
        "past the limit",
        1,
    ),
    "endless redirects": (
        lambda handler: handler.answer(302, b"", {"Location": handler.path}),
        "redirects",
        33,
    ),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_a_url_that_fails_is_named_without_its_credentials(failure, web, monkeypatch):
    web.files["a"], words, requests = FAILURES[failure]
    monkeypatch.setattr(client, "MOST_BYTES", 2000)
    if words == "timed out":
        monkeypatch.setattr(client, "SILENT_SECONDS", 0.05 if failure == "silent" else 30)
        monkeypatch.setattr(client, "WHOLE_SECONDS", 0.05)
    files = rts.Files([web.url("a?token=hunter2").replace("://", "://me:hunter2@")])
    with pytest.raises(OSError, match=f"^{web.url('a')} could not be downloaded: .*{words}") as caught:
        files[0]
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    assert words == "timed out" or len(web.requests) == requests


def test_a_url_is_tried_again_and_its_login_follows_no_redirect_to_another_server(web):
    from devtools.web import web_server

    answers = iter(
        [cut_off, lambda handler: handler.answer(429), lambda handler: handler.answer(200, b"whole")]
    )
    web.files["flaky"] = lambda handler: next(answers)(handler)
    web.files["login"] = lambda handler: handler.answer(
        200, handler.headers.get("Authorization", "").encode()
    )
    with web_server() as other:
        other.files = web.files
        web.files["moved"] = lambda handler: handler.answer(302, b"", {"Location": other.url("login")})
        urls = [web.url(name).replace("://", "://me:a%2Fb@") + "\n" for name in ("flaky", "login", "moved")]
        received = [sample["data"] for sample in rts.Files(urls)]
    assert received == [b"whole", b"Basic " + base64.b64encode(b"me:a/b"), b""]


@pytest.mark.parametrize(
    ("uri", "key"),
    [
        ("https://me:pw@h/a@2x.png?w=3&api_key=s&design=4#top", "https://h/a@2x.png?w=3&design=4"),
        ("https://h:80/a?X-Amz-Date=1&X-Amz-Signature=s&versionId=2", "https://h:80/a?versionId=2"),
        ("https://h/a?sv=1&se=2&sig=s", "https://h/a"),
        ("https://h/a?se=2&keyword=k&author=me", "https://h/a?se=2&keyword=k&author=me"),
        ("https://me:p/w@h/a?auth=s", "https://***@h/a"),
        ("s3://id:secret@bucket/a?region=r", "s3://bucket/a"),
        ("abfs://box@account/a?sig=s", "abfs://box@account/a"),
    ],
)
def test_a_key_holds_no_credentials(uri, key):
    assert without_credentials(uri) == key


def test_urls_that_differ_only_in_what_may_be_secret_have_keys_of_their_own(web):
    web.files["get"] = lambda handler: handler.answer(200, handler.path[-1].encode())
    keys, data = zip(*contents(rts.Files([web.url(f"get?key=hunter{n}") for n in (1, 2)])), strict=True)
    assert data == (b"1", b"2") and len(set(keys)) == 2 and "hunter" not in str(keys)


def test_a_job_skips_a_dead_url_follows_a_changed_one_and_stores_no_credentials(web, tmp_path):
    web.files = {str(n): b"%d" % n for n in range(9) if n != 4}

    def run(token):
        files = rts.Files([web.url(f"{n}?token={token}") for n in range(9)])
        return rts.export(files, tmp_path, max_errors=1, engine="local")

    result = run("hunter2")
    assert (result.rows, list(result.failed)) == (8, [web.url("4")])
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.iterdir())
    web.files["7"] = b"other"
    assert run("renewed").new_rows == 1


def test_finding_a_batchs_dead_url_downloads_nothing_twice(web):
    web.files = {"a": b"a", "c": b"c"}
    files = rts.Files([web.url(name) for name in "abc"], lambda file: file.read())
    with pytest.raises(OSError, match="404"):
        files.__getitems__([0, 1, 2])
    assert files[0]["data"] == b"a"
    with pytest.raises(OSError, match="404"):
        files[1]
    assert files[2]["data"] == b"c"
    assert sorted(web.requests) == ["a", "b", "c"]
    web.files["b"] = b"back"
    assert files[1]["data"] == b"back"


def test_load_is_part_of_the_identity(tmp_path):
    def identity(length):
        return of_dataset(rts.Files(write(tmp_path, {"a": b""}), lambda file: file.read(length)))

    assert identity(1).difference(identity(1)) is None
    assert identity(1).difference(identity(2)) == "the dataset's load"


def test_load_may_go_on_reading_after_it_has_returned(tmp_path):
    (sample,) = rts.Files(write(tmp_path, {"a": b"1\n2\n"}), lambda file: map(int, file))
    assert list(sample["data"]) == [1, 2]


def test_a_pattern_finds_folders_on_gcs_that_have_no_placeholder(web):
    names = ["top/a/1.txt", "top/b/c/2.txt", "top/b/3.txt", "top/4.txt"]

    def list_objects(handler):
        query = dict(parse_qsl(handler.path.partition("?")[2]))
        prefix = query.get("prefix", "")
        found = [name for name in names if name.startswith(prefix)]
        if query.get("delimiter"):
            found = [name for name in found if "/" not in name.removeprefix(prefix)]
        items = [{"bucket": "bucket", "name": name, "size": "1"} for name in found]
        handler.answer(200, json.dumps({"items": items}).encode())

    web.files["storage/v1/b/bucket/o"] = list_objects
    uri = f"gs://anonymous@bucket/top/*/*.txt?scheme=http&endpoint_override=127.0.0.1:{web.server_port}"
    assert list_files(uri, FileKind("file")).keys.to_pylist() == ["a/1.txt", "b/3.txt"]
