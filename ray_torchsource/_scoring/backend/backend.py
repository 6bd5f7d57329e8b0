"""The back end of one model, as its adapter and the scorer see it."""

import contextlib
from collections.abc import Callable, Iterator

from torch import nn

from ray_torchsource._core.torch_compat import onednn
from ray_torchsource._scoring.backend.channels_last import with_channels_last
from ray_torchsource._scoring.backend.networks import with_fused_networks
from ray_torchsource._scoring.backend.products import (
    LEAST_WEIGHTS,
    LinearLayers,
    float_product,
    notices_a_mode,
)

_PRODUCTS = "matrix products"
_FLOPS_PER_CALL = 10**6  # Replacing so many gains what watching one call of torch costs.


class Backend:
    """Picks the kernels from the model, the CPU and counted operations, and never from a timing.

    Several threads may score through it at once. They share the packed weights.

    Attributes:
        used: The kinds of kernel that have scored a batch.
    """

    def __init__(self, *, autocast: bool) -> None:
        self.used: set[str] = set()
        self._autocast = autocast
        self._replaces_products: bool | None = None  # The first batch decides, when the model is in place.
        self._batches_to_skip = 0
        self._next_skip = 1

    @property
    def name(self) -> str:
        """What has scored so far, for a job's report."""
        if not self.used:
            return "torch"
        return f"oneDNN ({', '.join(sorted(self.used))})"

    def faster(self, module: nn.Module) -> nn.Module:
        """A module that gives the same outputs, to call in its place. Nothing in `module` is changed."""
        if self._suits([module]):
            return with_fused_networks(module, self)
        return with_channels_last(module, autocast=self._autocast)

    @contextlib.contextmanager
    def running(self, modules: Callable[[], list[nn.Module]]) -> Iterator[None]:
        """Goes around one call of the model. `modules` gives those that do its work."""
        if self._replaces_products is None:
            self._replaces_products = self._gains_on_products(modules())
        if not self._replaces_products or self._batches_to_skip > 0:
            self._batches_to_skip -= 1
            yield
            return
        with LinearLayers(float_product) as layers:
            yield
        if layers.flops > layers.calls * _FLOPS_PER_CALL:
            self.used.add(_PRODUCTS)
            self._next_skip = 1
        else:  # A later batch may be larger, so it is tried again, ever more rarely.
            self._batches_to_skip = self._next_skip
            self._next_skip *= 2

    def _suits(self, modules: list[nn.Module]) -> bool:
        is_on_cpu = all(weight.is_cpu for module in modules for weight in module.parameters())
        return is_on_cpu and not self._autocast and onednn.is_usable()

    def _gains_on_products(self, modules: list[nn.Module]) -> bool:
        layers = [layer for module in modules for layer in module.modules()]
        if not (self._suits(modules) and onednn.outruns_mkl()) or any(map(notices_a_mode, layers)):
            return False
        sizes = [layer.in_features * layer.out_features for layer in layers if isinstance(layer, nn.Linear)]
        return max(sizes, default=0) >= LEAST_WEIGHTS
