"""A folder never mixes two models, and a harmless edit never costs a whole run."""

import subprocess
import sys
import time
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import ray_torchsource as rts
from tests._jobs.data import Numbers, Stream, column, contents, linear, predict, snapshot


def cut(samples, max_length):
    return torch.stack([sample["x"].clamp(max=max_length) for sample in samples])


def above(threshold):
    return lambda output, batch: output[:, 0] > threshold


class InNumpy(nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.weights = np.array(weights)

    def forward(self, x):
        return torch.from_numpy((x.numpy() @ self.weights > 0) * 1)


def quantised(weight):
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(linear(weight)))


def clipping(most):
    mapper = rts.BatchMapper(lambda batch: {**batch, "x": np.minimum(batch["x"], most)})
    return rts.TorchCheckpoint.from_model(linear(), preprocessor=mapper)


# Each pair gives the same rows for the first samples, so that scoring those again would show nothing.
CHANGES = {
    "collate_fn": lambda old: {"collate_fn": partial(cut, max_length=128 if old else 512)},
    "postprocess": lambda old: {"postprocess": above(500 if old else 600)},
    "the model's modules": lambda old: {
        "model": nn.Sequential(linear(), nn.Identity() if old else nn.ReLU())
    },
    "the model's weights": lambda old: {"model": InNumpy([1.0, 2.0 if old else 3.0])},
    "weights": lambda old: {"model": quantised((1.0, 2.0 if old else 3.0)), "postprocess": above(0)},
    "autocast": lambda old: {"autocast": old},
    "preprocessor": lambda old: {"model": clipping(50 if old else 60)},
    "keep": lambda old: {"keep": [] if old else ["id"]},
}


@pytest.mark.filterwarnings("ignore:.*quantiz")
@pytest.mark.parametrize("ids", [range(30), range(300, 330)], ids=["more keys", "only new keys"])
@pytest.mark.parametrize("part", CHANGES)
@pytest.mark.usefixtures("no_workers")
def test_another_identity_is_refused_and_the_part_is_named(part, ids, tmp_path):
    def run(ids, old):
        options = CHANGES[part](old)
        return predict(
            options.pop("model", linear()), list(Stream(ids)), tmp_path / "out", key="id", **options
        )

    run(range(1, 20), old=True)
    before = snapshot(tmp_path / "out")
    with pytest.raises(ValueError, match=f'This differs: .*{part}.*version="v1".*overwrite=True'):
        run(ids, old=False)
    assert snapshot(tmp_path / "out") == before
    assert run(ids, old=True).rows == len({*range(1, 20), *ids})


def test_a_factorys_model_has_the_same_identity_on_either_engine(cluster, tmp_path):
    options = {"postprocess": above(9), "collate_fn": partial(cut, max_length=99), "key": "id"}
    for length, engine in (10, "local"), (20, "ray"), (30, "local"):
        assert (
            predict(linear, list(Stream(range(length))), tmp_path / "out", engine=engine, **options).new_rows
            == 10
        )
    with pytest.raises(ValueError, match="the model's weights"):
        predict(
            partial(linear, (2.0, 2.0)), list(Stream(range(40))), tmp_path / "out", engine="ray", **options
        )


@pytest.mark.usefixtures("no_workers")
def test_a_folder_takes_the_first_version_that_it_is_given_and_refuses_another(tmp_path):
    def run(length, postprocess, **options):
        return predict(linear(), Numbers(length), tmp_path / "out", postprocess=postprocess, **options)

    run(10, lambda output, batch: output * 2)
    assert run(10, lambda output, batch: output + output, version="v3").new_rows == 0
    with pytest.raises(ValueError, match="rows of version 'v3', but this call has version 'v4'"):
        run(20, lambda output, batch: output + output, version="v4")
    with pytest.raises(ValueError, match="pass the folder's version='v3'"):
        run(20, lambda output, batch: output * 2)
    assert column(run(20, lambda output, batch: 2 * output, version="v3")) == {
        n: [6.0 * n] for n in range(20)
    }
    with pytest.raises(ValueError, match="holds other rows than this call gives"):
        run(30, lambda output, batch: 3 * output, version="v3")


@pytest.mark.parametrize("length", [20, 30], ids=["nothing new", "more rows"])
def test_what_the_identity_cannot_see_shows_when_a_batch_is_scored_again(length, engine, tmp_path):
    def scaled(output, batch):
        return output * float((tmp_path / "scale").read_text())

    (tmp_path / "scale").write_text("1")
    predict(linear(), Numbers(20), tmp_path / "out", postprocess=scaled)
    (tmp_path / "scale").write_text("1.01")
    before = snapshot(tmp_path / "out")
    with pytest.raises(ValueError, match=r"'predictions' differs for keys such as .*a library"):
        predict(linear(), Numbers(length), tmp_path / "out", postprocess=scaled, engine=engine)
    assert snapshot(tmp_path / "out") == before


