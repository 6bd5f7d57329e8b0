"""`expand=`: a sample gives any number of rows, which are all there or none."""

import io
import multiprocessing
import os
import random
import tarfile
import tracemalloc
import weakref

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

import ray_torchsource as rts
from ray_torchsource._datasets.media import video as media_video
from ray_torchsource._jobs import sizing
from ray_torchsource._jobs.expanding import pieces
from ray_torchsource._store import place
from tests._datasets.media import video
from tests._jobs.data import contents, predict, read_by_all, snapshot
from tests._jobs.expanding.data import (
    BAD,
    BAD_IN_EXPAND,
    BAD_IN_MODEL,
    ENDS_ITS_PROCESS,
    Doubles,
    Streamed,
    by_the_loop,
    chunks_of,
    documents,
    masked,
    outputs_in,
    padded,
    with_rows,
)

each_engine = pytest.mark.parametrize(
    "engine", ["local", pytest.param("ray", marks=pytest.mark.release)], indirect=True
)


def score(data, out=None, **options):
    usual = {"key": "id", "expand": chunks_of, "collate_fn": padded, "batch_size": 4, "num_workers": 0}
    return predict(Doubles(), data, out, **usual | options)


def export(data, out, **options):
    return rts.export(data, out, **{"engine": "local", "num_workers": 0} | options)


@each_engine
@pytest.mark.parametrize("holder", [list, Streamed])
def test_each_chunk_gets_a_row_in_the_datasets_order(engine, holder, tmp_path):
    samples = documents(a=range(5), b=[], c=range(100, 300), d=[7], e=[])
    result = score(holder(samples), tmp_path, engine=engine, num_workers=2, collate_fn=masked)
    table = result.to_arrow()
    assert table.column_names == ["key", "chunk", "predictions", "note"]
    assert list(outputs_in(table).items()) == list(with_rows(by_the_loop(samples)).items())
    assert (result.rows, result.new_rows, result.failed) == (206, 206, {})
    assert pd.read_parquet(tmp_path)["note"][5] == "number 100"


def test_rows_can_stay_in_memory():
    samples = documents(a=[], b=range(50), c=[3])
    assert outputs_in(score(samples).to_arrow()) == with_rows(by_the_loop(samples))


def test_a_batch_mixes_the_chunks_of_several_samples():
    def first_of_the_batch(output, batch):
        return output[:1].expand(len(output))

    result = score(documents(a=[1, 2, 3], b=[], c=[4], d=[5, 6], e=[7, 8, 9]), postprocess=first_of_the_batch)
    assert result.to_arrow()["predictions"].to_pylist() == [2] * 4 + [10] * 4 + [18]


@each_engine
def test_a_document_that_is_edited_from_five_chunks_to_two_has_two_rows(engine, tmp_path):
    score(documents(a=range(9), b=range(5), c=[1], d=[2, 3], e=[]), tmp_path, engine=engine)
    today = documents(a=range(9), b=[8, 9], c=[], e=[4], f=[5, 6, 7])
    result = score(today, tmp_path, engine=engine)
    assert outputs_in(result.to_arrow()) == with_rows(by_the_loop(today)) | {"d": [4, 6]}
    assert (result.rows, result.new_rows, result.gone_rows) == (17, 6, 2)
    result = score(today, tmp_path, engine=engine, prune=True)
    assert outputs_in(result.to_arrow()) == with_rows(by_the_loop(today))
    assert (result.rows, result.new_rows, result.pruned_rows) == (15, 0, 2)


class Counting:
    def __init__(self):
        self.expanded = []

    def __call__(self, document):
        self.expanded.append(document["id"])
        return chunks_of(document)


def test_a_sample_without_chunks_is_remembered_as_done(tmp_path):
    expand = Counting()
    assert score(documents(a=[], b=[]), tmp_path, expand=expand).rows == 0
    assert list(pd.read_parquet(tmp_path).columns) == ["key", "chunk"]
    before = snapshot(tmp_path)
    score(documents(a=[], b=[]), tmp_path, expand=expand)
    assert snapshot(tmp_path) == before
    result = score(documents(a=[], b=[], c=[1]), tmp_path, expand=expand)
    assert expand.expanded == ["a", "b", "c"]
    assert outputs_in(result.to_arrow()) == {"c": [2]}
    assert len(pd.read_parquet(tmp_path)) == 1


