"""Opening URIs, outages, credentials and forks, against an S3 server on loopback."""

import logging
import os
import pickle
import time
import uuid
from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import count
from urllib.parse import parse_qs, quote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import fs
from torch.utils.data import DataLoader

import ray_torchsource as rts
from devtools.proxy import proxy_to
from devtools.s3 import BUCKET, S3
from ray_torchsource._core import retries
from ray_torchsource._core.remote.s3 import _bucket_url
from ray_torchsource._core.storage import Store, locate

ODD_NAMES = ["run#2", "my run", "café", "100%", "a%20b", "a+b&c=d", "v[1]", "why?"]


@pytest.fixture
def proxy(s3):
    with proxy_to(s3.endpoint) as running:
        yield running


@pytest.fixture
def folder():
    return uuid.uuid4().hex


@pytest.fixture
def hasty(monkeypatch):
    """No pause between tries, ours or Arrow's, and the line about waiting comes at once."""
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.001)
    monkeypatch.setattr(retries, "QUIET_SECONDS", 0.0)
    monkeypatch.setattr("ray_torchsource._core.remote.s3._ARROW_TRIES", 1)
    retries._last_line[0] = 0.0


def put(s3, objects):
    client = s3.client()
    for key, content in objects.items():
        client.put_object(Bucket=BUCKET, Key=key, Body=content)


def keys_under(s3, prefix):
    listed = s3.client().list_objects_v2(Bucket=BUCKET, Prefix=prefix)
    return sorted(found["Key"] for found in listed.get("Contents", []))


def opened(uri):
    filesystem, path = locate(uri)
    return Store(filesystem), path


@pytest.mark.parametrize("name", ODD_NAMES)
def test_a_name_in_a_uri_is_the_objects_name(s3, folder, name):
    store, path = opened(s3.uri(f"{folder}/{name}/{name}"))
    store.write(path, b"content")
    assert keys_under(s3, folder) == [f"{folder}/{name}/{name}"]
    for source in (s3.uri(f"{folder}/{name}"), [s3.uri(f"{folder}/{name}/{name}")]):
        assert [sample["data"] for sample in rts.Files(source)] == [b"content"]


@given(st.text("ab #%2?[]é+=&@:", min_size=1, max_size=8).filter(lambda name: "%22" not in name))
def test_any_name_comes_through_before_the_options(name):
    _, path = locate(f"s3://key:secret@bucket/x/{name}?region=us-east-1&endpoint_override=127.0.0.1:1")
    assert path == f"bucket/x/{name}"


def test_an_escape_stands_for_its_letter_where_only_that_name_exists(s3, folder, tmp_path):
    put(s3, {f"{folder}/a b/1.txt": b"spaced"})
    sources = [s3.uri(f"{folder}/a%20b/*.txt"), [s3.uri(f"{folder}/a%20b/1.txt")]]
    assert [rts.Files(source)[0]["data"] for source in sources] == [b"spaced"] * 2
    put(s3, {f"{folder}/a%20b/1.txt": b"literal"})
    assert [rts.Files(source)[0]["data"] for source in sources] == [b"literal"] * 2
    assert locate((tmp_path / "new é#1").as_uri())[1] == str(tmp_path / "new é#1")
    assert locate(f"file://{tmp_path}/new é#1")[1] == str(tmp_path / "new é#1")


def test_a_pattern_may_hold_any_wildcard(s3, folder):
    put(s3, {f"{folder}/part-{number}.txt": b"" for number in (0, 1, 2, 10)})

    def matched(pattern):
        return [sample["path"] for sample in rts.Files(s3.uri(f"{folder}/{pattern}"))]

    assert matched("part-?.txt") == ["part-0.txt", "part-1.txt", "part-2.txt"]
    assert matched("part-[01].txt") == ["part-0.txt", "part-1.txt"]
    assert matched("part-1.tx?") == ["part-1.txt"]


def test_an_object_a_range_and_a_write_each_take_one_request(s3, proxy, folder):
    store, path = opened(S3(proxy.endpoint).uri(f"{folder}/a"))
    store.write(path, b"0123456789")
    assert store.read(path) == b"0123456789"
    content, version = store.fetch_range(path, 8, 5)
    assert [request.method for request in proxy.requests] == ["PUT", "GET", "GET"]
    assert content == b"89"
    assert version.etag == s3.client().head_object(Bucket=BUCKET, Key=f"{folder}/a")["ETag"]
    assert version == store.version(path)
    assert store.fetch_range(path, 10, 5) == (b"", version)
    store.write(path, b"9876543210")
    assert store.fetch_range(path, 0, 1).version != version


def test_an_object_with_a_content_encoding_is_read_as_it_is_stored(s3, folder):
    s3.client().put_object(Bucket=BUCKET, Key=folder, Body=b"not really", ContentEncoding="gzip")
    store, path = opened(s3.uri(folder))
    assert store.read(path) == b"not really"


def test_amazons_own_addresses():
    """Nothing is sent."""
    assert _bucket_url("photos", "eu-west-1", "https", "") == "https://photos.s3.eu-west-1.amazonaws.com/"
    assert _bucket_url("a.b", "eu-west-1", "https", "") == "https://s3.eu-west-1.amazonaws.com/a.b/"
    assert (
        _bucket_url("photos", "cn-north-1", "https", "") == "https://photos.s3.cn-north-1.amazonaws.com.cn/"
    )