UNSTEADY = {
    "the time": lambda output, batch: {"y": output, "at": [time.time()] * len(output)},
    "the second": lambda output, batch: {"y": output, "at": [int(time.time())] * len(output)},
    "the day": lambda output, batch: {"y": output, "at": [f"2027-01-{len(output):02}"] * len(output)},
    "a draw": lambda output, batch: torch.rand(len(output)) < 0.1,
    "unseeded noise": lambda output, batch: np.random.default_rng().random(len(output)),
    "the batch": lambda output, batch: output - output.mean(),
}


@pytest.mark.parametrize("kind", [list, Stream])
@pytest.mark.parametrize("name", UNSTEADY)
def test_outputs_that_depend_on_more_than_their_sample_are_no_reason_to_refuse(name, kind, tmp_path):
    for length, size in (20, 8), (30, 3), (40, 5):
        data = Stream(range(length)) if kind is Stream else list(Stream(range(length)))
        result = predict(
            linear(), data, tmp_path / "out", key="id", postprocess=UNSTEADY[name], batch_size=size
        )
    assert (result.rows, result.new_rows) == (40, 10)


@pytest.mark.parametrize("kind", [list, Stream])
@pytest.mark.usefixtures("no_workers")
def test_where_nothing_can_be_scored_again_and_a_part_is_unseen_adding_needs_a_version(kind, tmp_path):
    prices = pd.DataFrame({"price": [2.0]})

    def run(ids, **options):
        data = Stream(ids) if kind is Stream else list(Stream(ids))
        priced = lambda output, batch: output * prices["price"][0]  # noqa: E731
        return predict(linear(), data, tmp_path / "out", key="id", postprocess=priced, **options)

    run(range(10))
    assert run(range(15)).new_rows == 5
    before = contents(tmp_path / "out")
    with pytest.raises(ValueError, match=r"nothing shows whether .*DataFrame.*version="):
        run(range(20, 25))
    assert contents(tmp_path / "out") == before
    assert run(range(20, 25), version="v1").rows == 20


SCRIPT = """
import sys, torch, ray_torchsource as rts
LIMIT = 3

class Net(torch.nn.Module):
    def forward(self, x):
        return x * 2  # COMMENT

rows = torch.arange(float(sys.argv[2]))[:, None]
result = rts.predict(Net(), rows, sys.argv[1], postprocess=lambda y, _: y > LIMIT, engine="local")
print(result.new_rows)
"""


def test_a_script_with_another_comment_in_another_folder_is_the_same(tmp_path):
    for folder, script, rows in (
        ("a", SCRIPT, 5),
        ("b", "# More.\n\n" + SCRIPT.replace("COMMENT", "other"), 7),
    ):
        (path := tmp_path / folder / f"{folder}.py").parent.mkdir()
        path.write_text(script)
        printed = subprocess.check_output([sys.executable, path, tmp_path / "out", str(rows)], text=True)
    assert printed.strip() == "2"


@pytest.mark.parametrize("key", [None, "id"])
def test_a_preprocessor_that_depends_on_its_batch_is_no_reason_to_refuse(key, tmp_path):
    centring = rts.BatchMapper(lambda batch: {**batch, "x": batch["x"] - batch["x"].mean()})
    checkpoint = rts.TorchCheckpoint.from_model(linear(), preprocessor=centring)
    options = {"key": key, "batch_size": 8, "preprocess_batch_size": 32}
    for length in 40, 50:
        result = predict(checkpoint, list(Stream(range(length))), tmp_path / "out", **options)
    assert result.new_rows == 10


def test_rows_that_a_stopped_run_added_unchecked_never_vouch_for_a_later_one(tmp_path, small_parts):
    def run(scale, data):
        (tmp_path / "scale").write_text(str(scale))
        return predict(linear(), data, tmp_path / "out", key="id", batch_size=4, postprocess=scaled)

    def scaled(output, batch):
        return output * float((tmp_path / "scale").read_text())

    run(1, Stream(range(20, 0, -1)))
    with pytest.raises(rts.SampleError):
        run(10, Stream(range(40, 0, -1), fail_at=25))
    with pytest.raises(ValueError, match="holds other rows"):
        run(10, Stream(range(40, 0, -1)))
    assert column(run(1, Stream(range(40, 0, -1)))) == {f"r{n}": [3.0 * n] for n in range(1, 41)}


@pytest.mark.parametrize("build", [lambda: nn.LazyLinear(1), lambda: nn.Embedding(50, 2, max_norm=0.1)])
@pytest.mark.usefixtures("no_workers")
def test_a_model_whose_calls_change_its_weights_is_still_the_same_model(build, tmp_path):
    model = build()
    data = torch.arange(50)[:, None] if isinstance(model, nn.Embedding) else torch.rand(50, 2)
    assert [predict(model, data[:n], tmp_path / "out").new_rows for n in (10, 20, 30)] == [10, 10, 10]
