"""Checks what two gloo processes saw in the scenarios of two_ranks.py."""

import json
import subprocess
import sys

import pytest

from devtools.loopback import ROOT
from tests._loader.data import flat

OUR_WAYS = ["ours", "ours, set up", "stock, set up", "stock, not prepared"]


def launch(folder, name, ranks=2):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"]
    command += ["-m", "tests.frameworks.two_ranks", str(folder), name]
    log = folder / f"{name}.txt"
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=output, stderr=output) as run,
    ):
        try:
            run.wait(timeout=280)
        finally:
            run.terminate()  # torchrun ends its ranks on SIGTERM, which a kill would not let it do.
    files = [folder / f"{name}-{rank}.json" for rank in range(ranks)]
    assert all(file.exists() for file in files), log.read_text()[-6000:]
    written = [json.loads(file.read_text()) for file in files]
    return {scenario: [rank[scenario] for rank in written] for scenario in written[0]}


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frameworks")
    results = launch(folder, "first")
    assert "SIGKILL" in (folder / "first.txt").read_text()
    results |= launch(folder, "second")

    def values(name):
        for result in results[name]:
            assert "error" not in result, result["error"]
        return [result["value"] for result in results[name]]

    return values


@pytest.mark.parametrize("way", OUR_WAYS)
def test_gather_for_metrics_gives_each_row_once(seen, way):
    for results in seen(f"gathered, {way}"):
        for case, rows in results.items():
            kind, length, _ = case.split()
            assert rows.pop("losses") == [1] * int(length), case
            for gathered in rows.values():
                assert (gathered if kind == "map" else sorted(gathered)) == list(range(int(length))), case


@pytest.mark.parametrize("way", OUR_WAYS)
def test_accumulate_syncs_at_an_epochs_end(seen, way):
    expected = [[[False, False, True, False, True]] * 4] * 2
    assert seen(f"synced, {way}") == seen("synced, accelerate alone") == expected


@pytest.mark.parametrize("way", OUR_WAYS[:3])
def test_a_schedule_moves_as_with_accelerates_own_loader(seen, way):
    assert seen(f"rates, {way}") == seen("rates, accelerate alone")
    assert seen(f"rates, {way}")[0]["before"][-2:] == [pytest.approx(1 / 6, abs=1e-5), 0]


@pytest.mark.parametrize("kind", ["map", "stream"])
@pytest.mark.parametrize("way", ["ours", "stock, set up"])
def test_load_state_goes_on_and_skipping_counts_from_the_epochs_start(seen, way, kind):
    for results in seen(f"resumed, {way}"):
        runs = results[kind]
        whole = runs.pop("whole")
        assert len(whole) == 3 * 6
        assert runs == {
            "8 None": whole[8:12],
            "8 2": whole[8:12],
            "8 3": whole[9:12],
            "8 1": whole[7:12],
            "12 None": whole[12:],
            "12 0": whole[12:],
            "12 6": [],
        }


def test_a_plain_loop_beside_an_accelerator_is_as_before(seen):
    assert seen("plain loop") == [
        {"rows": [0, 2, 4, 6], "length": 4, "is_restored": True},
        {"rows": [1, 3, 5], "length": 3, "is_restored": True},
    ]


def test_an_evaluation_that_gathers_keeps_step_without_prepare(seen):
    assert seen("evaluation that is not prepared") == [[[0, 1], [2, 3], [4, 5], [6]]] * 2


def test_the_accelerators_settings_are_honoured_or_refused_by_name(seen):
    first, second = seen("settings")
    assert [first["split"], second["split"]] == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]
    assert [first["uneven"], second["uneven"]] == [[[0], [2]], [[1]]]
    for results in first, second:
        assert "split_batches=True" in results["split, odd"]
        assert "dispatch_batches=True" in results["dispatch"]
        assert results["seeds"][0] == results["seeds"][1] != results["seeds"][2]
        assert results["gather"] == [[0, 1, 2, 3], [4, 5, 6]]
        assert results["total_batch_size"] == 4


def test_ranks_that_share_a_model_get_the_same_batches(seen):
    first, second = seen("tensor parallel")
    assert first == second
    assert sorted(flat(first)) == list(range(9))


@pytest.mark.parametrize("data", ["map", "stream"])
def test_a_killed_training_resumes_to_the_same_weights(seen, data):
    wholes = seen(f"whole, {data}")
    for whole, resumed in zip(wholes, seen(f"resumed, {data}"), strict=True):
        assert resumed["seen"] == whole["seen"][16:]
        assert resumed["weights"] == whole["weights"]
    for epoch in slice(0, 10), slice(10, 20):
        assert sorted(flat(wholes[0]["seen"][epoch] + wholes[1]["seen"][epoch])) == list(range(37))


@pytest.mark.parametrize("name", ["group_by_length", "batch_rebalance"])
def test_each_sampling_strategy_covers_the_rows_and_resumes(seen, name):
    (first, first_rest), (second, second_rest) = seen(name)
    assert first_rest["weights"] == second_rest["weights"] == first["weights"]
    batches = {"group_by_length": 10, "batch_rebalance": 12}[name]
    assert set(flat(first["seen"][:batches] + second["seen"][:batches])) == set(range(37))


@pytest.mark.parametrize(("case", "done"), [("map, 6", 16), ("map, 4", 10), ("stream, 2", 6)])
def test_the_stock_trainer_resumes_with_our_loader(seen, case, done):
    for whole, resumed in seen(f"stock resumed, {case}"):
        assert resumed["seen"] == whole["seen"][done:]
        assert resumed["weights"] == whole["weights"]


