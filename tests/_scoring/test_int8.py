"""A job in int8 stays near the exact rows, says how near, and scores with one model in all its runs."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.data import IterableDataset

import ray_torchsource as rts
from devtools.models import MINILM, RESNET
from ray_torchsource._core.torch_compat import onednn
from ray_torchsource._core.torch_compat.onednn import Grid, Quantized
from ray_torchsource._scoring.backend.int8.convolutions import max_pooled
from ray_torchsource._scoring.drift import Schedule
from ray_torchsource._store.lock import FolderError
from ray_torchsource.cli import main
from tests import examples
from tests._jobs.ranks.launching import as_rank
from tests._scoring.test_backend import BLOCKS, Block, predict

pytestmark = pytest.mark.skipif(not onednn.is_usable(), reason="needs an x86 CPU with AVX2")


def network(blocks=None):
    torch.manual_seed(0)
    if blocks is None:
        blocks = [(3, 1, True, True, "in place", nn.ReLU())] * 3 + [(3, 1, True, False, None, nn.Identity())]
    first, *others = (Block(*block) for block in blocks)
    return nn.Sequential(first, nn.MaxPool2d(3, 2, 1), *others, nn.Flatten()).eval()


def perceptron():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 256), nn.ReLU(), nn.Linear(256, 128, bias=False)).eval()


def photos(count=48):
    """The later ones are far brighter, so a calibration on the first would cut them off."""
    noise = torch.randn(count, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return list(noise * torch.linspace(1, 5, count)[:, None, None, None])


def stored(result):
    return torch.tensor(np.stack(result.to_pandas().sort_values("key")["predictions"]))


def cosines(result, model, data):
    with torch.no_grad():
        return functional.cosine_similarity(stored(result), model(torch.stack(data)))


both_kinds = pytest.mark.parametrize("build", [network, perceptron])


@both_kinds
@pytest.mark.release_on_ray
def test_rows_are_near_the_exact_ones_and_the_report_says_how_near(build, engine):
    model = build()
    before = copy.deepcopy(model.state_dict())
    result = predict(model, photos(), precision="int8", engine=engine, batch_size=8)
    found = cosines(result, model, photos())
    assert 0.995 < found.min() < 1 - 1e-6
    report = result.report()
    assert report.backend == "oneDNN (int8)"
    assert found.min() - 1e-5 < report.drift["predictions"]["least_cosine"] < found.max() + 1e-5
    assert "'predictions' against" in result._summary()
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@settings(max_examples=examples(10, release=200))
@given(st.lists(BLOCKS, min_size=4, max_size=6))
def test_any_stack_of_blocks_stays_near(blocks):
    model = network([(3, 1, *block[2:]) for block in blocks])
    data = photos(8)
    with torch.no_grad():
        exact = model(torch.stack(data))
    found = stored(predict(model, data, precision="int8"))
    assert (found - exact).norm() <= 0.1 * exact.norm() + 1e-3


@given(st.integers(1, 3), st.sampled_from([None, 1, (2, 3)]), st.booleans(), st.integers(3, 8))
def test_pooling_bytes_is_torchs_pooling(size, stride, pads, side):
    values = torch.randint(256, (2, 3, side, 7), dtype=torch.uint8)
    options = {"stride": stride, "padding": size // 2 * pads}
    pooled = max_pooled(Quantized(values, Grid(1.0, 0)), size, **options)
    assert pooled.values.float().equal(functional.max_pool2d(values.float(), size, **options))


@both_kinds
def test_a_row_is_the_same_in_any_batch_run_or_rank(build, tmp_path):
    model = build()
    data = photos()
    whole = stored(predict(model, data, precision="int8", batch_size=48))
    predict(model, data, tmp_path / "trial", precision="int8", limit=3, batch_size=1)
    # These rows would give another calibration, were it not stored.
    grown = [*data, *(100 * photo for photo in data)]
    assert stored(predict(model, grown, tmp_path / "trial", precision="int8", batch_size=5))[:48].equal(whole)
    for rank in 1, 0:
        with as_rank(rank, 2):
            result = predict(model, data, tmp_path / "ranks", precision="int8", engine="ranks")
    assert result.complete
    assert stored(result).equal(whole)


def test_a_later_rank_takes_the_first_ranks_calibration(tmp_path, monkeypatch):
    with as_rank(0, 2):
        predict(network(), photos(), tmp_path, precision="int8", engine="ranks")
    monkeypatch.setattr("ray_torchsource._jobs.calibrating._ROWS", 1)
    with as_rank(1, 2):
        result = predict(network(), photos(), tmp_path, precision="int8", engine="ranks")
    monkeypatch.undo()
    assert stored(result).equal(stored(predict(network(), photos(), precision="int8")))


@pytest.mark.parametrize(("first", "second"), [(None, "int8"), ("int8", None)])
def test_a_folder_never_mixes_two_precisions(first, second, tmp_path):
    predict(network(), photos(), tmp_path, precision=first, limit=4)
    with pytest.raises(FolderError, match="This differs: precision"):
        predict(network(), photos(), tmp_path, precision=second)


def test_a_bad_row_harms_neither_the_calibration_nor_its_batch():
    data = photos(8)
    data[2] = data[2] * torch.nan
    data[5] = torch.ones(4, 8, 8)
    result = predict(network(), data, precision="int8", max_errors=2)
    assert "holds NaN" in result.failed[2]
    assert "3 channels" in result.failed[5]
    assert cosines(result, network(), [data[row] for row in (0, 1, 3, 4, 6, 7)]).min() > 0.995

    rows = stored(predict(perceptron(), data[:4], precision="int8"))
    assert rows.isnan().all(1).tolist() == [False, False, True, False]


def test_a_layer_that_would_lose_too_much_stays_in_float32():
    model = network()
    with torch.no_grad():  # Beside this channel the others round to nothing, though the network ignores it.
        model[2].norm.bias[0] = 1000
        model[3].conv.weight[:, 0] = 0
    model[3].adds = None
    assert cosines(predict(model, photos(), precision="int8"), model, photos()).min() > 0.995


@pytest.mark.parametrize("way", ["in place", "assigned"])
def test_a_linear_layer_follows_its_weight(way):
    model = perceptron()
    last = model[-1]

    def flips(output, batch):
        if way == "in place":
            last.weight.neg_()
        else:
            last.weight.data = -last.weight.data
        return output

    result = predict(model, [photos(1)[0]] * 4, batch_size=1, postprocess=flips, precision="int8")
    rows = stored(result)
    np.testing.assert_allclose(rows[2], -rows[3], atol=1e-5)


def test_chunks_and_samples_reach_the_calibration():
    def halves(photo):
        yield from (photo, -photo)

    def call(model, batch, samples):
        return model(torch.stack(samples))

    result = predict(perceptron(), photos(), precision="int8", expand=halves, call=call, num_workers=2)
    found = torch.tensor(np.stack(result.to_pandas()["predictions"]))
    exact = perceptron()(torch.stack([half for photo in photos() for half in halves(photo)]))
    assert 0.995 < functional.cosine_similarity(found, exact).min() < 1 - 1e-6


class Once(IterableDataset):
    def __init__(self):
        self.samples = iter(photos())

    def __iter__(self):
        return self.samples


def test_a_stream_is_read_once():
    assert 0.995 < cosines(predict(perceptron(), Once(), precision="int8"), perceptron(), photos()).min() < 1
    with pytest.raises(ValueError, match="which a stream cannot give"):
        predict(network(), Once(), precision="int8")


def hooked():
    model = network()
    model[0].register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("build", "options", "cause"),
    [
        (network, {"precision": "int4"}, 'must be "int8" or None'),
        (network, {"autocast": True}, "two precisions"),
        (network, {"device": "cuda"}, "runs on CPUs"),
        (network, {"call": lambda model, batch: model(batch)}, "not fused under call="),
        (hooked, {}, "without hooks"),
        (lambda: lambda batch: batch, {}, "shows no torch layers"),
        (lambda: network().double(), {}, "in float32"),
        (lambda: torch.fx.symbolic_trace(perceptron()), {}, "compiled"),
        (lambda: nn.Linear(8, 2), {}, "too small"),
    ],
)
def test_what_cannot_run_in_int8_is_refused_with_its_cause(build, options, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        predict(build(), photos(4), tmp_path / "out", **{"precision": "int8", **options})
    assert not (tmp_path / "out").exists()


def test_the_command_takes_the_precision(tmp_path):
    arguments = [f"{__name__}:network", f"{__name__}:photos", str(tmp_path), "--precision", "int8"]
    done = CliRunner().invoke(main, ["predict", *arguments, "--engine", "local", "--num-workers", "0"])
    assert "Back end: oneDNN (int8).\n'predictions' against" in done.output


def test_autocast_is_compared_too_without_changing_the_draws():
    def postprocess(output, batch):
        return {"scores": output, "label": output.argmax(1), "noise": torch.rand(len(output))}

    torch.manual_seed(0)
    model = perceptron()
    state = torch.get_rng_state()
    result = predict(model, photos(), autocast=torch.bfloat16, postprocess=postprocess, batch_size=8)
    drift = result.report().drift
    assert 0.999 < drift["scores"]["mean_cosine"] < 1
    assert 0 < drift["scores"]["largest_difference"] < 0.1
    assert drift["label"].keys() == {"rows", "unequal_rows"}
    assert drift["noise"] == {"rows": 2, "unequal_rows": 0, "largest_difference": 0}
    torch.set_rng_state(state)
    assert result.to_arrow()["noise"].to_pylist() == torch.cat([torch.rand(8) for _ in range(6)]).tolist()


def test_a_model_with_a_hook_is_not_called_for_a_comparison():
    rows = []
    model = perceptron()
    model.register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    assert predict(model, photos(), autocast=torch.bfloat16).report().drift == {}
    assert sum(rows) == 48


def test_the_compared_rows_are_few_and_from_all_through_the_data():
    schedule = Schedule()
    picked = [start for start in range(0, 4000, 8) if schedule.picks(8)]
    assert len(picked) < 20
    assert picked[0] == 0
    assert picked[-1] > 3000


@pytest.mark.release
def test_a_cpu_without_vnni_goes_on_with_the_same_rows(tmp_path):
    predict(network(), photos(), tmp_path / "network", precision="int8", limit=4)
    predict(perceptron(), photos(), tmp_path / "perceptron", precision="int8", limit=4)
    for build in network, perceptron:
        out = tmp_path / build.__name__
        program = (
            f"from {__name__} import *; predict({build.__name__}(), photos(), {str(out)!r}, precision='int8')"
        )
        subprocess.run(
            [sys.executable, "-c", program], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}, check=True
        )
        here = stored(predict(build(), photos(), precision="int8"))
        assert functional.cosine_similarity(stored(rts.Result.from_folder(out)), here).min() > 0.9999


@pytest.mark.release
@pytest.mark.model(RESNET)
def test_a_pretrained_resnet_keeps_its_features():
    import timm
    from PIL import Image
    from sklearn.datasets import load_sample_images
    from torchvision import transforms

    torch.manual_seed(0)
    crop = transforms.Compose([transforms.RandomResizedCrop(224, (0.2, 1)), transforms.ToTensor()])
    data = [(crop(Image.fromarray(photo)) - 0.45) / 0.225 for photo in load_sample_images().images * 32]
    model = timm.create_model(RESNET.removeprefix("timm/"), pretrained=True, num_classes=0).eval()
    assert cosines(predict(model, data, precision="int8"), model, data).mean() > 0.995


@pytest.mark.release
@pytest.mark.model(MINILM)
def test_a_pretrained_encoder_keeps_its_embeddings():
    from sentence_transformers import SentenceTransformer

    from devtools.loopback import ROOT

    texts = [text[:300] for text in (ROOT / "docs" / "jobs.md").read_text().split("\n\n")[:64]]
    encoder = SentenceTransformer(MINILM, device="cpu")
    found = stored(predict(encoder, texts, precision="int8"))
    exact = encoder.encode(texts, convert_to_tensor=True)
    assert 0.995 < functional.cosine_similarity(found, exact).mean() < 1 - 1e-5
