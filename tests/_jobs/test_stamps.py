"""Every row knows what it was made from, so a rerun replaces what has changed, or is refused."""

import io
import shutil
import tarfile

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import ray_torchsource as rts
from tests._jobs.data import Logged, Numbers, Stream, column, contents, linear, predict, snapshot

EDITED = range(61, 141)


def values(edited):
    return [n + 1000.0 * (n in edited) for n in range(200)]


class Wrapper:
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 200

    def __getitem__(self, index):
        return {"id": f"r{index}", "x": np.full(2, self.read(index), np.float32)}


def table(numbers):
    return pd.DataFrame(
        {"id": [f"r{n}" for n in range(200)], "x": [np.full(2, n, np.float32) for n in numbers]}
    )


def hugging_face(numbers, folder):
    import datasets

    return datasets.Dataset.from_pandas(table(numbers)).with_format("torch")


def frame(numbers, folder):
    rows = pd.DataFrame({"x": numbers})
    return Wrapper(lambda index: rows.x[index])


def memmap(numbers, folder):
    np.save(folder / "x.npy", numbers)
    return Wrapper(np.load(folder / "x.npy", mmap_mode="r").__getitem__)


def files(numbers, folder):
    for n, number in enumerate(numbers):
        (folder / f"{n}.txt").write_text(str(number))
    return Wrapper(lambda index: float((folder / f"{index}.txt").read_text()))


def parquet(numbers, folder):
    table(numbers).to_parquet(folder / "in.parquet", row_group_size=64)
    return rts.ParquetDataset(folder / "in.parquet")


class Rows(torch.utils.data.IterableDataset):
    def __init__(self, numbers, folder):
        self.numbers = numbers

    def __iter__(self):
        return map(Wrapper(self.numbers.__getitem__).__getitem__, range(200))


KINDS = {
    "hugging face": hugging_face,
    "frame": frame,
    "memmap": memmap,
    "dict": lambda numbers, folder: Wrapper(dict(enumerate(numbers)).get),
    "files": files,
    "parquet": parquet,
    "stream": Rows,
}
ON_EITHER = [(kind, "local") for kind in KINDS] + [(kind, "ray") for kind in ("dict", "parquet", "stream")]


def job(call, data, out, **options):
    if call == "export":
        return rts.export(data, out, **{"engine": "local", **options})
    return predict(linear(), data, out, **options)


@pytest.mark.parametrize("call", ["predict", "export"])
@pytest.mark.parametrize(("kind", "engine"), ON_EITHER, indirect=["engine"])
@pytest.mark.usefixtures("no_workers")
def test_edited_rows_are_replaced_by_their_keys_and_refused_by_their_indices(kind, engine, call, tmp_path):
    for key in "id", None:
        job(call, KINDS[kind](values(()), tmp_path), tmp_path / str(key), key=key)
    data, before = KINDS[kind](values(EDITED), tmp_path), contents(tmp_path / "None")
    with pytest.raises(ValueError, match=r"as its keys, and the data has changed: sample 61 .*key="):
        job(call, data, tmp_path / "None", engine=engine)
    assert contents(tmp_path / "None") == before

    result = job(call, data, tmp_path / "id", key="id", engine=engine)
    found = column(result, "x" if call == "export" else "predictions")
    assert found == {f"r{n}": [x, x] if call == "export" else [3 * x] for n, x in enumerate(values(EDITED))}
    assert (result.rows, result.new_rows) == (200, 80)


@pytest.mark.parametrize("edited", [0, 100, 199])
@pytest.mark.usefixtures("no_workers")
def test_one_edited_row_is_replaced_wherever_it_is(edited, tmp_path):
    predict(linear(), frame(values(()), tmp_path), tmp_path / "out", key="id")
    result = predict(linear(), frame(values([edited]), tmp_path), tmp_path / "out", key="id")
    assert (result.new_rows, column(result)[f"r{edited}"]) == (1, [3.0 * edited + 3000])


def test_a_parquet_datasets_keys_are_its_row_numbers(engine, tmp_path):
    pd.DataFrame({"x": [np.full(2, n, np.float32) for n in range(1000)]}).to_parquet(tmp_path / "in.parquet")
    data = rts.ParquetDataset(tmp_path / "in.parquet", shuffle=True)
    found = column(predict(linear(), data, engine=engine, num_shards=3))
    assert list(found.items()) == [(n, [3.0 * n]) for n in range(1000)]


