"""Naming shards, reading them from a disk, a store and the web, and jobs and loaders over them."""

import shutil
from itertools import islice, pairwise

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import ray_torchsource as rts
from ray_torchsource._core.storage import locate
from tests._datasets.tar.shards import by_webdataset, every, number_of, numbered, packed, write_numbered


@pytest.fixture
def folder(tmp_path):
    return write_numbered(tmp_path / "shards")


@pytest.fixture
def upload(s3, tmp_path):
    """Stores a shard in a folder of this test's own, and returns the folder's key."""

    def put(name, content):
        filesystem, path = locate(s3.uri(f"{tmp_path.name}/{name}"))
        with filesystem.open_output_stream(path) as file:
            file.write(content)
        return tmp_path.name

    return put


def score(source, out, transform=number_of, **options):
    dataset = rts.TarDataset(source, transform=transform)
    return rts.predict(torch.nn.Identity(), dataset, out, engine="local", num_workers=0, **options)


def scores_of(result):
    rows = result.to_arrow().to_pylist()
    return {row["key"]: row["predictions"] for row in rows}


@pytest.mark.parametrize("name", ["", "*.tar", "{00..02}.tar", "0{0,{1..2}}.tar", "{00,01,02}.*"])
def test_a_folder_a_pattern_and_braces_give_the_same_samples(folder, name, monkeypatch):
    (folder / "sizes.json").write_text("{}")
    expected = by_webdataset(*sorted(folder.glob("*.tar")))
    monkeypatch.chdir(folder.parent)
    for source in folder / name, f"./shards/{name}":
        assert every(rts.TarDataset(source)) == expected


def test_a_list_keeps_its_order_and_its_paths(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    (folder / "{1,2}.tar").write_bytes(packed([("braces.cls", b"")]))
    (folder / "empty.tar").write_bytes(packed([]))
    dataset = rts.TarDataset(["shards/{02..01}.tar", "shards/empty.tar", "shards/{1,2}.tar"])
    keys = ["shards/02.tar/020", "shards/01.tar/010", "shards/{1,2}.tar/braces"]
    assert [sample["key"] for sample in every(dataset)[::10]] == keys


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("{00..03}.tar", FileNotFoundError, "03.tar does not exist"),
        ("{00..02.tar", ValueError, "a brace without its partner"),
        ("{0..99999999999}.tar", ValueError, "more than 1,000,000 shards"),
        ("*.zip", FileNotFoundError, "holds no tar shard"),
    ],
)
def test_shards_that_cannot_be_found(folder, name, error, message):
    with pytest.raises(error, match=message):
        rts.TarDataset(folder / name)


def test_a_folder_of_several_splits_is_refused(tmp_path):
    for name in "train-0.tar", "val-0.tar":
        (tmp_path / name).write_bytes(numbered(range(2)))
    with pytest.raises(ValueError, match="several splits"):
        rts.TarDataset(tmp_path)
    assert len(rts.TarDataset(tmp_path / "*")) == 4


def test_bad_arguments(folder):
    with pytest.raises(TypeError, match="transform must be a function"):
        rts.TarDataset(folder, transform="pil")
    with pytest.raises(IndexError, match="-31 is out of range"):
        rts.TarDataset(folder)[-31]


def test_a_subclasss_getitem_runs_in_a_dataloader(folder):
    class Doubled(rts.TarDataset):
        def __getitem__(self, index):
            return 2 * number_of(super().__getitem__(index))

    assert next(iter(DataLoader(Doubled(folder), 3))).tolist() == [0, 2, 4]


def test_listed_keys_are_the_samples_own(folder):
    dataset = rts.TarDataset(folder)
    for indices in np.random.default_rng(0).integers(30, size=50), np.empty(0, np.int64):
        assert dataset._keyed().keys(indices).to_pylist() == [dataset[index]["key"] for index in indices]


