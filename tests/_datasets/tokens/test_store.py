"""Token files in a store give the samples that they give on a disk."""

import json
import multiprocessing
import os
import pickle
import signal
import sys
from bisect import bisect_left
from itertools import accumulate, islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset

import ray_torchsource as rts
from ray_torchsource._datasets.tokens import sorted_numbers
from ray_torchsource._datasets.tokens.sorted_numbers import Extent, FetchedNumbers
from tests import SAMPLES, examples
from tests._datasets.tokens import test_documents as documents
from tests._datasets.tokens import test_files as files

LENGTH = 8
STRIDE = 10_000  # So far apart, no two windows share a request.


def every(dataset):
    samples = dataset.__getitems__(range(len(dataset)))
    return [{name: values.tolist() for name, values in sample.items()} for sample in samples]


def firsts(batches):
    return [first for batch in batches for first in batch["input_ids"][:, 0].tolist()]


@pytest.fixture
def spread(bucket, tmp_path):
    """Builds a Nanoset of 60 windows in the store, or on the disk. Each begins with its own number."""
    (folder := tmp_path / "tokens").mkdir()
    for number, tokens in enumerate(np.split(np.arange(60 * STRIDE, dtype=np.int32) // STRIDE, 3)):
        np.save(folder / f"{number}.npy", tokens)
    bucket.upload(folder)

    def build(*, is_local=False, **options):
        dataset = rts.Nanoset(
            folder if is_local else bucket.uri(), sequence_length=LENGTH, stride=STRIDE, **options
        )
        bucket.proxy.reset_counts()
        return dataset

    return build


@pytest.mark.parametrize(
    "write", [files.datatrove, files.datatrove_index_only, files.datatrove_megatron, files.npy, files.llmc]
)
def test_each_format_as_a_file_a_folder_and_a_pattern(bucket, tmp_path, write):
    name = write(tmp_path, files.WIDE).name
    bucket.upload(tmp_path)
    for source in name, "", "a*":
        assert files.windows(bucket.uri(source)) == [files.WIDE[:5], files.WIDE[4:]]
    bucket.put(name, (tmp_path / name).read_bytes()[:-8])
    with pytest.raises(ValueError, match=rf"{name} .*is truncated") as refusal:
        files.windows(bucket.uri())
    assert "test:test" not in str(refusal.value)


@pytest.mark.parametrize("source", ["", "hello", "hello_input_ids.npy"])
def test_a_prefix_that_tokenize_wrote(bucket, source):
    bucket.upload(SAMPLES / "tokenize_v1")
    local = rts.Nanoset(SAMPLES / "tokenize_v1" / source, sequence_length=2)
    assert every(rts.Nanoset(bucket.uri(source), sequence_length=2)) == every(local)


@pytest.mark.parametrize("write", [documents.datatrove, documents.megatron, documents.ended, documents.llmc])
def test_positions(bucket, tmp_path, write, monkeypatch):
    monkeypatch.setattr(sorted_numbers, "_PER_BLOCK", 2)
    write(tmp_path)
    bucket.upload(tmp_path)
    options = {"sequence_length": 6, "stride": 1, "positions": True}
    assert every(rts.Nanoset(bucket.uri(), **options)) == every(rts.Nanoset(tmp_path, **options))


@given(
    st.lists(st.sampled_from([0, 1, 3, 500]), min_size=1, max_size=60),
    st.integers(0, 2000),
    st.integers(0, 9),
)
@settings(max_examples=examples(200, release=5000))
def test_a_search_by_blocks_finds_what_a_bisection_does(lengths, low, width):
    numbers = list(accumulate(lengths))
    content = b"x" + np.array(numbers, "<i8").tobytes()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sorted_numbers, "_PER_BLOCK", 3)
        extent = Extent(1, len(numbers), max(1, numbers[-1]))
        first, found = FetchedNumbers(lambda at, size: content[at : at + size], extent).between(
            low, low + width
        )
    assert first == bisect_left(numbers, low)
    assert found.tolist() == [number for number in numbers if low <= number < low + width]


def test_raw_files_nanotrons_order_and_a_local_source_among_them(bucket, tmp_path):
    for number, size in enumerate([23, 10, 31]):
        files.datatrove(tmp_path / "web", list(range(100 * number, 100 * number + size)), f"{number}.ds")
    np.arange(500, 540, dtype="<u2").tofile(tmp_path / "c4 #1_input_ids.npy")
    bucket.upload(tmp_path)
    options = {"sequence_length": 4, "order": "nanotron", "dtype": "uint16"}
    local = rts.Nanoset([tmp_path / "web", tmp_path / "c4 #1", tmp_path / "*/2.ds"], **options)
    mixed = rts.Nanoset([bucket.uri("web"), bucket.uri("c4 #1"), tmp_path / "*/2.ds"], **options)
    assert every(pickle.loads(pickle.dumps(mixed))) == every(local)
    assert every(mixed.split(0.5, 0.5)[1]) == every(local.split(0.5, 0.5)[1])


def test_a_config_in_the_store_names_sources_there(bucket, spread, tmp_path):
    def config(source):
        stages = [
            {"start_training_step": step, "data": {"dataset": {"dataset_folder": source}}} for step in (1, 4)
        ]
        tokens = {
            "sequence_length": 8,
            "train_steps": 6,
            "micro_batch_size": 2,
            "batch_accumulation_per_replica": 1,
        }
        return json.dumps({"data_stages": stages, "tokens": tokens, "parallelism": {"dp": 1}}).encode()

    bucket.put("run.yaml", config(bucket.uri("*.npy")))
    (tmp_path / "run.yaml").write_bytes(config(str(tmp_path / "tokens")))
    local = rts.Nanoset.from_config(tmp_path / "run.yaml", stage=1)
    assert every(rts.Nanoset.from_config(bucket.uri("run.yaml"), stage=1)) == every(local)
    with pytest.raises(ValueError, match="does not pick one") as refusal:
        rts.Nanoset.from_config(bucket.uri("run.yaml"))
    assert "test:test" not in str(refusal.value)


def test_a_source_that_cannot_be_found_is_named_without_its_secret(bucket):
    for source, message in [
        (bucket.uri("absent"), "absent is no token file"),
        ("http://a:secret@127.0.0.1/x", "web"),
    ]:
        with pytest.raises((FileNotFoundError, ValueError), match=message) as refusal:
            rts.Nanoset(source, sequence_length=4)
        assert "test:test" not in str(refusal.value) and "secret" not in str(refusal.value)


@pytest.mark.parametrize("begins_locally", [False, True])
def test_a_state_moves_between_the_disk_and_the_store(spread, begins_locally):
    def loader(is_local):
        return rts.setup_dataloader(DataLoader(spread(is_local=is_local), 5))

    first = loader(begins_locally)
    seen = firsts(islice(first, 9))
    second = loader(not begins_locally)
    second.load_state_dict(first.state_dict())
    assert seen + firsts(second) == firsts(DataLoader(spread(is_local=True), 5))


@pytest.mark.parametrize(
    "wrap", [lambda tokens: tokens, lambda tokens: Subset(rts.Blend([tokens]), range(60))]
)
@pytest.mark.parametrize("set_up", [rts.setup_dataloader, lambda loader: loader])
def test_only_windows_are_fetched_each_once_and_several_batches_at_a_time(bucket, spread, wrap, set_up):
    dataset = wrap(spread())
    bucket.proxy.delay = 0.05
    assert sorted(firsts(set_up(DataLoader(dataset, 4)))) == list(range(60))
    assert [length for _, _, length in bucket.ranges()] == [4 * (LENGTH + 1)] * 60
    assert bucket.proxy.most_at_once > 4


def test_workers_fill_one_cache_and_a_later_run_fetches_nothing(bucket, spread, tmp_path):
    expected = firsts(DataLoader(spread(is_local=True), 5))
    dataset = spread(cache_dir=tmp_path / "cache", cache_limit="1MB")
    assert (
        firsts(islice(DataLoader(dataset, 5), 3)) == expected[:15]
    )  # It has requests in flight as it forks.
    assert firsts(DataLoader(dataset, 5, num_workers=2)) == expected
    assert firsts(DataLoader(spread(cache_dir=tmp_path / "cache"), 5)) == expected
    assert [length for _, _, length in bucket.ranges()] == []


def test_without_a_cache_dir_no_file_is_opened_for_writing(spread):
    def note(event, arguments):
        if (
            event == "open"
            and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            and "__pycache__" not in str(arguments[0])
        ):
            os._exit(1)

    def read():
        sys.addaudithook(note)  # It cannot be removed, hence the process.
        assert sorted(firsts(DataLoader(spread(), 30))) == list(range(60))

    process = multiprocessing.get_context("fork").Process(target=read)
    process.start()
    process.join(120)
    assert process.exitcode == 0


def test_a_file_that_is_replaced_at_once_by_one_of_its_size_is_noticed(bucket, tmp_path):
    def build():
        return rts.Nanoset(bucket.uri(), sequence_length=4, dtype="uint8", cache_dir=tmp_path, seed=0)

    bucket.put("a.bin", bytes([1] * 9))
    earlier = build()
    assert earlier[0]["input_ids"].tolist() == [1] * 5
    bucket.put("a.bin", bytes([2] * 9))
    with pytest.raises(OSError, match=r"a\.bin has changed since this dataset was built"):
        earlier[1]
    assert every(build()) == [{"input_ids": [2] * 5}] * 2


def test_a_killed_run_resumes_on_other_ranks_with_an_empty_cache_and_has_each_window_once(spread, tmp_path):
    def train(rank, ranks, dies_after):
        """A step's windows and the loader's state go into one checkpoint."""
        os.setsid()
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))
        tokens = spread(cache_dir=tmp_path / f"cache of {ranks}", cache_limit="1MB")
        loader = rts.setup_dataloader(DataLoader(tokens, 3, num_workers=1), seed=0)
        if dies_after is None:
            loader.load_state_dict(torch.load(tmp_path / "0 of 2")["state"])
        seen = []
        for step, batch in enumerate(loader, 1):
            seen += firsts([batch])
            torch.save({"seen": seen, "state": loader.state_dict()}, tmp_path / f"{rank} of {ranks}")
            if step == dies_after:
                os.killpg(0, signal.SIGKILL)  # This rank and its worker, which are a session of their own.

    def run(ranks, dies_after=None):
        context = multiprocessing.get_context("fork")
        processes = [context.Process(target=train, args=[rank, ranks, dies_after]) for rank in range(ranks)]
        for process in processes:
            process.start()
        for process in processes:
            process.join(120)
            assert process.exitcode == (0 if dies_after is None else -signal.SIGKILL)
        return [
            first for rank in range(ranks) for first in torch.load(tmp_path / f"{rank} of {ranks}")["seen"]
        ]

    before = run(2, dies_after=4)
    assert len(before) == 24
    assert sorted(before + run(3)) == list(range(60))


@pytest.mark.release
def test_from_torch_reads_it_in_a_blend(cluster, spread, tmp_path):
    blend = rts.Blend([spread(cache_dir=tmp_path / "cache", cache_limit="1MB")])
    rows = rts.from_torch(blend, shuffle=True).take_all()
    assert sorted(int(row["input_ids"][0]) for row in rows) == list(range(60))