def ray_rows(cluster, numbers):
    rows = [{"x": np.full(2, number, np.float32)} for number in numbers]
    return cluster.data.from_items(rows, override_num_blocks=4)


class Seen(Logged, nn.Module):
    def forward(self, x):
        for row in x:
            self.note(int(row[0]))
        return x[:, :1] * 3


@pytest.mark.parametrize("call", ["predict", "write_parquet"])
def test_a_ray_dataset_gets_a_deleted_part_back_and_is_refused_once_edited(
    call, cluster, tmp_path, small_parts
):
    (model := Seen()).log = tmp_path / "log"

    def run(numbers):
        if call == "predict":
            return predict(model, ray_rows(cluster, numbers), tmp_path / "out", engine="ray", batch_size=5)
        return rts.write_parquet(ray_rows(cluster, numbers), tmp_path / "out")

    numbers = [n if n % 10 else 0 for n in range(80)]  # Some rows are equal.
    expected = run(numbers).to_arrow().to_pylist()
    model.fetched()
    (middle,) = (tmp_path / "out").glob("part-000001-*")
    middle.unlink()
    result = run(numbers)
    assert sorted(map(str, result.to_arrow().to_pylist())) == sorted(map(str, expected))
    assert result.new_rows == 20 and len(set(model.fetched())) < 60
    before = contents(tmp_path / "out")
    with pytest.raises(ValueError, match="the data has changed: sample 33"):
        run([*numbers[:33], 99, *numbers[34:]])
    assert contents(tmp_path / "out") == before


class Versioned(Logged):
    def __init__(self, versions, log):
        self.versions, self.log = versions, log

    def __len__(self):
        return len(self.versions)

    def __getitem__(self, index):
        self.note(index)
        return {
            "id": index,
            "x": torch.full((2,), float(index + self.versions[index])),
            "v": self.versions[index],
        }


BY_FUNCTIONS = {"key": lambda data, index: index, "stamp": lambda data, index: data.versions[index]}


@pytest.mark.parametrize("options", [BY_FUNCTIONS, {"key": "id", "stamp": "v"}], ids=["functions", "fields"])
def test_a_stamp_says_which_rows_to_replace(options, engine, tmp_path, capsys):
    predict(linear(), Versioned([0] * 40, None), tmp_path / "out", batch_size=4, **options)
    data = Versioned([0] * 30 + [7] + [0] * 10, tmp_path / "log")
    result = predict(linear(), data, tmp_path / "out", engine=engine, **options)
    assert column(result) == {n: [3.0 * (n + 7 * (n == 30))] for n in range(41)} and result.new_rows == 2
    assert len(set(data.fetched())) == (2 + 4 if options is BY_FUNCTIONS else 41)
    assert "stamp=" not in capsys.readouterr().err


@pytest.mark.parametrize("options", [BY_FUNCTIONS, {"key": "id", "stamp": "v"}], ids=["functions", "fields"])
@pytest.mark.usefixtures("no_workers")
def test_the_summary_names_stamp_and_changing_over_to_it_costs_no_scoring(options, tmp_path, capsys):
    out, data = tmp_path / "out", Versioned([0] * 40, tmp_path / "log")
    for _ in range(2):
        predict(linear(), data, out, key=options["key"], batch_size=4)
    assert "took a read of 40 samples" in (printed := capsys.readouterr().err) and "stamp=" in printed
    data.versions[9] = 1
    assert predict(linear(), data, out, **options).new_rows == 1
    data.fetched()
    before = snapshot(out)
    assert predict(linear(), data, out, **options).new_rows == 0 and snapshot(out) == before
    assert len(set(data.fetched())) == (4 if options is BY_FUNCTIONS else 40)
    assert predict(linear(), data, out, key=options["key"]).new_rows == 0


