"""Real models, each compared with a plain loop over it."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import ray
import torch

import ray_torchsource as rts
from devtools.models import DISTILBERT, RESNET

REVIEWS = [
    "Great.",
    "A dull, lifeless film that I could not wait to leave.",
    "I loved it!",
    "Awful",
    "So good",
]


def resnet():
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True)


def distilbert():
    from transformers import AutoModelForSequenceClassification

    return AutoModelForSequenceClassification.from_pretrained(DISTILBERT)


def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(DISTILBERT)


def detector():
    from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn as faster_rcnn

    # Its weights are random, since no pretrained detector can be loaded offline.
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = faster_rcnn(weights_backbone=None, num_classes=3, min_size=64, max_size=96)
    model.roi_heads.detections_per_img = 1000
    return model.eval()


def photo(height, width):
    from matplotlib.cbook import get_sample_data
    from PIL import Image

    with get_sample_data("grace_hopper.jpg") as file:
        return torch.from_numpy(np.array(Image.open(file).resize((width, height)))).permute(2, 0, 1)


def normalise(batch):
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return {**batch, "image": (batch["image"] / 255 - mean) / std}


@pytest.fixture(params=["in this process", pytest.param("on an actor", marks=pytest.mark.release)])
def predict(request):
    """Scores `columns` as one batch, and returns the outputs by column."""

    def run(checkpoint, columns, **options):
        if request.param == "in this process":
            return rts.TorchPredictor.from_checkpoint(checkpoint, **options).predict(columns)
        request.getfixturevalue("cluster")
        samples = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        data = rts.from_torch(samples, override_num_blocks=1)
        predictor = rts.BatchPredictor.from_checkpoint(checkpoint, **options)
        rows = predictor.predict(data, batch_size=len(samples), max_scoring_workers=1).take_all()
        return {name: [row[name] for row in rows] for name in rows[0]}

    return run


@pytest.mark.model(RESNET)
def test_a_pretrained_resnet_recognises_a_photo(predict):
    images = torch.stack([photo(224, 224), photo(224, 224).flip(2)])
    model = resnet().eval()
    checkpoint = rts.TorchCheckpoint.from_model(model, preprocessor=rts.BatchMapper(normalise, "torch", 1))
    logits = np.stack(predict(checkpoint, {"image": images})["predictions"])
    with torch.no_grad():
        np.testing.assert_allclose(logits, model(normalise({"image": images})["image"]), atol=1e-3)
    military_uniform = 652
    assert all(military_uniform in top for top in logits.argsort(axis=1)[:, -5:])


@pytest.mark.model(DISTILBERT)
def test_distilbert_scores_ragged_text(predict):
    words = tokenizer()

    def encode(batch):
        return {"input_ids": [np.array(ids) for ids in words(list(batch["text"]))["input_ids"]]}

    def pad(batch):
        return words.pad({"input_ids": [ids.tolist() for ids in batch["input_ids"]]}, return_tensors="pt")

    checkpoint = rts.TorchCheckpoint.from_model(
        distilbert, preprocessor=rts.BatchMapper(encode, batch_size=2)
    )
    logits = np.stack(predict(checkpoint, {"text": REVIEWS}, collate_fn=pad)["logits"])
    model = distilbert()
    with torch.no_grad():
        expected = torch.cat([model(**words(text, return_tensors="pt")).logits for text in REVIEWS])
    np.testing.assert_allclose(logits, expected, atol=1e-3)
    assert logits.argmax(axis=1).tolist() == [1, 0, 1, 0, 1]


def test_a_detector_scores_images_of_different_sizes(predict):
    images, model = [photo(*size) / 255 for size in [(64, 96), (90, 50), (40, 40)]], detector()
    checkpoint = rts.TorchCheckpoint.from_model(model)
    found = predict(checkpoint, {"image": images}, collate_fn=lambda batch: list(batch["image"]))
    with torch.no_grad():
        expected = model(images)
    assert list(found) == ["pred_boxes", "pred_labels", "pred_scores"]
    assert len({len(row["boxes"]) for row in expected}) > 1
    for number, row in enumerate(expected):
        for key, value in row.items():
            np.testing.assert_allclose(found[f"pred_{key}"][number], value, atol=1e-3)


@pytest.mark.release
def test_detections_survive_parquet_whatever_their_counts(cluster, tmp_path):
    from tests._ray.predict.models import Calling

    model = Calling(lambda counts: [{"boxes": torch.ones(int(count), 4)} for count in counts])
    counts = [[0, 0], [2, 2], [1, 3]]
    data = ray.data.from_numpy([np.array(block) for block in counts])
    predictor = rts.BatchPredictor.from_checkpoint(rts.TorchCheckpoint.from_model(model))
    predictor.predict(data, keep_columns=["data"], max_scoring_workers=1).write_parquet(str(tmp_path))
    assert pq.read_table(tmp_path).num_rows == 6
    rows = ray.data.read_parquet(str(tmp_path)).take_all()
    assert sorted(row["pred_boxes"].shape for row in rows) == [(n, 4) for n in (0, 0, 1, 2, 2, 3)]