@each_engine
def test_a_late_bad_chunk_makes_its_sample_one_bad_sample(engine, tmp_path):
    bad = {f"bad{-number}": [*range(70), number, number, *range(70)] for number in BAD}
    samples = documents(a=range(3), **bad, z=range(40))
    with pytest.raises(rts.SampleError, match="key 'bad1', could not be expanded at chunk 70"):
        score(samples, tmp_path, engine=engine, keep="note")
    result = score(samples, tmp_path, engine=engine, keep="note", max_errors=4)
    assert outputs_in(result.to_arrow()) == by_the_loop(samples)
    assert list(result.failed) == list(bad)


def test_the_model_is_spared_the_rest_of_a_bad_sample():
    seen = []

    def noting(output, batch):
        seen.extend(output.tolist())
        return output

    result = score(documents(a=[BAD_IN_MODEL, *range(500)], b=[1]), postprocess=noting, max_errors=1)
    assert outputs_in(result.to_arrow()) == {"b": [2]}
    assert not [output for output in seen if 200 < output < 800]


def test_a_sample_that_fails_today_loses_all_its_rows(tmp_path):
    score(documents(a=range(5), b=[1]), tmp_path)
    result = score(documents(a=[0, BAD_IN_EXPAND], b=[1]), tmp_path, max_errors=1)
    assert outputs_in(result.to_arrow()) == {"b": [2]}
    assert any("5 finished rows were removed" in note for note in result.notes)


def test_a_call_that_fails_on_every_sample_ends_early(tmp_path):
    samples = documents(**{f"d{n}": [1, BAD_IN_MODEL] for n in range(150)})
    with pytest.raises(rts.SampleError, match="samples from across the data"):
        score(samples, tmp_path, max_errors=1000)


@each_engine
@pytest.mark.parametrize("holder", [list, Streamed])
def test_an_expansion_that_ends_its_worker_is_one_bad_sample(engine, holder, tmp_path):
    samples = documents(a=range(200), b=[*range(290), ENDS_ITS_PROCESS], c=range(200), d=[1])
    result = score(holder(samples), tmp_path, engine=engine, num_workers=2, max_errors=1)
    assert outputs_in(result.to_arrow()) == by_the_loop(samples)
    assert list(result.failed) == ["b"]


@pytest.mark.parametrize("holder", [list, Streamed])
def test_a_lost_workers_sample_begins_again(holder, tmp_path):
    def dying_once(document):
        attempt = os.getpid()
        for number in document["numbers"]:
            if number == 150 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os._exit(1)
            yield {"x": torch.tensor([float(number)]), "attempt": attempt}

    samples = documents(a=range(9), b=range(40), c=range(200), d=range(99))
    result = score(holder(samples), tmp_path / "out", expand=dying_once, num_workers=1)
    assert outputs_in(result.to_arrow()) == by_the_loop(samples)
    assert all(len(set(own)) == 1 for own in outputs_in(result.to_arrow(), "attempt").values())


def test_long_samples_are_expanded_side_by_side(tmp_path):
    barrier = multiprocessing.get_context("fork").Barrier(2)

    def in_step(document):
        for number in document["numbers"]:
            if not number % 100:
                barrier.wait(60)
            yield {"x": torch.tensor([float(number)])}

    samples = documents(a=range(401), b=range(401))
    result = score(samples, expand=in_step, num_workers=2)
    assert list(outputs_in(result.to_arrow()).items()) == list(by_the_loop(samples).items())


def test_another_expand_is_refused(tmp_path):
    samples = documents(a=range(5))
    score(samples, tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="This differs: expand"):
        score(samples, tmp_path, expand=lambda document: list(chunks_of(document))[:4])
    with pytest.raises(ValueError, match="This differs: expand"):
        score(samples, tmp_path, expand=None)
    with pytest.raises(ValueError, match="but this call expands none"):
        score(samples, tmp_path, expand=None, version="v1")
    assert contents(tmp_path) == before