@pytest.mark.parametrize("key", [None, "id"])
def test_an_unfinished_folder_goes_on_and_fetches_only_a_few_finished_samples(key, engine, tmp_path, capsys):
    class Stopping(Versioned):
        def __getitem__(self, index):
            assert index != 150
            return super().__getitem__(index)

    with pytest.raises(rts.SampleError):
        predict(linear(), Stopping([0] * 200, None), tmp_path / "out", key=key, batch_size=5)
    done = len(pd.read_parquet(tmp_path / "out"))
    data = Versioned([0] * 200, tmp_path / "log")
    result = predict(linear(), data, tmp_path / "out", key=key, engine=engine)
    assert (column(result), result.new_rows) == ({n: [3.0 * n] for n in range(200)}, 200 - done)
    assert len(set(data.fetched())) <= 200 - done + 8 and done >= 149
    assert "call it once more" in capsys.readouterr().err


def test_samples_that_moved_while_a_job_was_stopped_are_found_by_their_keys(tmp_path):
    def rows(ids):
        return [n if n is None else {"id": n, "x": torch.full((2,), float(n))} for n in ids]

    with pytest.raises(rts.SampleError):
        predict(linear(), rows([*range(60), *[None] * 40]), tmp_path / "out", key="id", batch_size=5)
    ids = list(range(100))
    ids[17], ids[80] = 80, 17
    result = predict(linear(), rows(ids), tmp_path / "out", key="id", batch_size=5)
    assert (column(result), result.new_rows) == ({n: [3.0 * n] for n in range(100)}, 40)


@pytest.mark.parametrize("kind", [list, Stream])
def test_prune_removes_the_rows_whose_key_has_gone(kind, engine, tmp_path):
    def run(ids, **options):
        data = Stream(ids) if kind is Stream else list(Stream(ids))
        return predict(linear(), data, tmp_path / "out", key="id", **options)

    run(range(20))
    assert (kept := run(range(5, 25))).gone_rows == 5 and kept.rows == 25
    result = run(range(7, 25), prune=True, engine=engine)
    assert column(result) == {f"r{n}": [3.0 * n] for n in range(7, 25)}
    assert (result.new_rows, result.gone_rows, result.pruned_rows) == (0, 0, 7)


@pytest.mark.usefixtures("no_workers")
def test_with_indices_as_keys_rows_can_be_appended_and_the_last_ones_pruned(tmp_path):
    assert [predict(linear(), Numbers(n), tmp_path / "out").new_rows for n in (10, 15, 12)] == [10, 5, 0]
    assert list(column(predict(linear(), Numbers(12), tmp_path / "out", prune=True))) == list(range(12))


def test_augmented_samples_keep_their_digests_under_the_recorded_seed(engine, tmp_path):
    class Augmented(Numbers):
        def __getitem__(self, index):
            return torch.rand(2) + np.random.rand()

    first = column(predict(linear(), Augmented(20), tmp_path / "out", seed=5))
    result = predict(linear(), Augmented(30), tmp_path / "out", engine=engine)
    assert result.new_rows == 10 and column(result) == column(predict(linear(), Augmented(30), seed=5))
    assert first.items() <= column(result).items()


@pytest.mark.parametrize("way_out", [{"verify": False}, {"stamp": lambda data, index: 0}])
@pytest.mark.release_on_ray
def test_data_that_cannot_be_seeded_is_scored_once_and_then_needs_a_stamp(way_out, engine, tmp_path):
    class Noisy(Numbers):
        def __getitem__(self, index):
            return torch.from_numpy(np.random.default_rng().random(2, np.float32))

    first = column(predict(linear(), Noisy(20), tmp_path / "out"))
    with pytest.raises(ValueError, match=r"cannot be seeded.*stamp=.*verify=False"):
        predict(linear(), Noisy(20), tmp_path / "out", engine=engine)
    for length in 25, 30:
        result = predict(linear(), Noisy(length), tmp_path / "out", **way_out)
        assert result.new_rows == 5 and first.items() <= column(result).items()


def test_a_row_that_holds_its_index_follows_its_sample(tmp_path):
    for ids in range(10), [99, *range(10)]:
        result = predict(linear(), list(Stream(ids)), tmp_path / "out", key="id", index_column="at")
    assert column(result, "at") == {f"r{n}": at for at, n in enumerate(ids)}


