"""What only the Ray engine does."""

import os
import signal
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

import ray_torchsource as rts
from ray_torchsource._jobs import on_ray
from tests._jobs.data import Numbers, Photos, Shade, column, linear, read_by_all, snapshot, write_photo


def rows(cluster, ids):
    return cluster.data.from_items(
        [{"id": n, "x": np.full(2, n, np.float32)} for n in ids], override_num_blocks=4
    )


def test_write_parquet_gives_one_schema_and_no_row_twice(cluster, tmp_path, small_parts):
    def padded(batch):
        return {"key": batch["id"] // 2, "y": np.ones((len(batch["id"]), 2, 1 + batch["id"].max() // 10))}

    def data(ids):
        return rows(cluster, ids).map_batches(padded)

    out = tmp_path / "out"
    assert rts.write_parquet(data(range(40)), out).rows == 40
    expected = [{"key": n // 2, "y": [[1.0] * (1 + n // 10)] * 2} for n in range(40)]
    assert all(found == expected for found in read_by_all(out).values())
    before = snapshot(out)
    assert rts.write_parquet(data(range(40)), out).new_rows == 0
    with pytest.raises(ValueError, match="the data has changed"):
        rts.write_parquet(data(range(2, 42)), out)
    assert snapshot(out) == before
    for path in out / "_SUCCESS", *out.glob("part-000003-*"):
        path.unlink()
    assert rts.write_parquet(data(range(40)), out).to_arrow().to_pylist() == expected


@pytest.mark.parametrize("key", ["id", None])
def test_a_ray_dataset_is_scored_and_resumed(key, cluster, tmp_path):
    for count in 20, 30:
        result = rts.predict(linear(), rows(cluster, range(count)), tmp_path / "out", key=key, device="cpu")
    assert (column(result), result.new_rows) == ({n: [3.0 * n] for n in range(30)}, 10)
    with pytest.raises(ValueError, match="overwrite=True"):
        rts.predict(
            linear(),
            rows(cluster, range(40)),
            tmp_path / "out",
            key=key,
            device="cpu",
            postprocess=lambda y, _: -y,
        )


def test_workers_write_to_s3_from_a_stage_of_gpu_actors(cluster, s3, monkeypatch):
    monkeypatch.setattr(on_ray, "_DRIVERS_BYTES", 0)
    result = rts.predict(linear(), Numbers, s3.uri("jobs/gpu"), batch_size=4)
    assert column(result) == {n: [3.0 * n] for n in range(50)}


def test_parts_too_large_for_the_driver_and_small_ones_make_one_result(cluster, tmp_path, small_parts):
    def wide(output, batch):
        return [torch.full((100_000 if value < 24 else 1,), value) for value in output[:, 0].tolist()]

    result = rts.predict(
        linear(), Numbers(100), tmp_path / "out", postprocess=wide, batch_size=4, device="cpu"
    )
    found = {key: (len(row), set(row)) for key, row in column(result).items()}
    assert found == {n: (100_000 if n < 8 else 1, {3.0 * n}) for n in range(100)}


def test_files_that_appear_while_the_job_starts_are_never_given_others_keys(cluster, tmp_path):
    for n in range(2, 12):
        write_photo(tmp_path / "in", n)

    def changing():
        photos = Photos(tmp_path / "in")
        (tmp_path / "in/a/0010.png").unlink(missing_ok=True)
        write_photo(tmp_path / "in", 0)
        return photos

    with pytest.raises(ValueError, match="other samples than the one whose keys were listed"):
        rts.predict(Shade(), changing, device="cpu")


@pytest.mark.release
def test_a_scoring_worker_that_is_killed_costs_no_row(cluster, tmp_path):
    def dying(output, batch):
        if len(output) > 1 and torch.any(output == 90) and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return output

    result = rts.predict(linear(), Numbers(), tmp_path / "out", postprocess=dying, batch_size=2, device="cpu")
    assert column(result) == {n: [3.0 * n] for n in range(50)} and (tmp_path / "killed").exists()


def test_a_job_prints_its_summary_and_none_of_ray_datas_notices(cluster, tmp_path, capsys):
    rts.predict(linear(), Numbers(), tmp_path / "out", device="cpu")
    printed = capsys.readouterr().err
    assert "50 new" in printed
    assert "INFO" not in printed
    assert "Progress bars disabled" not in printed


def test_ray_never_joins_blocks_whose_outputs_differ_in_type(cluster):
    def ever_wider(output, batch):
        return output.repeat(1, 1 + int(output[0, 0]) // 24)

    result = rts.predict(linear(), Numbers(400), postprocess=ever_wider, batch_size=1, device="cpu")
    assert column(result) == {n: [3.0 * n] * (1 + n // 8) for n in range(400)}


def test_ray_never_cuts_the_blocks_of_a_stream_with_one_shard(cluster):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return (torch.full((2,), float(n)) for n in range(50))

    result = rts.predict(linear(), Stream, sharding="none", device="cpu")
    assert column(result) == {n: [3.0 * n] for n in range(50)}


def test_a_worker_init_fn_sets_up_each_workers_dataset(engine):
    scale = [1]

    class Opened(Numbers):
        def __getitem__(self, index):
            return scale[0] * self.handles[get_worker_info().id] * super().__getitem__(index)[0]

    def init(worker):
        scale[0] = 10
        get_worker_info().dataset.handles = {worker: 10}

    loader = DataLoader(Opened(20), batch_size=4, num_workers=2, worker_init_fn=init)
    result = rts.predict(linear(), loader, device="cpu", engine=engine)
    assert column(result) == {n: [300.0 * n] for n in range(20)}


def test_a_job_whose_function_cannot_be_pickled_runs_on_this_machine(cluster, caplog):
    lock = threading.Lock()

    def locked(output, batch):
        with lock:
            return -output

    result = rts.predict(linear(), Numbers(4), postprocess=locked, num_workers=0)
    assert column(result) == {n: [-3.0 * n] for n in range(4)}
    assert "cannot be sent to Ray's workers: postprocess" in caplog.text