def by_the_environment(document):
    numbers = document["numbers"][: int(os.environ["MOST_CHUNKS"])]
    return [{"x": torch.tensor([number + float(os.environ["SHIFT"])])} for number in numbers]


@pytest.mark.parametrize("holder", [list, Streamed])
@pytest.mark.parametrize("call", [score, export])
@pytest.mark.parametrize("change", [("SHIFT", "1"), ("MOST_CHUNKS", "1")])
def test_one_batch_of_chunks_is_made_again(holder, call, change, tmp_path, monkeypatch):
    def run():
        data = holder(documents(a=[1, 2], b=[], c=range(50)))
        return call(data, tmp_path, key="id", expand=by_the_environment)

    monkeypatch.setenv("SHIFT", "0")
    monkeypatch.setenv("MOST_CHUNKS", "99")
    run()
    assert run().new_rows == 0
    monkeypatch.setenv(*change)
    with pytest.raises(ValueError, match="holds other rows than this call gives"):
        run()


def test_a_batch_is_made_again_as_it_was_batched(tmp_path):
    def centred(output, batch):
        return output - output.mean()

    samples = documents(**{f"d{n}": range(n, 3 * n) for n in range(9)})
    score(samples, tmp_path, postprocess=centred, collate_fn=masked)
    assert score(samples, tmp_path, postprocess=centred, collate_fn=masked, batch_size=3).new_rows == 0


def test_rows_without_comparable_stamps_are_compared_with_new_ones(tmp_path):
    score(documents(a=range(9), b=[1, 2], c=[3, 4], d=[], e=[]), tmp_path, stamp="id")
    today = documents(a=range(9), b=[1], c=[3, 5], d=[], e=[6])
    result = score(today, tmp_path)
    assert outputs_in(result.to_arrow()) == with_rows(by_the_loop(today))
    assert result.new_rows == 4


def drawing(document):
    for _ in document["numbers"]:
        yield {"draws": [random.random(), np.random.rand(), torch.rand(()).item()]}


@each_engine
def test_draws_follow_the_key(engine, tmp_path, monkeypatch):
    def draws(samples, name, **options):
        result = export(samples, tmp_path / name, key="id", expand=drawing, **options)
        return outputs_in(result.to_arrow(), "draws")

    samples = documents(a=range(30), b=range(30))
    state = random.getstate()
    first = draws(samples, "first")
    assert random.getstate() == state
    assert len({number for own in first.values() for row in own for number in row}) == 180
    monkeypatch.setattr(sizing, "_UNSCORED_ROWS", 1)
    assert draws(samples[::-1], "second", engine=engine, num_workers=2) == first
    assert draws(samples, "third", seed=1) != first


def test_a_refilled_chunk_keeps_each_of_its_values(tmp_path):
    def refilling(sample):
        chunk = {"x": torch.zeros(2)}
        for number in range(int(sample[0])):
            chunk["x"].fill_(number)
            chunk["n"] = number
            yield chunk

    table = export(TensorDataset(torch.tensor([2, 40])), tmp_path, expand=refilling).to_arrow()
    assert outputs_in(table, "n") == {0: [0, 1], 1: list(range(40))}
    assert outputs_in(table, "x")[1] == [[n, n] for n in range(40)]


def test_a_chunks_own_key_and_chunk_are_kept_where_they_say_more(tmp_path):
    samples = [{"key": "a"}]
    result = export(samples, tmp_path / "same", key="key", expand=lambda sample: [sample | {"chunk": "text"}])
    assert result.to_arrow().to_pylist() == [{"key": "a", "chunk": 0, "sample_chunk": "text"}]
    result = export(samples, tmp_path / "other", key="key", expand=lambda sample: [{"key": "a/1"}])
    assert result.to_arrow().to_pylist() == [{"key": "a", "chunk": 0, "sample_key": "a/1"}]
    with pytest.raises(ValueError, match="an output named 'chunk'"):
        score(documents(a=[1]), postprocess=lambda output, batch: {"chunk": output})


@pytest.mark.parametrize("returned", [None, "text", {"x": 1}, 3])
def test_an_expand_that_returns_one_sample_is_an_error(returned, tmp_path):
    with pytest.raises(rts.SampleError, match="expand must yield samples or return a list of them"):
        export([1], tmp_path, expand=lambda sample: returned)


