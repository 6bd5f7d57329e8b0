"""`python -m benchmarks.predicting_sides SIDE JOB DATA OUT` does one whole job on Ray, as in sides.py."""

import sys
from functools import partial

from benchmarks.sides import image_model


def batch_predictor(job, root, out):
    import ray_torchsource as rts

    photos = rts.from_torch(partial(rts.ImageFolder, root, resize=256, crop=224))
    predictor = rts.BatchPredictor.from_checkpoint(rts.TorchCheckpoint.from_model(image_model(job)))
    scores = predictor.predict(photos, feature_columns=["image"], keep_columns=["path"])
    scores.rename_columns({"path": "key"}).write_parquet(out)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