def test_the_stock_trainer_is_refused_where_it_has_lost_a_streams_epoch(seen):
    for message in seen("stock resumed, stream, 6"):
        assert "ray_torchsource.huggingface.Trainer" in message


@pytest.mark.parametrize("size", [1, 10])
@pytest.mark.parametrize("data", ["Rows", "RowStream"])
@pytest.mark.parametrize("trainer", ["ours", "stock"])
def test_evaluation_counts_each_of_101_rows_once(seen, trainer, data, size):
    from tests.frameworks.language_model import plain_loss

    batches = [range(start, min(start + size, 101)) for start in range(0, 101, size)]
    if (data, size) == ("Rows", 10):  # One is cut in two, so that both ranks have six.
        batches[8:9] = range(80, 85), range(85, 90)
    for results in seen(f"evaluated, {trainer}, {data}, {size}"):
        assert results["rows"] == list(range(101))
        assert results["metrics"]["eval_predictions"] == 101
        assert results["metrics"]["eval_loss"] == pytest.approx(plain_loss(batches), abs=2e-6)


@pytest.mark.parametrize("data", ["Rows", "RowStream", "in_parquet", "hugging_face_stream"])
def test_predictions_are_in_the_datas_order(seen, data):
    assert seen(f"predicted, {data}") == [list(range(11))] * 2


def test_evaluating_a_stream_that_takes_its_own_share_is_refused(seen):
    for message in seen("own share"):
        assert 'sharding="none"' in message


def test_metrics_in_batches_learn_of_the_last_one(seen):
    assert seen("metrics in batches") == [[[[0, 1], False], [[2], True]]] * 2


@pytest.mark.parametrize("case", [(101, 8, False), (101, 1, False), (101, 1, True), (1, 4, False)], ids=str)
@pytest.mark.parametrize("data", ["range", "Numbers"])
def test_lightnings_metrics_count_each_row_once(seen, data, case):
    length, _, talks = case
    first, second = seen(f"validated {data} {case}")
    assert sorted(first["kept"] + second["kept"]) == list(range(length))
    mean = "mean_epoch" if talks else "mean"
    expected = {"one": 1.0, mean: (length - 1) / 2, "rows": length, "total": sum(range(length))}
    assert first["metrics"] == second["metrics"] == pytest.approx(expected)
    needs_filler = talks or length == 1
    assert len(flat(first["steps"] + second["steps"])) == length + needs_filler


@pytest.mark.parametrize("case", [(7, 1, False), (7, 1, True), (11, 4, False), (1, 1, False)], ids=str)
def test_a_prediction_writer_gets_each_row_once_with_its_index(seen, case):
    ranks = seen(f"predicted {case}")
    assert sorted(index for rank in ranks for indices, _ in rank["batches"] for index in indices) == list(
        range(case[0])
    )
    for rank in ranks:
        assert rank["batches"] == rank["epoch"]
        assert rank["returned"] == [rows for _, rows in rank["batches"]]
        assert rank["returned"] == [[10 * index for index in indices] for indices, _ in rank["batches"]]


def test_validating_with_the_training_loader_does_not_move_it(seen):
    ranks = seen("one loader for both")
    passes = []
    for rank in ranks:
        assert rank["trained"] == rank["alone"]
        assert rank["logged"] == 1.0
        half = len(rank["evaluated"]) // 2
        assert rank["evaluated"][:half] == rank["evaluated"][half:]
        passes += rank["evaluated"][:half]
    assert sorted(passes) == list(range(11))


def test_a_rank_with_no_row_to_validate_keeps_step_with_ddp(seen):
    assert seen("fewer rows than ranks") == [{"evaluated": [0] * 3, "rows": 1}, {"evaluated": [], "rows": 1}]


def test_fabric_takes_a_filler_step_only_for_a_sharded_model(seen):
    assert seen("fabric") == [[[0] * 4, [0] * 4], [[0] * 3, [0, 0, 0, 1]]]


@pytest.mark.parametrize("how", ["wrapper", "fully_shard", "nothing"])
def test_a_plain_evaluation_takes_a_filler_step_only_for_a_sharded_model(seen, how):
    first, second = seen(f"sharded by {how}")
    assert sorted(row for row, repeated in first + second if not repeated) == list(range(7))
    assert (len(first), len(second)) == (4, 3 if how == "nothing" else 4)


@pytest.mark.release
def test_four_ranks_with_workers_and_with_tensor_parallelism(tmp_path):
    results = launch(tmp_path, "slow", ranks=4)
    assert [result["error"] for ranks in results.values() for result in ranks if "error" in result] == []
    values = {name: [result["value"] for result in ranks] for name, ranks in results.items()}
    ranks = values.pop("two by two")
    assert ranks[0] == ranks[1] != ranks[2] == ranks[3]
    assert sorted(flat(gathered for _, gathered in ranks[0])) == list(range(9))
    for rows in values.pop("evaluated"):
        assert rows.pop("three rows") == [0, 1, 2]
        assert rows.pop("drop_last") == list(range(10))
        assert rows == {case: list(range(11)) for case in rows}
    for name, ranks in values.items():
        assert sorted(index for whole, *_ in ranks for index in flat(whole["seen"][:5])) == list(range(37))
        for whole, at_an_end, in_the_middle in ranks:
            assert (at_an_end["seen"], in_the_middle["seen"]) == (whole["seen"][5:], whole["seen"][7:]), name
            assert at_an_end["weights"] == in_the_middle["weights"] == whole["weights"], name
