"""A driver that scores 200 rows to Parquet with progress saved: ADDRESS FOLDER RUN LIMIT."""

import sys

import ray
from ray.data.checkpoint import CheckpointConfig

import ray_torchsource as rts
from tests._ray.predict.models import StopsAt


def main(address, folder, run, limit):
    ray.init(address=address)
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.checkpoint_config = CheckpointConfig(id_column="index", checkpoint_path=f"{folder}/progress")
    data = rts.from_torch(lambda: list(range(200)), index_column="index", override_num_blocks=10)
    predictor = rts.BatchPredictor.from_checkpoint(rts.TorchCheckpoint.from_model(StopsAt(run, limit)))
    scores = predictor.predict(data, feature_columns=["item"], keep_columns=["index"], max_scoring_workers=1)
    scores.write_parquet(f"{folder}/scores")


if __name__ == "__main__":
    main(*sys.argv[1:3], *map(int, sys.argv[3:]))