def test_the_same_web_dataset_shards_in_another_folder_are_accepted(tmp_path):
    import webdataset

    (tmp_path / "here").mkdir()
    with tarfile.open(tmp_path / "here" / "0.tar", "w") as archive:
        for n in range(12):
            np.save(content := io.BytesIO(), np.full(2, n, np.float32))
            (member := tarfile.TarInfo(f"s{n}.npy")).size = content.tell()
            archive.addfile(member, io.BytesIO(content.getvalue()))
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    for folder, new_rows in ("here", 12), ("there", 0):
        data = webdataset.WebDataset(str(tmp_path / folder / "0.tar"), shardshuffle=False).decode()
        assert predict(linear(), data, tmp_path / "out", key="__key__").new_rows == new_rows


def test_after_edits_the_model_sees_those_rows_and_one_batch_more(engine, tmp_path):
    (model := Seen()).log = tmp_path / "log"
    predict(model, Versioned([0] * 2000, None), tmp_path / "out", key="id", batch_size=16)
    model.fetched()
    data = Versioned([5000 * (n % 100 == 50) for n in range(2000)], None)
    assert predict(model, data, tmp_path / "out", key="id", batch_size=16, engine=engine).new_rows == 20
    seen = sorted(map(int, model.fetched()))
    assert seen == [*range(16), *range(5050, 7000, 100)]


def dropping_the_first(batch):
    return {name: column[batch["id"] != 0][::-1] for name, column in batch.items()}


@pytest.mark.parametrize("stamp", [None, "v", BY_FUNCTIONS["stamp"]])
def test_a_row_keeps_its_own_stamp_where_a_preprocessor_drops_and_moves_rows(stamp, tmp_path):
    checkpoint = rts.TorchCheckpoint.from_model(linear(), preprocessor=rts.BatchMapper(dropping_the_first))
    predict(checkpoint, Versioned([0] * 9, None), tmp_path / "out", key="id", stamp=stamp)
    versions = [0, 0, 0, 97, 0, 0, 0, 0, 0]
    result = predict(checkpoint, Versioned(versions, None), tmp_path / "out", key="id", stamp=stamp)
    assert (column(result), result.new_rows) == ({n: [3.0 * (n + versions[n])] for n in range(1, 9)}, 1)


def test_a_preprocessor_may_drop_rows_of_a_hugging_face_table_with_a_key():
    import datasets

    checkpoint = rts.TorchCheckpoint.from_model(linear(), preprocessor=rts.BatchMapper(dropping_the_first))
    data = datasets.Dataset.from_dict({"id": range(5), "x": [[float(n)] * 2 for n in range(5)]})
    assert column(predict(checkpoint, data.with_format("torch"), key="id")) == {
        n: [3.0 * n] for n in range(1, 5)
    }


def test_a_resumed_job_keeps_the_row_of_a_sample_that_another_has_replaced(tmp_path):
    def run(ids):
        return predict(linear(), list(Stream(ids)), tmp_path / "out", key="id", stamp=lambda _, at: ids[at])

    run(range(100))
    (tmp_path / "out" / "_SUCCESS").unlink()
    result = run([*range(70), 1000, *range(71, 100)])
    assert (result.rows, result.new_rows, result.gone_rows) == (101, 1, 1)


def test_a_folder_whose_rows_are_all_pruned_takes_any_model(tmp_path):
    predict(linear(), Numbers(5), tmp_path / "out")
    assert predict(linear(), Numbers(0), tmp_path / "out", prune=True).rows == 0
    result = predict(linear(), Numbers(2), tmp_path / "out", keep=[], postprocess=lambda y, _: {"y": y[:, 0]})
    assert result.to_arrow().to_pylist() == [{"key": 0, "y": 0.0}, {"key": 1, "y": 3.0}]


def test_a_ray_dataset_may_have_a_stamp_that_repeats(cluster, tmp_path):
    rows = [{"x": np.full(2, n, np.float32), "day": n % 7} for n in range(30)]
    for count in 20, 30:
        data = cluster.data.from_items(rows[:count], override_num_blocks=2)
        result = predict(linear(), data, tmp_path / "out", stamp="day", batch_size=8, engine="ray")
    assert (column(result), result.new_rows) == ({n: [3.0 * n] for n in range(30)}, 10)


@pytest.mark.release
def test_write_parquet_of_one_large_block_can_be_run_again(cluster, tmp_path):
    import pyarrow as pa

    data = cluster.data.from_arrow(pa.table({"n": range(50), "blob": [bytes(4_200_000)] * 50}))
    assert [rts.write_parquet(data, tmp_path / "out").new_rows for _ in range(2)] == [50, 0]
