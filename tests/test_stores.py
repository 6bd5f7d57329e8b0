"""Everything that takes a URI, on each kind of store and mount. `make stores` installs the servers."""

import io
import os
import shutil
import uuid
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from pyarrow import fs
from torch.utils.data import DataLoader

import ray_torchsource as rts
from devtools import stores
from devtools.proxy import proxy_to
from devtools.s3 import S3
from ray_torchsource._core import retries
from ray_torchsource._core.storage import Store, locate
from ray_torchsource._store import lock
from tests._jobs.data import column, linear, predict
from tests._jobs.ranks.launching import (
    Rows,
    counting,
    held_at_its_first_part,
    is_tidy,
    launch,
    score,
    tripled,
)

SERVERS = ["seaweedfs", "azurite", "gcs_emulator"]
NAME = "run #2 é 100% [1]"


def release(names):
    return [pytest.param(name, marks=pytest.mark.release) for name in names]


@pytest.fixture(scope="module")
def seaweedfs():
    with stores.seaweedfs() as server:
        yield server


@pytest.fixture(scope="module")
def azurite():
    with stores.azurite() as server:
        yield server


@pytest.fixture(scope="module")
def gcs_emulator():
    with stores.gcs_emulator() as server:
        yield server


@pytest.fixture(scope="module")
def fuse():
    if not (os.access("/dev/fuse", os.W_OK) and shutil.which("fusermount3")):
        pytest.skip("needs FUSE")


@pytest.fixture(scope="module")
def rclone(fuse, seaweedfs):
    with stores.rclone_mount(seaweedfs) as folder:
        yield folder


@pytest.fixture(scope="module")
def mountpoint(fuse):
    with stores.mountpoint_stand_in() as folder:
        yield folder


@pytest.fixture(params=["memory", *release(["file", *SERVERS, "rclone", "mountpoint"])])
def uri(request, tmp_path):
    """Names a path in a new folder of the store, which has awkward letters in its name."""
    folder = f"{uuid.uuid4().hex}/{NAME}"
    if request.param in SERVERS:
        server = request.getfixturevalue(request.param)
        return lambda path: server.uri(f"{folder}/{path}")
    roots = {"memory": "fsspec+memory://", "file": f"fsspec+file://{tmp_path}"}
    root = roots.get(request.param) or request.getfixturevalue(request.param)
    return lambda path: f"{root}/{folder}/{path}"


def write(location, content):
    filesystem, path = locate(location)
    if isinstance(filesystem, fs.LocalFileSystem):
        filesystem.create_dir(path.rpartition("/")[0])
    Store(filesystem).write(path, content)


def names_in(location):
    filesystem, path = locate(location)
    return sorted(info.base_name for info in filesystem.get_file_info(fs.FileSelector(path)))


def photo(number, side=8):
    file = io.BytesIO()
    Image.new("RGB", (side, side), (number,) * 3).save(file, "png")
    return file.getvalue()


def brightness(batch):
    return {"brightness": batch["image"].float().mean((1, 2, 3))}


def stored(result):
    return {row["key"]: (row["label"], row["brightness"]) for row in result.to_arrow().to_pylist()}


def test_ranks_update_a_folder(uri):
    predict(linear(), Rows(counting(9)), uri("out"), key="id", num_workers=0)
    values = {n: n + 100 * (n == 5) for n in range(2, 12)}
    result = launch(2, Rows(values), uri("out"), key="id", prune=True)[-1]
    assert column(result) == tripled(values) and result.complete and is_tidy(uri("out"))


@pytest.mark.release
def test_two_mounts_of_one_bucket_share_one_lock(fuse, seaweedfs, monkeypatch):
    monkeypatch.setattr(lock, "_is_running_here", lambda writer: None)  # As on two machines.
    mount = partial(stores.rclone_mount, seaweedfs, "--dir-cache-time=0s", "--attr-timeout=0s")
    data = Rows(counting(12))
    with mount() as one, mount() as other:
        with held_at_its_first_part(lambda: score(0, 2, data, one / "shared").complete) as outcomes:
            with pytest.raises(ValueError, match="Another job is writing"):
                predict(linear(), data, other / "shared", num_workers=0)
            assert not score(1, 2, data, other / "shared").complete
        assert outcomes == [True] and column(rts.Result.from_folder(other / "shared")) == tripled(
            counting(12)
        )


