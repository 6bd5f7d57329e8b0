"""Preprocessors as Ray stages."""

import logging
import tracemalloc
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import ray
from ray.data import preprocessors as rays
from ray.experimental import internal_kv
from torch import nn

from ray_torchsource import BatchMapper, Chain, Preprocessor, TorchCheckpoint
from ray_torchsource._ray.compat import with_own_context
from ray_torchsource._ray.notes import NOTES
from tests._ray.checkpoint import trusted
from tests._ray.read.datasets import die_once, first_time


class Same:
    def __call__(self, batch):
        return batch


def recording(column, **options):
    """Writes the size of each row's batch into `column`."""
    return BatchMapper(
        lambda batch: {**batch, column: np.full(len(batch["id"]), len(batch["id"]))}, **options
    )


def operators(ds):
    return [line for line in ds.stats().splitlines() if line.startswith("Operator ")]


def column(ds, name):
    return [row[name] for row in sorted(ds.take_all(), key=lambda row: row["id"])]


def test_members_keep_their_sizes_in_one_stage_that_fuses_with_the_read(cluster):
    chain = Chain(recording("a"), recording("b", batch_size=8), recording("c", batch_size="block"))
    chain.set_transform_batch_size(3)
    source = ray.data.range(20, override_num_blocks=1)
    own, forced = chain.transform(source).materialize(), chain.transform(source, batch_size=10).materialize()
    assert column(own, "a") == [3] * 18 + [2] * 2
    assert column(own, "b") == [8] * 16 + [4] * 4
    assert column(own, "c") == [20] * 20
    assert column(forced, "a") == column(forced, "b") == column(forced, "c") == [10] * 20
    (operator,) = operators(own)
    assert "ReadRange->" in operator
    assert "batch_size=3/8/block" in operator


def test_peak_memory_falls_in_step_with_the_batch_size(cluster):
    def one_megabyte_per_row(batch):
        tracemalloc.start()
        np.ones((len(batch["id"]), 2**20), np.uint8).sum()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return {"megabytes": np.full(len(batch["id"]), round(peak / 2**20))}

    source = ray.data.range(64, override_num_blocks=1)
    for size in (64, 4):
        rows = BatchMapper(one_megabyte_per_row).transform(source, batch_size=size).take_all()
        assert [row["megabytes"] for row in rows] == [size] * 64


def test_a_preprocessor_gets_its_own_cpus_and_concurrency(cluster, tmp_path):
    def alone(batch):
        # A second task at the same time would fail to create the folder.
        (tmp_path / "busy").mkdir()
        cpus = ray.get_runtime_context().get_assigned_resources()["CPU"]
        (tmp_path / "busy").rmdir()
        return {**batch, "cpus": np.full(len(batch["id"]), cpus)}

    chain = Chain(recording("a"), BatchMapper(alone, num_cpus=2, concurrency=1))
    ds = chain.transform(ray.data.range(8, override_num_blocks=4)).materialize()
    assert column(ds, "cpus") == [2] * 8
    assert len(operators(ds)) == 2


def test_a_class_on_a_gpu_is_built_once_and_joins_blocks_to_fill_its_batches(cluster):
    class OnGpu:
        def __init__(self):
            self.name = uuid.uuid4().hex

        def __call__(self, batch):
            context, rows = ray.get_runtime_context(), len(batch["id"])
            facts = {"name": self.name, "rows": rows, "gpus": len(ray.get_gpu_ids())}
            return {**batch, "actor": [context.get_actor_id()] * rows} | {
                k: [v] * rows for k, v in facts.items()
            }

    mapper = BatchMapper(OnGpu, batch_size=6, num_gpus=1, concurrency=1)
    ds = mapper.transform(ray.data.range(12, override_num_blocks=6)).materialize()
    assert column(ds, "id") == list(range(12))
    assert (column(ds, "rows"), column(ds, "gpus")) == ([6] * 12, [1] * 12)
    assert len(set(column(ds, "name"))) == 1
    assert None not in column(ds, "actor")


