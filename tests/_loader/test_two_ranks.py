"""Checks what two gloo processes saw in the scenarios of two_ranks.py."""

import json
import subprocess
import sys

import pytest

from devtools.loopback import ROOT
from tests._loader.data import assert_each_sample_once_per_epoch, flat


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_ranks")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--rdzv-conf=is_host=1"]
    command += ["-m", "tests._loader.two_ranks", str(folder)]
    log = folder / "log.txt"
    with (
        log.open("w") as output,
        subprocess.Popen(
            command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        ) as launcher,
    ):
        try:
            launcher.wait(timeout=400)
        except subprocess.TimeoutExpired:
            pass
        finally:
            # torchrun ends its ranks on SIGTERM, which a kill would not let it do.
            launcher.terminate()
    files = [folder / f"{rank}.json" for rank in range(2)]
    assert all(file.exists() for file in files), log.read_text()[-6000:]
    ranks = [json.loads(file.read_text()) for file in files]
    return {name: [rank[name] for rank in ranks] for name in ranks[0]}


@pytest.fixture
def seen(results):
    def values(name):
        assert [result.get("error") for result in results[name]] == [None, None]
        return [result["value"] for result in results[name]]

    return values


@pytest.mark.parametrize("launcher", ["torchrun", "fabric"])
def test_each_sample_arrives_once_per_epoch(seen, launcher):
    assert_each_sample_once_per_epoch(seen(launcher))


def test_a_stream_of_24_is_shared_by_two_ranks_with_two_workers_each(seen):
    assert [sorted(share) for share in seen("stream with workers")] == [
        [*range(0, 24, 2)],
        [*range(1, 24, 2)],
    ]


@pytest.mark.parametrize("kind", ["stream", "map"])
def test_the_shorter_rank_pads_with_the_others_batches(seen, results, kind):
    name = f"7 and 3, {kind}, pad"
    assert [flat(share) for share in seen(name)] == [[0, 1, 2, 3, 4, 5, 6], [100, 101, 102, 3, 4, 5, 6]]
    assert "repeats 4 batch" in results[name][0]["said"][0]


@pytest.mark.parametrize("kind", ["stream", "map"])
def test_the_longer_rank_drops_its_last_batches(seen, results, kind):
    name = f"7 and 3, {kind}, drop"
    assert [flat(share) for share in seen(name)] == [[0, 1, 2], [100, 101, 102]]
    assert "drops 4 batch" in results[name][0]["said"][0]


def test_a_rank_with_no_data_keeps_step(seen):
    assert seen("2 and 0") == [[[100], [101]]] * 2


def test_exact_gives_11_samples_once_each(seen):
    assert seen("11 exact") == [[[0, 2, 4, 6, 8, 10]] * 2, [[1, 3, 5, 7, 9]] * 2]


def test_len_is_the_number_of_steps_for_pad_drop_and_exact(seen):
    assert seen("lengths") == [[[3, 3], [2, 2], [3, 3]], [[3, 3], [2, 2], [2, 2]]]


def test_a_distributed_sampler_of_one_replica_gives_both_the_same_8(seen):
    first, second = seen("one replica")
    assert first == second and sorted(first) == list(range(8))


def test_a_batch_sampler_without_a_length_gives_equal_steps(seen):
    first, second = seen("batch sampler")
    assert len(first) == len(second) == 4
    assert sorted(flat(first + second[:-1])) == list(range(14))


SPLIT = "stream,sampler,by rank and worker,subset,at random,noise,paths,objects,locks,and shuffled"


@pytest.mark.parametrize("name", [f"split {kind}" for kind in SPLIT.split(",")])
def test_data_that_is_already_split_is_refused_on_both_ranks(results, name):
    for result in results[name]:
        assert result["error"].startswith("ValueError") and 'sharding="none"' in result["error"]


def test_a_stream_that_shards_by_worker_alone_is_shared_out(results):
    assert sorted(i for result in results["split by worker"] for i in result["value"]) == list(range(10))


@pytest.mark.parametrize("name", ["fails at once", "fails later"])
def test_an_error_on_one_rank_stops_the_other(results, name):
    other, failed = results[name]
    assert failed["error"] == "OSError: the disk is gone"
    assert "Rank 1 could not read its data" in other["error"]


@pytest.mark.parametrize(
    "name",
    [
        "resume stream",
        "resume pipe",
        "resume while padding",
        "resume own map",
        "resume surplus",
        "resume own surplus",
    ],
)
def test_rank_0s_state_resumes_both_ranks(seen, name):
    first, second = seen(name)
    assert first["parts"] == first["whole"] and second["parts"] == second["whole"]
    assert len(first["whole"]) == len(second["whole"]) > 5


