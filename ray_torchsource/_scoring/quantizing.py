"""The calibration of a model for `precision="int8"`, or the reason why it can have none."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ray_torchsource._core.seeding import RandomStream, in_turn
from ray_torchsource._core.torch_compat import onednn
from ray_torchsource._core.torch_compat.models import is_compiled
from ray_torchsource._scoring.adapters.base import Adapter, Calling
from ray_torchsource._scoring.backend.int8.arithmetic import Layers
from ray_torchsource._scoring.backend.int8.calibrating import Observer, UnfusedConvolutions, without_rows
from ray_torchsource._scoring.inputs import Batch
from ray_torchsource._scoring.scorer import Raised, Scorer

_LEAST_SHARE = 0.25  # Of a model's operations. With fewer in int8, it would gain next to nothing.


def check_precision(calling: Calling) -> None:
    """Refuses the arguments that do not go with it."""
    if calling.precision is None:
        return
    if calling.precision != "int8":
        raise ValueError(
            f'precision must be "int8" or None, but got {calling.precision!r}. For 16 bits, pass autocast.'
        )
    if calling.autocast:
        raise ValueError('precision="int8" and autocast are two precisions. Leave one of them out.')
    if calling.device != "auto" and torch.device(calling.device or "cpu").type != "cpu":
        raise ValueError(
            f'precision="int8" runs on CPUs, but device is {calling.device!r}. On a GPU, pass autocast.'
        )


def _refusal(cause: str) -> ValueError:
    return ValueError(f'This model cannot run in int8: {cause}. Otherwise leave out precision="int8".')


def check_can_be_quantized(adapter: Adapter) -> None:
    """Refuses what shows without a row."""
    if not onednn.is_usable():
        raise _refusal("that takes an x86 CPU with AVX2, and torch.backends.mkldnn enabled")
    if not adapter.modules():
        raise _refusal(f"a {type(adapter.model).__name__} shows no torch layers. Pass the nn.Module")
    layers = [layer for module in adapter.modules() for layer in module.modules()]
    if any(map(is_compiled, layers)):
        raise _refusal("it is compiled, scripted or exported. Pass the plain nn.Module")
    if any(getattr(layer, "use_nested_tensor", False) for layer in layers):
        raise _refusal(
            "its nn.TransformerEncoder takes nested tensors. Build it with enable_nested_tensor=False"
        )
    if not _count_weights(layers, nn.Linear) + _count_weights(layers, nn.Conv2d):
        raise _refusal("it has no nn.Linear or nn.Conv2d in float32. If it has others, call float() on it")


def _count_weights(layers: Sequence[nn.Module], kind: type[nn.Linear | nn.Conv2d]) -> int:
    weights = [layer.weight for layer in layers if isinstance(layer, kind)]
    return sum(weight.numel() for weight in weights if weight.dtype == torch.float32)


def layers_without_rows(scorer: Scorer) -> Layers:
    """For a stream, whose rows cannot be had in advance."""
    modules = scorer.adapter.modules()
    layers = [layer for module in modules for layer in module.modules()]
    if _count_weights(layers, nn.Conv2d) > _count_weights(layers, nn.Linear):
        raise _refusal(
            "its convolutions need rows from all through the data, which a stream cannot give. "
            "Use a map-style dataset such as TarDataset, or export the stream first"
        )
    if not (settings := without_rows(modules)):
        raise _refusal("its layers are too small to gain")
    return settings


def calibrated_layers(batches: Sequence[Batch], scorer: Scorer) -> Layers:
    """Calls the model on these batches, without `postprocess`. One that it refuses is passed over."""
    adapter = scorer.adapter
    errors = []
    unfused = UnfusedConvolutions()
    with adapter.opened():
        observer = Observer(adapter.modules())
        with in_turn(), RandomStream(0), adapter.backend.computing_in(observer), unfused:
            for batch in batches:
                if isinstance(answer := scorer.model_alone(batch), Raised):
                    errors.append(answer.error)
        if errors and len(errors) == len(batches):
            errors[0].add_note(f"The model raised on all {len(errors)} rows that were to calibrate it.")
            raise errors[0]
        layers = observer.layers()
    _check_share(observer, layers, unfused.flops, adapter)
    return layers


def _check_share(observer: Observer, layers: dict[str, Any], unfused_flops: int, adapter: Adapter) -> None:
    if layers and observer.flops(list(layers)) >= _LEAST_SHARE * (observer.flops() + unfused_flops):
        return
    if unfused_flops > observer.flops():
        if adapter.calling.call is not None:
            raise _refusal(
                "its work is in convolutions, which are not fused under call=. Use postprocess instead"
            )
        raise _refusal(
            "its work is in convolutions that cannot be fused. That takes a module with at least four Conv2d "
            "layers and one input, and without hooks, state, random draws or branches on a tensor's values"
        )
    if not observer.flops():
        raise _refusal("its layers are too small to gain")
    raise _refusal("its layers lose too much in 8 bits on this data")