def test_requests_that_the_cluster_cannot_meet_are_named_at_once(cluster, caplog):
    with pytest.raises(ValueError, match="need 3 GPUs, but the cluster has 2"):
        BatchMapper(len, batch_size="block", num_gpus=3).transform(ray.data.range(1))
    with caplog.at_level(logging.WARNING):
        BatchMapper(Same, concurrency=4).transform(ray.data.range(1))
    assert "concurrency is lowered from 4 to 3" in caplog.text


@pytest.mark.release
def test_as_many_actors_as_cpus_behind_an_unfused_read_finish(cluster):
    source = ray.data.range(40, override_num_blocks=8).map_batches(lambda batch: batch, num_cpus=0.9)
    assert column(BatchMapper(Same, concurrency=4).transform(source), "id") == list(range(40))


def test_empty_blocks_never_reach_the_function(cluster):
    source = ray.data.range(8, override_num_blocks=4).filter(lambda row: row["id"] > 5)
    first = BatchMapper(lambda batch: {"id": batch["id"] - batch["id"][0]})
    assert column(first.transform(source), "id") == [0, 1]
    assert BatchMapper(lambda batch: {"id": batch["id"][:0]}).transform(source).count() == 0


FRAME = pd.DataFrame(
    {
        "id": range(6),
        "x": [1.0, 2.0, 4.0, 8.0, None, 3.0],
        "n": [5, 1, 2, 2, 9, 7],
        "colour": ["red", "blue", "red", "green", "blue", "red"],
        "size": ["s", "m", "l", "s", "s", "m"],
    }
)


def test_a_chain_of_rays_and_ours_is_fitted_in_order_saved_and_loaded(cluster, tmp_path):
    class Centre(Preprocessor):
        def __init__(self, column):  # As in Ray AIR, with no call of super().__init__().
            self.column = column

        def _fit(self, ds):
            self.mean_ = float(np.mean([row[self.column] for row in ds.take_all()]))
            return self

        def _transform_numpy(self, batch):
            return {**batch, self.column: batch[self.column] - self.mean_}

    chain = Chain(
        BatchMapper(lambda frame: frame.assign(n=frame["n"] ** 2, m=frame["n"] * 10), "pandas"),
        Chain(rays.StandardScaler(["n"]), transform_batch_size=2),
        rays.Chain(rays.OrdinalEncoder(["colour"]), Centre("m")),
    )
    fitted = chain.fit_transform(ray.data.from_pandas(FRAME), transform_batch_size=4).materialize()
    TorchCheckpoint.from_model(nn.ReLU(), preprocessor=chain).to_uri(tmp_path)
    loaded = trusted(tmp_path).get_preprocessor()
    assert loaded.fit_status() == "FITTED"
    assert loaded.preprocessors[1].transform_batch_size == 2
    squares = FRAME["n"].to_numpy() ** 2
    for result in (fitted.to_pandas(), loaded.transform_batch(FRAME)):
        assert result["n"].tolist() == pytest.approx((squares - squares.mean()) / squares.std())
        assert result["m"].tolist() == pytest.approx(FRAME["n"] * 10 - FRAME["n"].mean() * 10)
        assert result["colour"].tolist() == [2, 0, 2, 1, 0, 2]


def test_a_chain_of_rays_that_was_fitted_alone_has_its_statistics(cluster):
    theirs = rays.Chain(rays.MinMaxScaler(["n"])).fit(ray.data.from_pandas(FRAME))
    assert Chain(theirs).transform_batch({"n": np.array([1, 5, 9])})["n"].tolist() == [0, 0.5, 1]


