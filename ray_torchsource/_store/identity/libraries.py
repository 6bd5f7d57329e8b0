"""What counts in the objects of particular libraries, which are known by name and never imported."""

import functools
import mmap
import os
import re
from types import MethodType
from typing import Any

import torch
from torch import nn

from ray_torchsource._core.held import attributes_of
from ray_torchsource._core.torch_compat.pipelines import PIPELINE_OPTIONS
from ray_torchsource._store.identity.digests import Digest, hashed, of_weights
from ray_torchsource._store.identity.graphs import script_contents
from ray_torchsource._store.identity.kinds import ARRAYS, comes_from, is_users_class
from ray_torchsource._store.identity.tensors import file_digest

_MODULE_BOOKKEEPING = frozenset(vars(nn.Module())) | {
    *("_compiled_call_impl", "_is_hf_initialized", "_hf_hook", "_old_forward", "hf_device_map", "qconfig"),
    *("_is_torch_compile", "_compile_kwargs", "_ddp_params_and_buffers_to_ignore"),
}
_LIGHTNING_BOOKKEEPING = frozenset(
    [
        "_trainer",
        "_fabric",
        "_fabric_optimizers",
        "_device",
        "_dtype",
        "_example_input_array",
        "_automatic_optimization",
        "_strict_loading",
        "_current_fx_name",
        "_param_requires_grad_state",
        "_metric_attributes",
        "_compiler_ctx",
        "_device_mesh",
        "_log_hyperparams",
        "_hparams_name",
        "_hparams_initial",
        "_jit_is_scripting",
        "prepare_data_per_node",
        "allow_zero_length_dataloader_with_multiple_devices",
    ]
)
# Where a model came from, and what saving or loading notes in it.
_TRANSFORMERS_BOOKKEEPING = frozenset(
    [
        "name_or_path",
        "transformers_version",
        "architectures",
        "model_type",
        "dtype",
        "torch_dtype",
        "warnings_issued",
        "all_tied_weights_keys",
        "gradient_checkpointing",
        "device",
    ]
)
_SENTENCE_TRANSFORMERS_BOOKKEEPING = frozenset(
    [
        *("model_card_data", "_model_card_vars", "_model_card_text", "trust_remote_code"),
        *("_device_map", "_modules_placed", "_accelerate_placement_hook", "is_hpu_graph_enabled"),
        *("_prompt_length_mapping", "_method_signature_cache", "_chat_template_suffix_cache"),
    ]
)
_TOKENIZER_SETTINGS = (
    *("model_max_length", "padding_side", "truncation_side", "model_input_names", "special_tokens_map"),
    *("chat_template", "clean_up_tokenization_spaces", "split_special_tokens", "do_lower_case"),
    *("add_prefix_space", "add_bos_token", "add_eos_token"),
)
# In protobuf, the entry "location" of a tensor's `external_data`, up to the length of its value.
_ONNX_LOCATION = re.compile(rb"\x0a\x08location\x12([\x80-\xff]?[\x00-\x7f])")
_TOKENIZER_STAGES = ("normalizer", "pre_tokenizer", "post_processor", "decoder")
# The compiled classes of these say all of their content when they are pickled.
_PICKLED_MODULES = ("operator", "datetime", "decimal", "array", "sklearn", "scipy", "zoneinfo")


