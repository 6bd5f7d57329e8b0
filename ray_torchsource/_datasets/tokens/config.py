"""Nanoset's arguments from a training config in nanotron's shape."""

import io
import math
import os
import reprlib
from collections.abc import Mapping
from typing import IO, Any

import yaml

from ray_torchsource._core.storage import is_uri, locate, redact

_MAX_BYTES = 2**20
_PATH_KEYS = ("dataset_folder", "dataset_path")
_BATCH_KEYS = ("tokens.micro_batch_size", "tokens.batch_accumulation_per_replica", "parallelism.dp")
_NANOTRON_DEFAULT_SEED = 42


class _Loader(yaml.SafeLoader):
    """PyYAML keeps the last of two equal keys, which would drop a source or a weight in silence."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise ValueError(
                    f"line {key.start_mark.line + 1} repeats the key {redact(key.value)!r}. Keep one."
                )
            seen.add(key.value)
        return node


def read_config(
    path: str | os.PathLike[str], stage: str | int | None, overrides: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Returns the constructor's arguments for each stage of token files, up to the chosen one.

    What `overrides` gives need not be in the file.
    """
    config = _load(path)
    stages = _stages(config)
    chosen = _choose(stages, stage)
    last = _arguments(config, stages, chosen, overrides)
    if overrides.get("order") == "nanotron":
        return [last]
    # These two describe one stage, so the earlier ones keep their own where the file gives them.
    own = set() if "dataset_paths" in overrides else {"dataset_weights"}
    if all(_find(config, key) is not None for key in (*_BATCH_KEYS, "tokens.train_steps")):
        own.add("num_samples")
    common = {name: value for name, value in overrides.items() if name not in own}
    earlier = [
        _arguments(config, stages, other, common)
        for other in sorted(stages, key=_start)
        if _start(other) < _start(chosen) and any(_find(other, f"data.dataset.{key}") for key in _PATH_KEYS)
    ]
    return [*earlier, last]


def _start(stage: dict[str, Any]) -> int:
    return _number(stage, "start_training_step")


def _arguments(
    config: Any, stages: list[dict[str, Any]], chosen: dict[str, Any], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    arguments = {} if "dataset_paths" in overrides else _sources(chosen)
    if "dataset_weights" in overrides and isinstance(arguments.get("dataset_paths"), dict):
        arguments["dataset_paths"] = list(arguments["dataset_paths"])
    seed = _find(chosen, "data.seed")
    arguments["seed"] = _NANOTRON_DEFAULT_SEED if seed is None else _number(chosen, "data.seed", minimum=0)
    if _find(chosen, "data.dataset.token_size_in_bytes") is not None:
        arguments["dtype"] = f"uint{8 * _number(chosen, 'data.dataset.token_size_in_bytes')}"
    if "sequence_length" not in overrides:
        own = chosen.get("sequence_length") is not None
        arguments["sequence_length"] = (
            _number(chosen, "sequence_length") if own else _number(config, "tokens.sequence_length")
        )
    if "num_samples" not in overrides:
        steps = _steps(config, stages, chosen)
        arguments["num_samples"] = steps * math.prod(_number(config, key) for key in _BATCH_KEYS)
    return {**arguments, **overrides}


def _load(path: str | os.PathLike[str]) -> Any:
    with _opened(path) as file:
        content = file.read(_MAX_BYTES + 1)
    if len(content) > _MAX_BYTES:
        raise ValueError("it is larger than 1 MiB, the limit for a config.")
    try:
        # From a stream, an error quotes no line of the file, which may hold a URI's credentials.
        return yaml.load(io.BytesIO(content), _Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"it is not valid YAML in UTF-8: {' '.join(str(error).split())}") from error
    except RecursionError:
        raise ValueError("it is nested too deeply to be a config.") from None


def _opened(path: str | os.PathLike[str]) -> IO[bytes]:
    if not is_uri(os.fspath(path)):
        return open(path, "rb")
    filesystem, full_path = locate(path)
    return filesystem.open_input_stream(full_path)


def _find(tree: Any, dotted: str) -> Any:
    for key in dotted.split("."):
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree


def _number(tree: Any, dotted: str, *, minimum: int = 1) -> int:
    value = _find(tree, dotted)
    if (isinstance(value, float) and value.is_integer()) or (isinstance(value, str) and value.isdecimal()):
        value = int(value)
    if type(value) is not int or value < minimum:
        found = "missing" if value is None else reprlib.repr(value)
        raise ValueError(f"{dotted} must be a whole number of {minimum} or more, but is {found}.")
    return value


def _stages(config: Any) -> list[dict[str, Any]]:
    stages = _find(config, "data_stages")
    if stages is None and _find(config, "data") is not None:
        return [{"start_training_step": 1, "data": config["data"]}]
    if not isinstance(stages, list) or not stages or not all(isinstance(stage, dict) for stage in stages):
        raise ValueError(
            "data_stages must be a list of stages, each with name, start_training_step and data."
        )
    starts = sorted(map(_start, stages))
    if starts[0] != 1 or len(set(starts)) < len(starts):
        raise ValueError(f"the stages start at steps {starts}, but one must start at 1, and no two together.")
    return stages


def _choose(stages: list[dict[str, Any]], wanted: str | int | None) -> dict[str, Any]:
    names = [stage.get("name") for stage in stages]
    if wanted is None and len(stages) == 1:
        return stages[0]
    if isinstance(wanted, str) and names.count(wanted) == 1:
        return stages[names.index(wanted)]
    if isinstance(wanted, int) and 0 <= wanted < len(stages):
        return stages[wanted]
    listed = ", ".join(reprlib.repr(n) if isinstance(n, list | dict) else repr(n) for n in names)
    raise ValueError(
        f"stage={wanted!r} does not pick one of its data stages: {listed}. "
        f"Pass one's name as stage=, or its number from 0 to {len(stages) - 1}."
    )


def _sources(stage: dict[str, Any]) -> dict[str, Any]:
    given = [paths for key in _PATH_KEYS if (paths := _find(stage, f"data.dataset.{key}")) is not None]
    if len(given) != 1:
        raise ValueError("a stage's data.dataset must have either dataset_folder or dataset_path.")
    paths = [given[0]] if isinstance(given[0], str) else given[0]
    if not isinstance(paths, list | dict) or not all(isinstance(path, str) for path in paths):
        raise ValueError(
            "a stage's sources must be a path, a list of paths, or lines of `path: weight` with no dashes, "
            f"but are {redact(reprlib.repr(paths))}."
        )
    if _find(stage, "data.dataset.dataset_max_tokens") is not None:
        raise ValueError("dataset_max_tokens is not supported. Remove it, and name fewer files.")
    return {"dataset_paths": paths, "dataset_weights": _find(stage, "data.dataset.dataset_weights")}


def _steps(config: Any, stages: list[dict[str, Any]], chosen: dict[str, Any]) -> int:
    start, last = _start(chosen), _number(config, "tokens.train_steps")
    if start > last:
        raise ValueError(f"this stage starts at step {start}, but tokens.train_steps is only {last}.")
    return min([last + 1, *(other for other in map(_start, stages) if other > start)]) - start
