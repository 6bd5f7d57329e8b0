"""A preprocessor's identity changes with all that decides its output, and with nothing else."""

import functools
import json
import pickle
import subprocess
import sys

import cloudpickle
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from ray.data import preprocessors as rays
from ray.data.preprocessor import Preprocessor as RayPreprocessor
from torch import nn

import ray_torchsource as rts
from ray_torchsource._store.identity import Identity, of_function

NAME = "the checkpoint's preprocessor"


def difference(old, new):
    return of_function(NAME, old).difference(of_function(NAME, new))


def adding(k, **options):
    return rts.BatchMapper(lambda batch: {"x": batch["x"] + k}, **options)


def mapping_class(k):
    class Add:
        FACTOR = k

        def __init__(self, offset=0):
            self.offset = offset + self.FACTOR
            self.calls = 0

        def __call__(self, batch):
            self.calls += 1
            return {"x": batch["x"] + self.offset}

    return Add


def subclass(base, hook, *, in_code=0, in_attribute=0):
    def transform(self, batch):
        self.last = in_code + self.k
        return batch

    preprocessor = type("Mine", (base,), {hook: transform, "_is_fittable": False, "__module__": "__main__"})()
    preprocessor.k = in_attribute
    return preprocessor


def fitted(preprocessor, stats):
    """Fitting itself would need a cluster."""
    preprocessor.stats_ = stats
    preprocessor._fitted = True
    return preprocessor


def scaler(k):
    return fitted(rays.StandardScaler(["x"]), {"mean(x)": k, "std(x)": 1.0})


BUILDERS = {
    "function": adding,
    "format": lambda k: adding(0, batch_format=["numpy", "torch"][k - 1]),
    "class": lambda k: rts.BatchMapper(mapping_class(k)),
    "partial of a class": lambda k: rts.BatchMapper(functools.partial(mapping_class(0), offset=k)),
    "our chain": lambda k: rts.Chain(adding(0), rts.Chain(scaler(k))),
    "chain's order": lambda k: rts.Chain(adding(k), adding(3 - k)),
    "Ray's chain": lambda k: rays.Chain(scaler(0), adding(k)),
    "numpy hook": lambda k: subclass(rts.Preprocessor, "_transform_numpy", in_code=k),
    "pandas hook": lambda k: subclass(RayPreprocessor, "_transform_pandas", in_code=k),
    "arrow hook": lambda k: subclass(rts.Preprocessor, "_transform_arrow", in_code=k),
    "attribute": lambda k: subclass(RayPreprocessor, "_transform_numpy", in_attribute=k),
    "Ray's setting": lambda k: rays.Normalizer(["x"], norm=f"l{k}"),
    "Ray's dtype": lambda k: rays.Concatenator(["x"], dtype=[np.float32, np.float64][k - 1]),
    "statistics": scaler,
    "Arrow statistics": lambda k: fitted(
        rays.OrdinalEncoder(["x"]), {"unique_values(x)": (pa.array([1.0, 2.0, 2.0 + k]), pa.array([0, 1, 2]))}
    ),
    "categories": lambda k: fitted(rays.Categorizer(["x"]), {"x": pd.CategoricalDtype([1.0, 2.0, 2.0 + k])}),
}


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_a_preprocessor_differs_by_its_content_and_not_by_a_call(build):
    first = of_function(NAME, build(1))
    called = build(1)
    called.transform_batch(pd.DataFrame({"x": [1.0, 2.0]}))
    assert first.difference(of_function(NAME, called)) is None
    assert first.difference(of_function(NAME, pickle.loads(cloudpickle.dumps(called)))) is None
    assert first.difference(of_function(NAME, build(2))).startswith(NAME)
    assert first.unseen == ()


def test_resources_do_not_count():
    options = {"num_cpus": 2, "concurrency": 3, "transform_batch_size": 4}
    assert difference(adding(1), adding(1, **options)) is None
    assert difference(rts.Chain(adding(1)), rts.Chain(adding(1), **options)) is None


def test_a_preprocessor_counts_where_a_function_calls_it():
    def calling(preprocessor):
        return lambda batch: preprocessor.transform_batch(batch)

    for wrap in (calling, lambda preprocessor: preprocessor.transform_batch):
        for build in (BUILDERS["Ray's chain"], BUILDERS["numpy hook"], scaler):
            assert difference(wrap(build(1)), wrap(build(1))) is None
            assert difference(wrap(build(1)), wrap(build(2))) is not None


def test_a_checkpoint_loaded_in_another_process_has_the_same_preprocessor(tmp_path):
    chain = rts.Chain(*[build(1) for build in BUILDERS.values()])
    rts.TorchCheckpoint.from_model(nn.Linear(1, 1), preprocessor=chain).to_uri(str(tmp_path / "saved"))
    script = (
        "import json, sys, ray_torchsource as rts\n"
        "from ray_torchsource._store.identity import of_function\n"
        "loaded = rts.TorchCheckpoint.from_uri(sys.argv[1], trust=True).get_preprocessor()\n"
        "print(json.dumps(of_function(sys.argv[2], loaded).to_json()))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "saved", NAME], text=True)
    assert Identity.from_json(json.loads(output)).difference(of_function(NAME, chain)) is None
