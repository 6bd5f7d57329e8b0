"""A preprocessor as a checkpoint keeps it: ours as kind and arguments, and the rest as a pickle."""

import io
from dataclasses import dataclass
from typing import Any

from ray import cloudpickle
from ray.data.preprocessor import Preprocessor as RayPreprocessor

from ray_torchsource._ray.checkpoint import unpickling
from ray_torchsource._ray.preprocess.chain import Chain
from ray_torchsource._ray.preprocess.mapper import BatchMapper

_SETTINGS = ("transform_batch_size", "num_cpus", "num_gpus", "concurrency")


@dataclass(frozen=True)
class StoredPreprocessor:
    """`recipe` is plain JSON, and refers by position to the list of objects in `pickled`."""

    recipe: dict[str, Any]
    pickled: bytes

    @classmethod
    def of(cls, preprocessor: RayPreprocessor) -> "StoredPreprocessor":
        objects: list[Any] = []
        recipe = _to_recipe(preprocessor, objects)
        try:
            return cls(recipe, cloudpickle.dumps(objects))
        except Exception as error:
            raise TypeError(
                f"The preprocessor {preprocessor!r} cannot be pickled ({error}). Give BatchMapper a class, "
                "and create locks, files and connections in its __init__."
            ) from error

    def load(self) -> RayPreprocessor:
        try:
            objects = unpickling.Unpickler(io.BytesIO(self.pickled)).load()
        except (ImportError, AttributeError) as error:
            error.add_note("The checkpoint's preprocessor refers to code that must be importable here.")
            raise
        return _from_recipe(self.recipe, objects)


def _to_recipe(preprocessor: RayPreprocessor, objects: list[Any]) -> dict[str, Any]:
    recipe: dict[str, Any]
    # A subclass may hold anything, so only the exact types are taken apart.
    if type(preprocessor) is Chain:
        recipe = {"kind": "Chain", "members": [_to_recipe(p, objects) for p in preprocessor.preprocessors]}
    elif type(preprocessor) is BatchMapper:
        objects.append(preprocessor.fn)
        recipe = {"kind": "BatchMapper", "fn": len(objects) - 1, "batch_format": preprocessor.batch_format}
    else:
        objects.append(preprocessor)
        return {"kind": "pickle", "object": len(objects) - 1}
    return recipe | {name: getattr(preprocessor, name) for name in _SETTINGS}


def _from_recipe(recipe: dict[str, Any], objects: list[Any]) -> RayPreprocessor:
    if recipe["kind"] == "pickle":
        return objects[recipe["object"]]
    settings = {name: recipe[name] for name in _SETTINGS}
    if recipe["kind"] == "Chain":
        return Chain(*(_from_recipe(member, objects) for member in recipe["members"]), **settings)
    return BatchMapper(objects[recipe["fn"]], recipe["batch_format"], **settings)