def test_a_job_reads_photos_writes_its_folder_and_follows_changes(uri):
    for number, name in enumerate(["cats/0.png", "cats/old/1.png", "dogs/2.png", "dogs/3.png"]):
        write(uri(f"photos/{name}"), photo(number))
    write(uri("photos/birds/notes.txt"), b"An empty class takes a label.")

    def predict(**options):
        return rts.predict(brightness, rts.ImageFolder(uri("photos")), uri("out"), engine="local", **options)

    expected = {"cats/0.png": (1, 0), "cats/old/1.png": (1, 1), "dogs/2.png": (2, 2), "dogs/3.png": (2, 3)}
    assert stored(predict(num_workers=2)) == expected
    assert [name for name in names_in(uri("out")) if not name.endswith(".parquet")] == ["_SUCCESS"]

    write(uri("photos/dogs/2.png"), photo(20, side=64))
    write(uri("photos/dogs/4.png"), photo(4))
    expected |= {"dogs/2.png": (2, 20), "dogs/4.png": (2, 4)}
    assert stored(predict(num_workers=0)) == expected
    result = rts.Result.from_folder(uri("out"))
    assert result.complete
    assert stored(result) == expected
    assert len(rts.ImageFolder(uri("photos/dogs/[23].pn?")).classes) == 0
    assert stored(predict(num_workers=0, overwrite=True)) == expected


def test_tables_parquet_and_tar_shards_are_read_in_forked_workers(uri, tmp_path):
    import webdataset

    write(uri("table.csv"), b"n\n" + b"".join(b"%d\n" % number for number in range(6)))
    rts.export(uri("table.csv"), uri("exported"), engine="local", num_workers=0)
    rows = DataLoader(rts.ParquetDataset(uri("exported")), batch_size=None, num_workers=2)
    assert sorted(int(row["n"]) for row in rows) == list(range(6))

    with webdataset.TarWriter(str(tmp_path / "0.tar")) as shard:
        for number in range(6):
            shard.write({"__key__": str(number), "bin": bytes([number]) * 1000})
    write(uri("shards/0.tar"), (tmp_path / "0.tar").read_bytes())
    samples = DataLoader(rts.TarDataset(uri("shards")), batch_size=None, num_workers=2)
    assert [sample["bin"] for sample in samples] == [bytes([number]) * 1000 for number in range(6)]


def test_text_is_tokenised_and_its_windows_are_read_in_forked_workers(uri, tmp_path):
    from ray_torchsource.cli.tokenize import tokenize
    from tests._jobs.tokenize.conftest import arguments, save_byte_tokenizer

    save_byte_tokenizer(tmp_path / "bytes")
    write(uri("text/a.txt"), b"abc\ndefg\nhi\njklm")
    options = {"prefix": uri("tokens/p"), "tokenizer": str(tmp_path / "bytes")}
    tokenize.main(arguments(uri("text"), "--shard-size", "5", **options), standalone_mode=False)
    for source in "tokens/p", "tokens", "tokens/*.ds":
        tokens = rts.Nanoset(uri(source), sequence_length=3, positions=True, cache_dir=tmp_path / "cache")
        samples = DataLoader(tokens, batch_size=None, num_workers=int(source == "tokens"))
        assert sorted((s["input_ids"].tolist(), s["position_ids"].tolist()) for s in samples) == [
            ([*b"abc", 256], [0, 1, 2, 3]),
            ([*b"hi", 256, *b"j"], [0, 1, 2, 0]),
            ([*b"jklm"], [0, 1, 2, 3]),
            ([256, *b"def"], [0, 0, 1, 2]),
        ]


def test_a_checkpoint_is_saved_replaced_and_loaded(uri):
    for value in (1.0, 2.0):
        model = torch.nn.Linear(2, 2)
        torch.nn.init.constant_(model.weight, value)
        rts.TorchCheckpoint.from_state_dict(model.state_dict()).to_uri(uri("model"))
        checkpoint = rts.TorchCheckpoint.from_uri(uri("model"))
        assert checkpoint.get_model(torch.nn.Linear(2, 2)).weight.tolist() == [[value] * 2] * 2
    with checkpoint.as_directory() as copy:
        assert sorted(os.listdir(copy)) == names_in(uri("model"))


