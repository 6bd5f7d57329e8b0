"""What every kind of dataset promises, through `from_torch`, `setup_dataloader`, `predict` and `export`.

A kind is a function of a folder that builds a dataset of the numbers 0 to N - 1, shuffled where it is a
stream. To add one, add its line to KINDS. A kind of bad sample is a line of BAD_SAMPLES, and another way to
read a dataset is a line of DOORS.
"""

import multiprocessing
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

import ray_torchsource as rts
from ray_torchsource._datasets.kinds import is_map_style
from ray_torchsource._reading.streams import ADAPTERS, adapter_for
from tests import kinds
from tests.kinds import FLAWED, N

KINDS = {
    "map-style": (kinds.map_style, "auto"),
    "TensorDataset": (kinds.tensors, "auto"),
    "Nanoset": (kinds.nanoset, "auto"),
    "Packed": (kinds.packed, "auto"),
    "ParquetDataset": (kinds.parquet, "auto"),
    "TarDataset": (kinds.tar, "auto"),
    "Files": (kinds.files, "auto"),
    "ImageFolder": (kinds.image_folder, "auto"),
    "AudioFolder": (kinds.audio_folder, "auto"),
    "Hugging Face stream": (kinds.hugging_face, "auto"),
    "DataPipe": (kinds.datapipe, "auto"),
    "WebDataset": (kinds.web_dataset, "worker_info"),
    "stream that shards itself": (kinds.SelfSharding, "worker_info"),
    "plain stream": (kinds.Plain, "auto"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return kinds.write_files(tmp_path_factory.mktemp("kinds"))


@pytest.fixture(params=KINDS)
def kind(request, folder):
    build, sharding = KINDS[request.param]
    return partial(build, folder), sharding


def assert_two_whole_epochs(first, second):
    assert sorted(first) == sorted(second) == list(range(N))
    assert first != second


def test_every_adapter_has_a_kind(folder):
    streams = [(build(folder), sharding) for build, sharding in KINDS.values()]
    assert {adapter_for(*stream) for stream in streams if not is_map_style(stream[0])} == set(ADAPTERS)


def test_from_torch(cluster, kind):
    build, sharding = kind

    def read(**options):
        shuffle = is_map_style(build())
        return rts.from_torch(build, shuffle=shuffle, sharding=sharding, seed=3, **options)

    def epoch(data):
        return [kinds.number(row) for row in data.iter_rows()]

    data = read()
    first, second = epoch(data), epoch(data)
    assert_two_whole_epochs(first, second)
    # A read resumes by running its tasks again, so every step of a second attempt must be the first's.
    assert epoch(read(epoch=1)) == second


@pytest.mark.parametrize("workers", [0, 2])
def test_setup_dataloader(kind, workers, monkeypatch):
    build, sharding = kind

    def setup():
        dataset = build()
        loader = DataLoader(
            dataset, 5, shuffle=is_map_style(dataset) or None, num_workers=workers, collate_fn=kinds.numbers
        )
        return rts.setup_dataloader(loader, sharding=sharding, uneven="exact", seed=3)

    def epoch(loader):
        return [number for batch in loader for number in batch]

    loader = setup()
    first, seen, saved = epoch(loader), [], [([], loader.state_dict())]
    for batch in loader:
        seen = seen + batch
        saved.append((seen, loader.state_dict()))
    assert_two_whole_epochs(first, seen)
    assert epoch(setup()) == first
    for before, state in saved:
        resumed = setup()
        resumed.load_state_dict(state)
        assert before + epoch(resumed) == seen

    shares = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        shares.append(epoch(setup()))
    assert all(shares)
    assert sorted(shares[0] + shares[1]) == list(range(N))


@pytest.mark.release
def test_a_loaders_workers_may_come_from_a_forkserver(kind):
    build, sharding = kind
    multiprocessing.set_forkserver_preload(["ray_torchsource._setup_dataloader", "tests.kinds"])

    def epochs(method):
        options = {"num_workers": 2, "multiprocessing_context": method, "persistent_workers": True}
        dataset = build()
        loader = DataLoader(dataset, 5, is_map_style(dataset) or None, collate_fn=kinds.numbers, **options)
        loader = rts.setup_dataloader(loader, sharding=sharding, seed=3, max_errors=1)
        return list(loader), list(loader), loader.state_dict()

    assert epochs("forkserver") == epochs("fork")


@pytest.mark.release
def test_a_jobs_workers_may_be_spawned(kind, tmp_path, monkeypatch, caplog):
    build, sharding = kind
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none=False: "spawn")
    found = through_predict(build, tmp_path, "local", sharding=sharding, num_workers=1)
    assert sorted(found) == list(range(N))
    assert "without workers" not in caplog.text


def through_from_torch(build, out, engine, **options):
    return kinds.numbers(rts.from_torch(build, **options).iter_rows())


def through_the_loader(build, out, engine, workers=0, **options):
    loader = DataLoader(build(), 4, num_workers=workers, collate_fn=kinds.numbers)
    return [number for batch in rts.setup_dataloader(loader, **options) for number in batch]


def through_predict(build, out, engine, **options):
    model = torch.nn.Identity()
    result = rts.predict(model, build, out, engine=engine, collate_fn=kinds.collated_numbers, **options)
    return result.to_arrow()["predictions"].to_pylist()


def through_export(build, out, engine, **options):
    result = rts.export(build, out, engine=engine, **options)
    return kinds.numbers(result.to_arrow().drop_columns("key").to_pylist())


DOORS = {
    "from_torch": (through_from_torch, "ray"),
    "loader": (through_the_loader, "local"),
    "loader with workers": (partial(through_the_loader, workers=2), "local"),
    **{f"predict{where}": (through_predict, engine) for engine, where in kinds.ENGINES.items()},
    **{f"export{where}": (through_export, engine) for engine, where in kinds.ENGINES.items()},
}
BAD_SAMPLES = {
    "raises": (kinds.ByIndex, kinds.raises),
    "raises in __getitems__": (kinds.ByBatch, kinds.raises),
    "None": (kinds.ByIndex, kinds.is_none),
    "None in __getitems__": (kinds.ByBatch, kinds.is_none),
    "None in a stream": (kinds.Streamed, kinds.is_none),
    "cut-off image": (kinds.ByIndex, kinds.is_a_cut_off_image),
    "cut-off image in __getitems__": (kinds.ByBatch, kinds.is_a_cut_off_image),
    "cut-off image in a stream": (kinds.Streamed, kinds.is_a_cut_off_image),
}

# A job on Ray takes seconds to start, so those doors are left to `make release`.
each_door = pytest.mark.parametrize(
    ("door", "engine"),
    [
        pytest.param(door, engine, id=door, marks=[pytest.mark.release] if door.endswith("on Ray") else [])
        for door, (_, engine) in DOORS.items()
    ],
    indirect=["engine"],
)


@pytest.fixture
def read(door, engine, tmp_path):
    """A function from a dataset's factory and options to the sorted numbers that arrive."""
    through, _ = DOORS[door]
    return lambda build, **options: sorted(through(build, tmp_path / "out", engine, **options))


ALL_BUT_THE_FLAWED = [n for n in range(N) if n != FLAWED]


@each_door
def test_each_sample_arrives_once(read, kind):
    build, sharding = kind
    assert read(build, sharding=sharding) == list(range(N))


@pytest.mark.parametrize("engine", ["local", pytest.param("ray", marks=pytest.mark.release)], indirect=True)
@pytest.mark.parametrize("through", [through_predict, through_export])
@pytest.mark.parametrize("table", [kinds.data_frame, kinds.csv_file])
def test_each_row_of_a_table_arrives_once(table, through, engine, folder, tmp_path):
    """Only the jobs take a table."""
    assert through(table(folder), tmp_path / "out", engine) == list(range(N))


@pytest.mark.parametrize("engine", ["local", pytest.param("ray", marks=pytest.mark.release)], indirect=True)
def test_each_sample_is_expanded_once(kind, engine, tmp_path):
    build, sharding = kind
    rows = rts.export(build, tmp_path, expand=kinds.twice, engine=engine, sharding=sharding).to_pandas()
    assert sorted(zip(rows["n"], rows["chunk"], strict=True)) == [
        (n, chunk) for n in range(N) for chunk in (0, 1)
    ]
    assert rows["key"].nunique() == N


@pytest.mark.parametrize("engine", ["local", pytest.param("ray", marks=pytest.mark.release)], indirect=True)
@pytest.mark.parametrize(
    "job", [partial(rts.predict, torch.nn.Identity()), rts.export], ids=["predict", "export"]
)
def test_each_frame_of_a_video_arrives_once(job, engine, folder, tmp_path):
    """Only the jobs take its frames for rows."""
    rows = job(kinds.video_folder(folder), tmp_path, engine=engine).to_pandas()
    expected = [(f"{n:02}.avi", frame, frame) for n in range(N) for frame in range(n + 1)]
    assert list(zip(rows["key"], rows["chunk"], round(25 * rows["seconds"]), strict=True)) == expected


@each_door
@pytest.mark.parametrize("bad", BAD_SAMPLES)
def test_max_errors_skips_only_the_bad_sample(read, bad):
    assert read(partial(*BAD_SAMPLES[bad]), max_errors=1) == ALL_BUT_THE_FLAWED


@each_door
def test_max_errors_skips_a_sample_that_ends_its_worker(read, door):
    if door == "loader":
        pytest.skip("it has no worker, so the sample would end the training process")
    assert read(partial(kinds.ByIndex, kinds.ends_its_process), max_errors=1) == ALL_BUT_THE_FLAWED


@each_door
@pytest.mark.parametrize("holder", [kinds.ByIndex, kinds.Streamed])
def test_a_refilled_buffer_gives_each_sample_its_own_value(read, holder):
    assert read(partial(holder, kinds.RefillsOneBuffer())) == list(range(N))
