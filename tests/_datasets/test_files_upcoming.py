"""Files that are fetched before they are asked for."""

import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ray_torchsource as rts
from ray_torchsource._core.storage import Store, locate
from ray_torchsource._datasets.ahead import announce
from ray_torchsource._datasets.files import upcoming

COUNT = 30
INDICES = st.lists(st.integers(0, COUNT - 1), max_size=12)


def content_of(number):
    return bytes([number]) * 10


@pytest.fixture(scope="module")
def uri():
    uri = f"fsspec+memory://{uuid.uuid4().hex}"
    filesystem, path = locate(uri)
    for number in range(COUNT):
        Store(filesystem).create(f"{path}/{number:02d}", content_of(number))
    return uri


@given(st.lists(st.tuples(st.sampled_from(["announce", "batch", "singly"]), INDICES), max_size=10))
def test_whatever_is_announced_each_index_gives_its_file_and_memory_stays_bounded(uri, steps):
    files = rts.Files(uri)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(upcoming, "MOST_BYTES", 40)
        patch.setattr(upcoming, "_MOST_OVERTAKEN", 2)
        for step, indices in steps:
            if step == "announce":
                announce(files, indices)
            else:
                samples = files.__getitems__(indices) if step == "batch" else [files[at] for at in indices]
                assert [sample["data"] for sample in samples] == list(map(content_of, indices))
            held = upcoming.upcoming_of(files._files)
            assert held._bytes == 10 * len(held._started) <= 40


def test_a_store_without_times_has_a_job_compare_contents(tmp_path, monkeypatch, no_workers):
    from fsspec.implementations.memory import MemoryFileSystem

    find = MemoryFileSystem.find

    def without_times(*arguments, **options):
        return {path: info | {"created": None} for path, info in find(*arguments, **options).items()}

    monkeypatch.setattr(MemoryFileSystem, "find", without_times)
    uri = f"fsspec+memory://{uuid.uuid4().hex}"
    filesystem, path = locate(uri)
    for content in (b"old", b"new"):
        Store(filesystem).create(f"{path}/a", content)
        result = rts.export(rts.Files(uri), tmp_path / "out", engine="local")
        assert result.to_arrow()["data"].to_pylist() == [content]
