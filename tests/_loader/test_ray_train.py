import json

import pytest

from tests._loader.data import assert_each_sample_once_per_epoch, two_epochs


@pytest.mark.release
def test_ray_train_gives_each_sample_once_per_epoch(cluster, tmp_path):
    import ray.train
    from ray.train.torch import TorchTrainer

    def loop():
        rank = ray.train.get_context().get_world_rank()
        (tmp_path / f"{rank}.json").write_text(json.dumps(two_epochs()))

    TorchTrainer(
        loop,
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(name="loader", storage_path=str(tmp_path)),
    ).fit()
    assert_each_sample_once_per_epoch(
        [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    )


def test_workers_can_be_forked_from_a_ray_driver(cluster):
    assert_each_sample_once_per_epoch([two_epochs()])