@pytest.mark.parametrize("expand", ["text", lambda: []])
def test_expand_must_take_a_sample(expand, tmp_path):
    with pytest.raises(TypeError, match="expand must be a function that takes one sample"):
        export([1], tmp_path, expand=expand)


def test_memory_does_not_grow_with_a_samples_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "_MOST_HELD_BYTES", 2**18)
    monkeypatch.setattr(place, "_GROUP_BYTES", 2**18)
    monkeypatch.setattr(sizing, "_UNSCORED_BYTES", 2**18)

    def blocks(sample):
        return ({"x": np.full(2**13, number, np.int32)} for number in range(sample["count"]))

    def peak(out, **counts):
        pool = pa.proxy_memory_pool(usual := pa.default_memory_pool())
        POOLS.append(pool)
        pa.set_memory_pool(pool)
        tracemalloc.start()
        try:
            samples = [{"id": name, "count": count} for name, count in counts.items()]
            export(samples, tmp_path / out, key="id", expand=blocks, prune=True)
            return tracemalloc.get_traced_memory()[1] + pool.max_memory()
        finally:
            tracemalloc.stop()
            pa.set_memory_pool(usual)

    peak("first", a=1)
    assert peak("out", a=1, long=1000) < 2**23  # The rows take four times that.
    assert peak("out", long=1000) < 2**23  # Their part is written again, without the other sample.
    assert pq.read_table(tmp_path / "out", columns=["chunk"])["chunk"].to_pylist() == list(range(1000))


POOLS = []  # A pool must outlive all that it has allocated.


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    root = tmp_path_factory.mktemp("videos")
    for name, frames in ("a.mp4", 75), ("b.mp4", 30), ("c.mp4", 50):
        (root / name).write_bytes(video(times=range(frames)))
    return rts.VideoFolder(root, fps=5)


def brightness(images):
    return images.float().mean((1, 2, 3))


@each_engine
def test_a_job_stores_a_row_for_each_frame(engine, videos, tmp_path):
    frames = {sample["path"]: list(sample["video"]) for sample in videos}
    result = predict(brightness, videos, tmp_path, engine=engine, inputs="image", num_workers=2)
    assert outputs_in(result.to_arrow(), "seconds") == {
        path: [frame["seconds"] for frame in own] for path, own in frames.items()
    }
    expected = brightness(torch.stack([frame["image"] for own in frames.values() for frame in own]))
    assert result.to_arrow()["predictions"].to_pylist() == pytest.approx(expected.tolist())
    assert predict(brightness, videos, tmp_path, engine=engine, inputs="image").new_rows == 0


def test_a_users_expand_gets_each_frame_also_through_a_subset(videos, tmp_path):
    def halves(frame):
        return [{"half": half, "seconds": frame["seconds"]} for half in frame["image"].chunk(2, 1)]

    rows = export(Subset(videos, [1]), tmp_path, expand=halves).to_pandas()
    expected = [half for frame in videos[1]["video"] for half in frame["image"].chunk(2, 1)]
    assert list(rows["chunk"]) == list(range(len(expected))) and set(rows["key"]) == {"b.mp4"}
    assert np.array_equal(np.stack(rows["half"]), torch.stack(expected))


@pytest.mark.release
@pytest.mark.parametrize("key", ["id", None])
def test_a_ray_dataset_is_expanded(cluster, key, tmp_path):
    import ray.data

    def run(samples):
        data = ray.data.from_arrow(
            [pa.Table.from_pylist(samples[at : at + 2]) for at in range(0, len(samples), 2)]
        )
        return score(data, tmp_path, key=key, engine="ray", num_workers=None, max_errors=1)

    samples = documents(a=range(70), b=[], c=[*range(40), BAD_IN_MODEL], d=[1], e=[2, 3], f=range(50))
    names = {sample["id"]: sample["id"] if key else number for number, sample in enumerate(samples)}
    assert run(samples[:4]).rows == 71
    result = run(samples)
    expected = {names[name]: own for name, own in with_rows(by_the_loop(samples)).items()}
    assert outputs_in(result.to_arrow()) == expected
    assert (result.new_rows, list(result.failed)) == (52, [names["c"]])