def contents_of(value: Any) -> Any:
    """What stands for an object whose attributes say too little or too much. None for any other."""
    cls = type(value)
    if issubclass(cls, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        return script_contents(value)
    if issubclass(cls, torch._C.ScriptMethod):
        return [value.name, torch.jit._recursive.wrap_cpp_module(value.owner)]
    if issubclass(cls, torch.ScriptObject):  # Such as a quantised layer's packed weights.
        return value.__getstate__() if value._has_method("__getstate__") else None
    if cls is slice:
        return [value.start, value.stop, value.step]
    if comes_from(cls, "transformers.tokenization_utils_base") and hasattr(cls, "get_vocab"):
        return _transformers_tokenizer(value)
    if comes_from(cls, "tokenizers") and cls.__name__ == "Tokenizer":
        return [value.get_vocab_size(), value.padding, value.truncation, _tokenizer_stages(value)]
    if is_onnx_session(cls):
        return _onnx_model(vars(value))
    if comes_from(cls, *_PICKLED_MODULES) and attributes_of(value) is None:
        return list(value.__reduce_ex__(2)[1:3])
    return None


def is_onnx_session(cls: type) -> bool:
    return any(base.__name__ == "InferenceSession" for base in cls.__mro__)


def _onnx_model(attributes: dict[str, Any]) -> bytes | Digest | None:
    if not (path := attributes.get("_model_path")):
        return attributes.get("_model_bytes")
    graph = file_digest(path)
    weights = [file_digest(os.path.join(os.path.dirname(path), name)) for name in _onnx_weight_files(path)]
    return of_weights(hashed(graph, *weights) if weights else graph)


def _onnx_weight_files(path: str) -> list[str]:
    """The files beside an ONNX model in which it keeps its weights, as torch's exporter does by default."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        spans = [(found.end(), found[1]) for found in _ONNX_LOCATION.finditer(content)]
        names = [content[start : start + _varint(length)] for start, length in spans]
    return [os.fsdecode(name) for name in dict.fromkeys(names)]


def _varint(content: bytes) -> int:
    return sum((byte & 0x7F) << (7 * place) for place, byte in enumerate(content))


def _transformers_tokenizer(tokenizer: Any) -> list[Any]:
    settings = {name: getattr(tokenizer, name, None) for name in _TOKENIZER_SETTINGS}
    # Each call sets the backend's padding and truncation, so those are left out.
    backend = vars(tokenizer).get("_tokenizer")
    return [len(tokenizer), settings, _tokenizer_stages(backend)]


def _tokenizer_stages(tokenizer: Any) -> list[str]:
    stages = [getattr(tokenizer, name, None) for name in _TOKENIZER_STAGES]
    return [str(stage.__getstate__()) for stage in stages if stage is not None]


def without_bookkeeping(value: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    """An object's attributes, without those that a library keeps for its own purposes."""
    cls = type(value)
    dropped = {name for name in attributes if str(name).startswith(("__", "_torchdynamo", "_dynamo"))}
    private = {name for name in attributes if str(name).startswith("_")}
    if issubclass(cls, nn.Module):
        dropped |= _MODULE_BOOKKEEPING | _recomputed_by_hooks(value)
        if "_hf_hook" in attributes:  # accelerate has wrapped it, to move the inputs between devices.
            dropped.add("forward")
    elif not is_users_class(cls):
        dropped |= {name for name in private if "cache" in name}
    if comes_from(cls, "lightning", "pytorch_lightning"):
        dropped |= _LIGHTNING_BOOKKEEPING
        if not attributes.get("_hparams"):  # An empty one appears when it is first read.
            dropped.add("_hparams")
    if comes_from(cls, "torchmetrics"):  # A metric's sums are named in `_defaults`.
        dropped |= private | set(attributes.get("_defaults", ()))
    if comes_from(cls, "transformers"):
        dropped |= _TRANSFORMERS_BOOKKEEPING | {"_name_or_path", "_commit_hash"}
        dropped |= {name for name in private if _is_transformers_own(cls, name, attributes[name])}
    if comes_from(cls, "transformers.pipelines"):
        dropped = (dropped - PIPELINE_OPTIONS) | {"call_count"}
    if comes_from(cls, "sentence_transformers"):
        dropped |= _SENTENCE_TRANSFORMERS_BOOKKEEPING
    if issubclass(cls, torch.fx.GraphModule):  # The graph has all but the tensors.
        dropped |= {name for name, held in attributes.items() if not isinstance(held, ARRAYS)}
    return {name: held for name, held in attributes.items() if name not in dropped}


def _is_transformers_own(cls: type, name: str, value: Any) -> bool:
    if isinstance(value, ARRAYS):
        return False
    if not is_users_class(cls):
        return True
    # The user's subclass may have private settings too, and its own code assigns those.
    functions = [member for base in cls.__mro__ if is_users_class(base) for member in vars(base).values()]
    return not any(
        name in function.__code__.co_names for function in functions if hasattr(function, "__code__")
    )


def _recomputed_by_hooks(module: nn.Module) -> set[str]:
    """The weights that pruning, `weight_norm` and `spectral_norm` derive from others before each call."""
    hooks = [hook for hook in module._forward_pre_hooks.values() if comes_from(type(hook), "torch.nn.utils")]
    return {vars(hook).get("_tensor_name") or vars(hook).get("name", "") for hook in hooks}


def is_bookkeeping_hook(hook: Any) -> bool:
    """Whether a library added this forward hook to watch or check a call, perhaps during the first one."""
    while isinstance(hook, functools.partial | MethodType):
        hook = hook.func if isinstance(hook, functools.partial) else hook.__func__
    module = f"{getattr(hook, '__module__', '')}."
    if module.startswith("torch.nn.utils."):
        return False
    return module.startswith(("torch.", "transformers.", "accelerate.", "lightning.", "pytorch_lightning."))


def children_of(module: nn.Module) -> dict[str, Any]:
    """A module's children in order, without the one in which torch.export checks the inputs' shapes."""
    return {name: child for name, child in module._modules.items() if name != "_guards_fn"}


def is_compiled_class(cls: type) -> bool:
    """Whether instances keep content outside their attributes, as those of an extension module do."""
    return cls.__basicsize__ > _PythonClass.__basicsize__ or comes_from(cls, "pybind11_builtins", "_ctypes")


class _PythonClass:
    """Has the size of any class that is written in Python."""