@pytest.mark.release
@pytest.mark.parametrize(
    "member",
    [
        rays.StandardScaler(["x", "n"]),
        rays.MinMaxScaler(["x", "n"]),
        rays.MaxAbsScaler(["n"]),
        rays.Normalizer(["id", "n"], output_columns=["a", "b"]),
        rays.SimpleImputer(["x"]),
        rays.OrdinalEncoder(["colour"]),
        rays.OneHotEncoder(["colour", "size"]),
        rays.LabelEncoder("size"),
        rays.Categorizer(["size"]),
        rays.Concatenator(["n", "x"], output_column_name="features", dtype=np.float32),
        rays.UniformKBinsDiscretizer(["n"], bins=3),
        rays.PowerTransformer(["n"], power=0.5),
        rays.Tokenizer(["colour"]),
    ],
    ids=lambda member: type(member).__name__,
)
def test_rays_preprocessors_give_the_same_rows_in_our_chain(cluster, member):
    source = ray.data.from_arrow(pa.Table.from_pandas(FRAME))
    ours = Chain(member, transform_batch_size=4).fit_transform(source).take_all()
    theirs = member.transform(source).take_all()

    def plain(rows):
        return [{k: np.array(np.nan if v is None else v).tolist() for k, v in row.items()} for row in rows]

    np.testing.assert_equal(plain(ours), plain(theirs))


def test_blocks_of_one_row_are_joined_to_fill_a_chosen_size(cluster):
    for source in (
        ray.data.range(8, override_num_blocks=8),
        ray.data.from_items([{"id": i} for i in range(8)]),
    ):
        assert column(recording("rows", batch_size=2).transform(source), "rows") == [2] * 8


def test_a_passing_error_is_retried_where_the_context_says_so(cluster, tmp_path):
    def flaky(batch):
        if 70 in batch["id"] and first_time(tmp_path / "failed"):
            raise OSError("busy")
        return batch

    source = with_own_context(ray.data.range(100, override_num_blocks=2))
    source.context.retried_map_errors, source.context.max_map_retries = True, 3
    assert column(BatchMapper(flaky, batch_size=10).transform(source), "id") == list(range(100))
    assert (tmp_path / "failed").exists()


def test_a_retried_function_drops_the_same_random_rows(cluster, tmp_path):
    def thin(batch):
        kept = batch["id"][np.random.rand(len(batch["id"])) < 0.5]
        with open(tmp_path / "draws", "a") as log:
            print(kept.tolist(), file=log)
        die_once(tmp_path / "died")
        return {"id": kept}

    rows = column(BatchMapper(thin).transform(ray.data.range(100, override_num_blocks=1)), "id")
    assert (tmp_path / "draws").read_text().splitlines() == [str(rows)] * 2


@pytest.mark.parametrize("is_seeded", [pytest.param(True, marks=pytest.mark.release), False])
def test_a_replay_that_keeps_other_rows_is_refused_and_never_spliced(cluster, tmp_path, is_seeded):
    def thin(batch):
        if batch["id"][0] >= 3500:
            die_once(tmp_path / "died")
        draws = np.random if is_seeded else np.random.default_rng()
        return {"id": batch["id"][draws.random(len(batch["id"])) < 0.5]}

    def blocks():
        return (pa.table({"id": range(start, start + 100)}) for start in range(0, 4000, 100))

    class Blocks(ray.data.Datasource):
        def estimate_inmemory_data_size(self):
            return None

        def get_read_tasks(self, parallelism, **_):
            return [ray.data.ReadTask(blocks, ray.data.block.BlockMetadata(None, None, None, None))]

    data = ray.data.read_datasource(Blocks(), override_num_blocks=1)
    data.context.target_max_block_size = 700
    thinned = BatchMapper(thin, batch_size="block").transform(data)
    if is_seeded:
        rows = column(thinned, "id")
        assert len(rows) == len(set(rows)) > 1500
    else:
        with pytest.raises(RuntimeError, match="gave other numbers of rows or bytes"):
            thinned.materialize()
    assert (tmp_path / "died").exists()
    assert internal_kv._internal_kv_list("replay:", namespace=NOTES) == []