def test_neighbours_share_a_read_and_the_others_bytes_are_not_read(tmp_path, reads):
    (tmp_path / "s.tar").write_bytes(numbered(range(20), padding=50_000))
    dataset = rts.TarDataset(tmp_path, transform=number_of)
    reads.clear()
    assert dataset.__getitems__([3, 15, 1, 2]) == [3, 15, 1, 2]
    assert [length // 50_000 for _, _, length in reads] == [3, 1]


def test_s3(s3, upload, folder):
    paths = sorted(folder.iterdir())
    for path in paths:
        top = upload(path.name, path.read_bytes())
    for name in top, f"{top}/{{00..02}}.tar":
        assert every(rts.TarDataset(s3.uri(name))) == by_webdataset(*paths)
    dataset = rts.TarDataset(s3.uri(top), transform=number_of)
    assert dataset[0] == 0  # The workers inherit an open shard.
    batches = DataLoader(dataset, 8, shuffle=True, num_workers=2)
    assert sorted(torch.cat(list(batches)).tolist()) == list(range(30))

    upload("01.tar", numbered(range(100, 130)))
    with pytest.raises(OSError, match=r"01\.tar has changed"):
        dataset[15]
    assert rts.TarDataset(s3.uri(top), transform=number_of)[15] == 105
    upload("01.tar", numbered(range(10))[:3072])
    with pytest.raises(ValueError, match=r"01\.tar is cut off") as raised:
        rts.TarDataset(s3.uri(top))
    assert "test:test" not in str(raised.value)


def test_a_job_reads_a_store_once_and_in_few_requests_though_its_transform_draws(bucket, tmp_path):
    bucket.put("s.tar", numbered(range(600), padding=5000))
    rts.TarDataset(bucket.uri())
    assert len(bucket.ranges()) <= 4
    bucket.proxy.reset_counts()
    result = score(bucket.uri(), tmp_path / "out", lambda sample: number_of(sample) + int(torch.rand(())))
    assert list(scores_of(result).values()) == list(range(600))
    assert len(bucket.ranges()) < 10
    assert sum(length for _, _, length in bucket.ranges()) < 1.01 * 600 * 6656


def test_a_stores_shards_are_indexed_and_read_many_at_a_time(bucket):
    for n in range(4):
        bucket.put(f"{n}.tar", numbered([n]))
    bucket.proxy.delay = 0.1
    dataset = rts.TarDataset(bucket.uri(), transform=number_of)
    assert bucket.proxy.most_at_once > 1
    bucket.proxy.reset_counts()
    assert every(dataset) == [0, 1, 2, 3]
    assert bucket.proxy.most_at_once > 1


@pytest.mark.parametrize("has_cache", [False, True])
def test_a_rerun_over_a_store_reads_the_batch_that_it_checks_and_no_byte_more(bucket, tmp_path, has_cache):
    def run(**options):
        cache_dir = tmp_path / "cache" if has_cache else None
        dataset = rts.TarDataset(bucket.uri(), transform=number_of, cache_dir=cache_dir)
        options |= {"engine": "local", "num_workers": 0, "batch_size": 5}
        return rts.predict(torch.nn.Identity(), dataset, tmp_path / "out", **options)

    for n in range(3):
        bucket.put(f"{n}.tar", numbered(range(100 * n, 100 * n + 100), padding=5000))
    assert run().new_rows == 300
    bucket.proxy.reset_counts()
    assert run(verify=False).new_rows == 0
    assert bucket.ranges() == []
    assert run().new_rows == 0
    assert sum(length for _, _, length in bucket.ranges()) == (0 if has_cache else 5 * 6656)


def test_a_cache_serves_shuffled_epochs_of_shards_in_a_store_and_on_a_disk(bucket, folder, tmp_path):
    def epoch():
        shards = [bucket.uri("s.tar"), folder]
        dataset = rts.TarDataset(shards, transform=number_of, cache_dir=tmp_path / "cache", cache_limit="1MB")
        bucket.proxy.reset_counts()
        return sorted(torch.cat(list(rts.setup_dataloader(DataLoader(dataset, 8, shuffle=True)))).tolist())

    bucket.put("s.tar", numbered(range(30, 60)))
    assert epoch() == list(range(60))
    assert bucket.ranges()
    assert epoch() == list(range(60))
    assert bucket.proxy.requests == []


def test_urls(web, tmp_path):
    web.files = {"0.tar": numbered(range(2)), "1.tar": numbered(range(2, 4))}
    source = web.url("{0..1}.tar?token=secret")
    keys = ["0.tar/000", "0.tar/001", "1.tar/002", "1.tar/003"]
    assert scores_of(score(source, tmp_path / "out")) == dict(zip(keys, range(4), strict=True))
    web.files["1.tar"] = numbered(range(2, 5))  # It has the same size.
    assert score(source, tmp_path / "out").new_rows == 1


def test_a_job_reads_each_shard_in_order(tmp_path, reads):
    folder = write_numbered(tmp_path / "shards", each=200)
    rts.TarDataset(folder)
    reads.clear()
    assert list(scores_of(score(folder, tmp_path / "out")).values()) == list(range(600))
    after_the_first = [(shard, start) for shard, start, _ in reads if start or shard != "00.tar"]
    assert all(one <= other for one, other in pairwise(after_the_first))
    assert len(reads) < 40


def test_a_rerun_reads_only_the_changed_and_new_shards_and_the_batch_that_it_checks(folder, tmp_path, reads):
    out = tmp_path / "out"
    score(folder, out, batch_size=5)
    reads.clear()
    assert score(folder, out, batch_size=5).new_rows == 0
    assert len({(shard, start + n) for shard, start, length in reads for n in range(length)}) == 5 * 1536

    (folder / "02.tar").write_bytes(packed((f"{n:03d}.cls", b"-1") for n in range(20, 30)))
    (folder / "03.tar").write_bytes(numbered([30]))
    reads.clear()
    scores = scores_of(score(folder, out, batch_size=5))
    assert sorted(scores.values()) == [-1] * 10 + [*range(20), 30]
    assert len({shard for shard, _, _ in reads} - {"02.tar", "03.tar"}) <= 1


def test_an_export_keeps_its_rows_when_the_shards_move(folder, tmp_path):
    def export(source):
        return rts.export(rts.TarDataset(source), tmp_path / "out", key="key", engine="local", num_workers=0)

    assert export(folder).to_arrow().to_pylist() == by_webdataset(*sorted(folder.iterdir()))
    assert export(shutil.move(folder, tmp_path / "moved")).new_rows == 0


def test_another_transform_is_another_job(folder, tmp_path):
    score(folder, tmp_path / "out")
    with pytest.raises(ValueError, match="the dataset's transform"):
        score(folder, tmp_path / "out", lambda sample: -number_of(sample))


def test_a_bad_sample_is_named_by_its_key(tmp_path):
    (tmp_path / "s.tar").write_bytes(packed([("a.cls", b"1"), ("b.cls", b"x"), ("c.cls", b"3")]))
    result = score(tmp_path / "s.tar", tmp_path / "out", max_errors=1)
    assert scores_of(result) == {"s.tar/a": 1, "s.tar/c": 3}
    assert "s.tar/b" in str(result.failed)


def test_it_shuffles_across_shards_and_resumes_on_another_number_of_ranks(folder, monkeypatch):
    def loader(rank, ranks):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(ranks))
        batches = DataLoader(rts.TarDataset(folder, transform=number_of), 3, shuffle=True)
        return rts.setup_dataloader(batches, seed=1, uneven="exact")

    seen = []
    for rank in range(2):
        first = loader(rank, 2)
        batches = iter(first)
        seen += torch.cat(list(islice(batches, 2))).tolist()
        state = first.state_dict()
    assert {number // 10 for number in seen} == {0, 1, 2}
    for rank in range(3):
        resumed = loader(rank, 3)
        resumed.load_state_dict(state)
        seen += torch.cat(list(resumed)).tolist()
    assert sorted(seen) == list(range(30))


@pytest.mark.release
def test_a_job_with_workers_over_s3_finishes_what_a_first_call_left(engine, s3, upload, tmp_path):
    def run():
        dataset = rts.TarDataset(s3.uri(tmp_path.name), transform=number_of)
        return rts.predict(torch.nn.Identity(), dataset, tmp_path / "out", engine=engine, num_workers=2)

    upload("1.tar", numbered(range(100, 200), padding=3000))
    assert run().new_rows == 100
    upload("0.tar", numbered(range(100), padding=3000))
    result = run()
    assert result.new_rows == 100
    assert scores_of(result) == {f"{n // 100}.tar/{n:03d}": n for n in range(200)}


@pytest.mark.release
def test_a_rerun_with_workers_reads_no_range_outside_the_batch_that_it_checks(engine, bucket, tmp_path):
    def run():
        dataset = rts.TarDataset(bucket.uri(), transform=number_of)
        options = {"engine": engine, "num_workers": 2, "batch_size": 8}
        return rts.predict(torch.nn.Identity(), dataset, tmp_path / "out", **options)

    for n in range(2):
        bucket.put(f"{n}.tar", numbered(range(100 * n, 100 * n + 100), padding=5000))
    assert run().new_rows == 200
    bucket.proxy.reset_counts()
    assert run().new_rows == 0
    read = {
        (name, at) for name, start, length in bucket.ranges() for at in range(start, start + length, 6656)
    }
    assert 0 < len(read) <= 8