def test_ranks_in_different_data_parallel_groups_see_the_same_data(seen):
    assert seen("own groups") == [[[0, 1, 2, 3]] * 2] * 2


def test_a_group_other_than_the_world_keeps_step(seen):
    assert seen("explicit group") == [[0, 2, 4], [1, 3, 4]]


def test_noise_and_plain_objects_are_no_reason_to_refuse(seen):
    assert seen("whole data") == [[60] * 5] * 2


@pytest.mark.parametrize(
    ("name", "length"), [("101", 101), ("101, distributed", 101), ("three files", 300), ("split in init", 50)]
)
def test_by_default_each_sample_comes_once_in_equal_steps(seen, name, length):
    first, second = seen(name)
    assert len(first) == len(second) and sorted(flat(first + second)) == list(range(length))


def test_a_surplus_is_handed_over_and_only_what_cannot_be_is_padded(seen):
    for (counts, size, first), (_, _, second) in zip(*seen("surpluses"), strict=True):
        fresh = flat(batch[: len(batch) - repeated] for batch, repeated in first + second)
        assert sorted(fresh) == [*range(counts[0]), *range(100, 100 + counts[1])]
        assert len(first) == len(second) == -(-sum(counts) // (2 * size))
        assert all(0 < len(batch) <= size for batch, _ in first + second)
        assert sum(repeated for _, repeated in first + second) == max(2 * len(first) - sum(counts), 0)


def test_without_a_group_torchs_seed_decides_the_order(seen):
    (a1, a2), (b1, b2) = seen("no group, seeded")
    assert sorted(a1 + b1) == sorted(a2 + b2) == sorted(flat(seen("no group, stream"))) == list(range(24))
    assert a1 != a2


@pytest.mark.parametrize(("name", "said"), [("seeded by rank", "seed is"), ("a skip", "gives other samples")])
def test_without_a_group_the_later_rank_finds_a_difference(results, name, said):
    assert any(said in result.get("error", "") for result in results[f"no group, {name}"])


def test_all_ranks_take_rank_0s_seed(seen):
    assert sorted(flat(seen("seeded by rank"))) == list(range(24))


def test_a_peek_on_rank_0_alone_changes_nothing(seen):
    for first, second in zip(*seen("peeks"), strict=True):
        assert sorted(flat(first + second)) == list(range(24))


def test_a_resumed_cnn_has_the_weights_of_an_unbroken_run(seen):
    for unbroken, resumed in seen("cnn"):
        assert unbroken == resumed


def test_the_groups_timeout_holds(results):
    assert "waited 3 s, the process group's timeout" in results["timeout"][0]["error"]


def test_one_rank_can_read_alone(seen):
    assert seen("rank 0 alone") == [[[0, 1, 2, 3]] * 2, None]


@pytest.mark.parametrize("services", ["workers", "distributed", "both"])
def test_a_dataloader2_is_sharded_once(seen, services):
    (a0, a1), (b0, b1) = seen(f"dataloader2 {services}")
    assert sorted(a0 + b0) == sorted(a1 + b1) == list(range(24))
    assert a0 != a1


def test_parquet_files_with_different_numbers_of_row_groups_give_equal_steps(seen):
    first, second = seen("parquet")
    assert len(first) == len(second) == 4
    assert set(flat(first + second)) == set(range(25))


def test_lightnings_trainer_does_not_shard_again(seen):
    assert [flat(share) for share in seen("trainer map")] == [[*range(0, 12, 2)] * 2, [*range(1, 12, 2)] * 2]


def test_lightnings_trainer_keeps_step_on_an_uneven_stream(seen):
    first, second = seen("trainer stream")
    assert len(first) == len(second) == 8
    assert sorted(flat(first[:4] + second[:3])) == sorted(flat(first[4:] + second[4:7])) == list(range(13))


def test_rank_0s_state_restores_every_ranks_stream_without_a_replay(seen):
    (middle, late), (other_middle, other_late) = seen("stateful")
    assert middle[0] and late[0] and other_middle[0] and other_late[0]
    assert middle[1] + other_middle[1] <= 203 - 2 * 4 * 9 + 2 * 16


def test_bad_samples_leave_the_ranks_in_step(seen):
    first, second = seen("bad samples")
    assert len(first) == len(second)
    assert sorted(flat(first + second)) == sorted({*range(21)} - {0, 2, 7, 20})