def test_every_kind_of_request_is_tried_again_and_one_line_says_so(s3, proxy, folder, hasty, caplog):
    tries = Counter()

    def refuses_twice(request):
        tries[request] += 1
        return tries[request] % 3 != 0

    put(s3, {f"{folder}/in/a.csv": b"n\n1\n2\n"})
    store, path = opened(S3(proxy.endpoint).uri(folder))
    proxy.refuses = refuses_twice
    store.write(f"{path}/a", b"content")
    assert store.read(f"{path}/a") == b"content"
    assert store.fetch_range(f"{path}/a", 1, 2).content == b"on"
    with store.filesystem.open_input_file(f"{path}/a") as file:
        assert file.read_at(3, 4) == b"ent"
    store.move(f"{path}/a", f"{path}/b")
    listed = store.filesystem.get_file_info(fs.FileSelector(path))
    assert sorted(info.base_name for info in listed) == ["b", "in"]
    assert {request.method for request in tries} == {"PUT", "GET", "HEAD", "DELETE"}
    lines = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert lines == ["The store s3://bucket is busy or out of reach. Waiting for it, for up to 300 s."]


def test_once_one_request_has_given_up_the_next_does_not_wait_again(proxy, hasty, monkeypatch):
    monkeypatch.setattr(retries, "PATIENCE_SECONDS", 0.1)
    store, path = opened(S3(proxy.endpoint).uri("a"))
    proxy.refuse_for(600)
    for _ in range(2):
        proxy.reset_counts()
        with pytest.raises(OSError, match=r"s3://bucket has been busy or out of reach.*503"):
            store.read(path)
    assert len(proxy.requests) == 1


def test_a_wrong_name_or_address_is_not_waited_for(s3, proxy, hasty, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("It waited."))
    store, path = opened(S3(proxy.endpoint).uri("missing"))
    with pytest.raises(FileNotFoundError):
        store.read(path)
    with pytest.raises(OSError, match="NO_SUCH_BUCKET"):
        store.write("other/a", b"")
    with proxy_to(s3.endpoint) as ended:
        pass
    with pytest.raises(OSError, match="NETWORK_CONNECTION"):
        rts.Files(S3(ended.endpoint).uri("photos"))


def test_a_store_that_has_answered_is_waited_for_in_any_process(s3, folder, hasty, monkeypatch):
    monkeypatch.setattr(retries, "PATIENCE_SECONDS", 0.1)
    with proxy_to(s3.endpoint) as ended:
        store, path = opened(S3(ended.endpoint).uri(folder))
        store.write(path, b"content")
    with pytest.raises(OSError, match="has been busy or out of reach"):
        pickle.loads(pickle.dumps(store)).read(path)


@pytest.fixture
def web_identity(web, tmp_path, monkeypatch):
    """AWS's token service on loopback. It gives a new key each time, which ends after `web.lifetime`."""
    numbers = count()
    web.lifetime = timedelta(hours=1)

    def assume_role(request):
        if parse_qs(request.body.decode())["WebIdentityToken"] != ["the token"]:
            return request.answer(
                403, b"<ErrorResponse><Error><Code>AccessDenied</Code></Error></ErrorResponse>"
            )
        keys = (
            f"<AccessKeyId>KEY{next(numbers)}</AccessKeyId><SecretAccessKey>secret</SecretAccessKey>"
            f"<SessionToken>session</SessionToken><Expiration>{datetime.now(UTC) + web.lifetime}</Expiration>"
        )
        result = "AssumeRoleWithWebIdentityResult"
        request.answer(
            200, f"<Response><{result}><Credentials>{keys}</Credentials></{result}></Response>".encode()
        )

    web.files[""] = assume_role
    (tmp_path / "token").write_text("the token")
    for name in [name for name in os.environ if name.startswith("AWS_") and "METADATA" not in name]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/reader")
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", web.url(""))
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    return web


def without_keys(proxy, key):
    return f"s3://{BUCKET}/{key}?endpoint_override={quote(proxy.endpoint, safe='')}&region=us-east-1"


def test_forked_workers_get_web_identity_credentials_of_their_own(s3, proxy, folder, web_identity):
    put(s3, {f"{folder}/{number}": b"%d" % number for number in range(2)})
    files = rts.Files(without_keys(proxy, folder))

    def with_a_new_listing(sample):
        return sample["data"], len(rts.Files(without_keys(proxy, folder)))

    loader = DataLoader(files, batch_size=None, num_workers=2, collate_fn=with_a_new_listing, timeout=60)
    assert list(loader) == [(b"0", 2), (b"1", 2)]
    assert proxy.access_keys == {f"KEY{number}" for number in range(5)}


def test_credentials_are_renewed_before_they_end_and_a_refusal_is_final(
    s3, proxy, folder, web_identity, tmp_path
):
    put(s3, {folder: b"content"})
    web_identity.lifetime = timedelta(minutes=1)
    store, path = opened(without_keys(proxy, folder))
    with store.open(path) as file:
        first_keys = set(proxy.access_keys)
        proxy.reset_counts()
        assert file.read() == store.read(path) == b"content"
    assert first_keys and proxy.access_keys and not first_keys & proxy.access_keys
    (tmp_path / "token").write_text("another token")
    with pytest.raises(PermissionError, match=r"No credentials for S3 could be had.*AccessDenied"):
        store.read(path)
