"""The examples give a plain DataLoader loop's values, through every reader."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import ray_torchsource as rts
from devtools.models import MINILM, RESNET
from tests._jobs.data import read_by_all

# On Ray, each worker spends most of the time importing timm or transformers.
pytestmark = pytest.mark.parametrize(
    "engine", ["local", pytest.param("ray", marks=pytest.mark.release)], indirect=True
)


@pytest.fixture
def photos(tmp_path):
    rng = np.random.default_rng(0)
    for n in range(6):
        (tmp_path / "in" / "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8)).resize((90 + 20 * n, 100))
        image.save(tmp_path / "in" / "ab"[n % 2] / f"{n}.jpg")
    return tmp_path / "in"


def assert_all_readers_give(out, expected):
    for reader, rows in read_by_all(out).items():
        assert [row["key"] for row in rows] == list(expected), reader
        for row in rows:
            for name, values in expected[row["key"]].items():
                # Adding float32 numbers in another order moves an output by less than this.
                most = max(1e-4, 3e-5 * np.abs(np.asarray(values)).max(initial=0))
                np.testing.assert_allclose(
                    np.reshape(row[name], values.shape), values, rtol=1e-3, atol=most, err_msg=reader
                )


@pytest.mark.model(RESNET)
def test_photo_embeddings(engine, photos, tmp_path):
    from examples.photo_embeddings import embed, embedder

    embed(photos, tmp_path / "out", engine=engine, device="cpu")
    (batch,) = DataLoader(rts.ImageFolder(photos, resize=256, crop=224), 6)
    with torch.no_grad():
        rows = zip(batch["path"], embedder().eval()(batch["image"]), batch["label"], strict=True)
    assert_all_readers_give(
        tmp_path / "out", {key: {"predictions": y, "label": label} for key, y, label in rows}
    )


@pytest.mark.model(MINILM)
def test_text_embeddings(engine, tmp_path):
    from examples import text_embeddings as example

    (tmp_path / "in.txt").write_text(
        "\n".join(f"Line {n} " + "of some text " * (n * 7 % 11) for n in range(30))
    )
    example.embed(tmp_path / "in.txt", tmp_path / "out", engine=engine, device="cpu", batch_size=4)
    lines, model = example.Lines(tmp_path / "in.txt"), example.encoder()
    with torch.no_grad():
        batches = DataLoader(lines, 8, collate_fn=example.DataCollatorWithPadding(lines.tokenizer))
        vectors = torch.cat([example.mean_pool(model(**batch), batch)["embedding"] for batch in batches])
    assert_all_readers_give(
        tmp_path / "out", {example.line_id(lines, n): {"embedding": vectors[n]} for n in range(30)}
    )


def untrained_detector():
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large

    torch.manual_seed(0)
    model = ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=4, topk_candidates=20)
    # Untrained, it would give every box one score. This spreads them, so that a few are confident.
    for layer in model.modules():
        layer.momentum = 1.0
    with torch.no_grad():
        model.head(list(model.backbone(torch.rand(2, 3, 320, 320)).values()))
    return model


def test_a_detector(engine, photos, tmp_path):
    from examples.detect_objects import collate, confident, detect

    model = untrained_detector().eval()
    detect(photos, tmp_path / "out", model, engine=engine, device="cpu")
    with torch.no_grad():
        batches = DataLoader(data := rts.ImageFolder(photos), 2, collate_fn=collate)
        found = [row for images in batches for row in confident(model(images), images)]
    assert len({len(row["boxes"]) for row in found}) > 1
    expected = {
        s["path"]: {f"pred_{k}": v for k, v in row.items()} for s, row in zip(data, found, strict=True)
    }
    assert_all_readers_give(tmp_path / "out", expected)