@pytest.mark.parametrize("holder", [list, Streamed])
def test_a_limit_counts_samples(holder, tmp_path):
    samples = documents(a=range(70), b=[], c=[1, 2], d=range(70), e=[3])
    assert outputs_in(score(holder(samples), tmp_path, limit=3).to_arrow()) == with_rows(
        by_the_loop(samples[:3])
    )
    result = score(holder(samples), tmp_path)
    assert outputs_in(result.to_arrow()) == with_rows(by_the_loop(samples))
    assert result.new_rows == 71


def test_postprocess_gets_the_chunks_as_its_samples():
    def notes(output, batch, samples):
        return [chunk["note"] for chunk in samples]

    result = score(documents(a=range(9), b=[9]), collate_fn=masked, postprocess=notes)
    assert result.to_arrow()["predictions"].to_pylist() == [f"number {n}" for n in range(10)]


def test_videos_at_urls_are_downloaded_one_at_a_time(web, tmp_path, monkeypatch):
    alive = weakref.WeakSet()
    counts = []
    begin = media_video._Download.__init__

    def counted(download, file):
        alive.add(download)
        counts.append(len(alive))
        begin(download, file)

    monkeypatch.setattr(media_video._Download, "__init__", counted)
    web.files.update(dict.fromkeys((f"{n}.mp4" for n in range(20)), video(times=range(3))))
    videos = rts.VideoFolder([web.url(name) for name in web.files], fps=None)
    assert export(videos, tmp_path).new_rows == 60
    assert export(videos, tmp_path).new_rows == 0
    assert max(counts) <= 5  # The batch that is made again has frames of three.


def test_a_tar_samples_key_is_stored_once(tmp_path):
    with tarfile.open(tmp_path / "0.tar", "w") as shard:
        shard.addfile(tarfile.TarInfo("a.txt"), io.BytesIO())
    shards = rts.TarDataset(tmp_path / "0.tar")
    assert export(shards, tmp_path / "plain").to_arrow().to_pylist() == [{"key": "0.tar/a", "txt": b""}]
    expanded = export(shards, tmp_path / "expanded", expand=lambda sample: [sample])
    assert expanded.to_arrow().column_names == ["key", "chunk", "txt"]


def test_every_reader_opens_the_folder(tmp_path, small_parts):
    score(documents(a=[], b=[1, 2], c=[], d=[3]), tmp_path / "out", keep=[])
    expected = [("b", 0, 2), ("b", 1, 4), ("d", 0, 6)]
    for reader, rows in read_by_all(tmp_path / "out").items():
        assert [tuple(row.values()) for row in rows] == expected, reader


def test_threads_fetch_the_samples():
    samples = documents(**{f"d{n}": range(n % 7) for n in range(60)})
    result = score(samples, io_threads=4, num_workers=2)
    assert list(outputs_in(result.to_arrow()).items()) == list(with_rows(by_the_loop(samples)).items())


@pytest.mark.release
def test_a_checkpoints_preprocessor_gets_the_chunks(tmp_path):
    def ones(document):
        return [{"x": np.full(1, number, np.float32)} for number in document["numbers"]]

    preprocessor = rts.BatchMapper(lambda batch: {"x": batch["x"] + 1}, batch_format="numpy")
    checkpoint = rts.TorchCheckpoint.from_model(Doubles(), preprocessor=preprocessor)
    samples = documents(a=range(50), b=[], c=[7])
    for new_rows in 51, 0:
        result = predict(checkpoint, samples, tmp_path, key="id", expand=ones, num_workers=0)
        assert outputs_in(result.to_arrow()) == {"a": list(range(2, 102, 2)), "c": [16]}
        assert result.new_rows == new_rows


@pytest.mark.release
def test_the_folder_may_be_on_s3(s3, monkeypatch):
    monkeypatch.setattr(pieces, "_MOST_HELD_BYTES", 0)
    out = s3.uri("expanded")
    score(documents(a=range(99), b=[], c=range(5)), out)
    today = documents(a=range(99), b=[], c=[1, 2])
    assert outputs_in(score(today, out).to_arrow()) == with_rows(by_the_loop(today))