def test_a_range_comes_with_the_version_that_it_is_from(uri):
    write(uri("a"), b"0123456789")
    filesystem, path = locate(uri("a"))
    store = Store(filesystem)
    content, version = store.fetch_range(path, 8, 5)
    assert (content, version) == (b"89", store.version(path))
    assert version[:2] == (10, filesystem.get_file_info(path).mtime_ns // 10**9)
    write(uri("a"), b"a longer text")
    if uri("a").startswith("gs://"):  # The emulator ignores the generation that an open object asks for.
        store = Store(locate(uri("a"))[0])
    assert store.fetch_range(path, 2, 6) == (b"longer", store.version(path))
    assert store.version(path) != version
    with pytest.raises(FileNotFoundError):
        store.read(f"{path}.missing")


@pytest.mark.release
def test_two_ranks_share_a_folder_on_each_store(uri, monkeypatch, no_workers):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in (1, 0):
        monkeypatch.setenv("RANK", str(rank))
        result = rts.export(pa.table({"n": range(100)}), uri("out"), engine="ranks")
        assert result.complete == (rank == 0)
    assert sorted(result.to_arrow()["n"].to_pylist()) == list(range(100))


@pytest.mark.release
def test_a_job_on_ray_writes_to_each_store(cluster, uri, monkeypatch):
    monkeypatch.setattr("ray_torchsource._jobs.on_ray._DRIVERS_BYTES", 0)
    result = rts.export(pa.table({"n": range(100)}), uri("out"), engine="ray")
    assert result.to_arrow()["n"].to_pylist() == list(range(100))


@pytest.mark.release
@pytest.mark.parametrize("name", SERVERS)
def test_forked_workers_never_read_each_others_answers(name, request):
    server = request.getfixturevalue(name)
    contents = [np.random.default_rng(number).bytes(50_000) for number in range(60)]
    for number, content in enumerate(contents):
        write(server.uri(f"forks/{number:02d}"), content)
    files = rts.Files(server.uri("forks"))
    assert [sample["data"] for sample in files.__getitems__(range(60))] == contents  # It opens connections.
    batches = DataLoader(files, batch_size=10, num_workers=3, timeout=60)
    assert [content for batch in batches for content in batch["data"]] == contents
    assert [sample["data"] for sample in files] == contents


@pytest.mark.release
@pytest.mark.parametrize("name", SERVERS)
def test_a_job_waits_while_the_store_answers_503_for_8_seconds(name, request):
    """Once as it lists, and once as it reads and writes."""
    server = request.getfixturevalue(name)
    for number in range(40):
        write(server.uri(f"busy/photos/cats/{number:02d}.png"), photo(number))
    with proxy_to(server.endpoint) as proxy:
        far = replace(server, endpoint=proxy.endpoint)
        proxy.refuse_for(8)
        photos = rts.ImageFolder(far.uri("busy/photos"))
        outages = iter([8])

        def model(batch):
            if seconds := next(outages, 0):
                proxy.refuse_for(seconds)
            return brightness(batch)

        rts.predict(model, photos, far.uri("busy/out"), batch_size=2, engine="local", version="1")
    result = rts.Result.from_folder(server.uri("busy/out"))
    assert stored(result) == {f"cats/{number:02d}.png": (0, number) for number in range(40)}
    assert proxy.refused > 4


@pytest.mark.release
def test_a_large_upload_that_is_refused_halfway_appears_only_whole(seaweedfs):
    content = np.random.default_rng(0).bytes(25 * 2**20)
    client = seaweedfs.client()
    seen_early = []

    def refuses(request):
        seen_early.extend(client.list_objects_v2(Bucket="bucket", Prefix="large").get("Contents", []))
        return "partNumber=2" in request.target and proxy.refused < 3

    with proxy_to(seaweedfs.endpoint) as proxy:
        proxy.refuses = refuses
        write(S3(proxy.endpoint).uri("large"), content)
    assert (proxy.refused, seen_early) == (3, [])
    assert client.get_object(Bucket="bucket", Key="large")["Body"].read() == content


@pytest.mark.release
def test_a_server_and_keys_from_the_environment_take_one_request(seaweedfs, monkeypatch):
    write(seaweedfs.uri(f"plain/{NAME}~+"), b"content")
    with proxy_to(seaweedfs.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        files = rts.Files("s3://bucket/plain")
        proxy.reset_counts()
        assert files[0]["data"] == b"content"
    assert len(proxy.requests) == 1


@pytest.mark.release
def test_a_wrong_password_fails_at_once_and_is_not_shown(seaweedfs, azurite, monkeypatch):
    monkeypatch.setattr(retries, "retried", lambda request, pauses: request())
    for wrong in (
        seaweedfs.uri("a").replace(":test@", ":wrong@"),
        azurite.uri("a").replace("sig=", "sig=wrong"),
    ):
        with pytest.raises(OSError, match=r"ACCESS_DENIED|403") as raised:
            rts.Files(wrong)
        assert "wrong" not in str(raised.value)


@pytest.mark.release_on_ray
@pytest.mark.parametrize("draws", [False, *release([True])])
def test_large_photos_are_fetched_many_at_a_time_with_one_request_each(s3, engine, draws):
    folder = uuid.uuid4().hex
    client = s3.client()
    for number in range(48):
        client.put_object(
            Bucket="bucket", Key=f"{folder}/cats/{number:02d}.png", Body=photo(number, side=640)
        )
    transform = (lambda image: image + int(torch.rand(1))) if draws else None
    with proxy_to(s3.endpoint) as proxy:
        photos = rts.ImageFolder(S3(proxy.endpoint).uri(folder), transform=transform)
        proxy.reset_counts()
        proxy.delay = 0.1
        result = rts.predict(brightness, photos, engine=engine)
    assert stored(result) == {f"cats/{number:02d}.png": (0, number) for number in range(48)}
    assert {request.method for request in proxy.requests} == {"GET"}
    requests = Counter(request.target for request in proxy.requests)
    assert sum(count == 1 for count in requests.values()) >= 32  # A job looks at a few samples again.
    assert proxy.most_at_once > 8
