"""A preprocessor as a checkpoint keeps it: ours as kind and arguments, and the rest as a pickle."""

from dataclasses import dataclass
from typing import Any

from ray import cloudpickle
from ray.data.preprocessor import Preprocessor as RayPreprocessor

from ray_torchsource.preprocess.chain import Chain
from ray_torchsource.preprocess.mapper import BatchMapper

_SETTINGS = ("transform_batch_size", "num_cpus", "num_gpus", "concurrency")


@dataclass(frozen=True)
class StoredPreprocessor:
    """`recipe` is plain JSON, and refers by position to the list of objects in `pickled`."""

    recipe: dict[str, Any]
    pickled: bytes

    @classmethod
    def of(cls, preprocessor: RayPreprocessor) -> "StoredPreprocessor":
        objects: list[Any] = []
        recipe = _describe(preprocessor, objects)
        try:
            return cls(recipe, cloudpickle.dumps(objects))
        except Exception as error:
            raise TypeError(
                f"The preprocessor {preprocessor!r} cannot be pickled ({error}). Give BatchMapper a class, "
                "and create locks, files and connections in its __init__."
            ) from error

    def load(self) -> RayPreprocessor:
        try:
            objects = cloudpickle.loads(self.pickled)
        except (ImportError, AttributeError) as error:
            error.add_note("The checkpoint's preprocessor refers to code that must be importable here.")
            raise
        return _build(self.recipe, objects)


def _describe(preprocessor: RayPreprocessor, objects: list[Any]) -> dict[str, Any]:
    recipe: dict[str, Any]
    # A subclass may hold anything, so only the exact types are taken apart.
    if type(preprocessor) is Chain:
        recipe = {"kind": "Chain", "members": [_describe(p, objects) for p in preprocessor.preprocessors]}
    elif type(preprocessor) is BatchMapper:
        objects.append(preprocessor.fn)
        recipe = {"kind": "BatchMapper", "fn": len(objects) - 1, "batch_format": preprocessor.batch_format}
    else:
        objects.append(preprocessor)
        return {"kind": "pickle", "object": len(objects) - 1}
    return recipe | {name: getattr(preprocessor, name) for name in _SETTINGS}


def _build(recipe: dict[str, Any], objects: list[Any]) -> RayPreprocessor:
    if recipe["kind"] == "pickle":
        return objects[recipe["object"]]
    settings = {name: recipe[name] for name in _SETTINGS}
    if recipe["kind"] == "Chain":
        return Chain(*(_build(member, objects) for member in recipe["members"]), **settings)
    return BatchMapper(objects[recipe["fn"]], recipe["batch_format"], **settings)
