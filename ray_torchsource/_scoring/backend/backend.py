"""The back end of one model, as its adapter and the scorer see it."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import nn

from ray_torchsource._core.torch_compat import onednn
from ray_torchsource._scoring.backend.arithmetic import Arithmetic
from ray_torchsource._scoring.backend.channels_last import with_channels_last
from ray_torchsource._scoring.backend.convolutions import Packed
from ray_torchsource._scoring.backend.int8.arithmetic import Int8
from ray_torchsource._scoring.backend.networks import has_convolutions, with_fused_networks
from ray_torchsource._scoring.backend.products import LEAST_WEIGHTS, LinearLayers, Product, notices_a_mode

FLOAT32 = Arithmetic()
_PRODUCTS = "matrix products"
_FLOPS_PER_CALL = 10**6  # Replacing so many gains what watching one call of torch costs.


class Backend:
    """Picks the kernels from the model, the CPU and counted operations, and never from a timing.

    Several threads may score through it at once. They share the packed weights.

    Args:
        autocast: The model runs under it.
        calibration: For int8. It may be empty until the first batch.

    Attributes:
        used: The kinds of kernel that have scored a batch.
        packed: The convolutions' weights, as the kernels take them.
        is_fixed: What `faster` was told of them.
        expected_rows: Those that the pass will score in float32, where its engine knows that. Else 0.
        product: The float32 kernel of linear layers. Where the weights stay, a faster one may be set.
    """

    def __init__(self, *, autocast: bool, calibration: Mapping[str, Any] | None = None) -> None:
        self.used: set[str] = set()
        self.packed: Packed = {}
        self.is_fixed = False
        self.expected_rows = 0
        self.product: Product = FLOAT32.product
        self._autocast = autocast
        self._calibration = calibration
        self._arithmetic = FLOAT32
        self._this_thread = threading.local()
        self._replaces_products: bool | None = None  # The first batch decides, when the model is in place.
        self._batches_to_skip = 0
        self._next_skip = 1

    @property
    def name(self) -> str:
        """What has scored so far, for a job's report."""
        if self._arithmetic is not FLOAT32:
            return "oneDNN (int8)"
        if not self.used:
            return "torch"
        return f"oneDNN ({', '.join(sorted(self.used, key=str.lower))})"

    @property
    def arithmetic(self) -> Arithmetic:
        """This thread's."""
        return getattr(self._this_thread, "arithmetic", None) or self._arithmetic

    @contextlib.contextmanager
    def computing_in(self, arithmetic: Arithmetic) -> Iterator[None]:
        """Inside, this thread's batches get these kernels in the place of the job's."""
        self._this_thread.arithmetic = arithmetic
        try:
            yield
        finally:
            self._this_thread.arithmetic = None

    def faster(self, module: nn.Module, is_fixed: Callable[[], bool] = lambda: False) -> nn.Module:
        """A module that gives the same outputs, to call in its place. Nothing in `module` is changed.

        `is_fixed` says whether no code can write to the weights. Then they need no look before each batch.
        """
        if not has_convolutions(module):
            return module
        self.is_fixed = is_fixed()
        if self._suits([module]):
            return with_fused_networks(module, self)
        return with_channels_last(module, autocast=self._autocast, is_fixed=self.is_fixed)

    def running(self, modules: Callable[[], list[nn.Module]]) -> contextlib.AbstractContextManager[object]:
        """Goes around one call of the model. `modules` gives those that do its work."""
        if self._calibration and self._arithmetic is FLOAT32:
            self._start_int8(modules(), self._calibration)
        if not self.arithmetic.is_exact:
            return LinearLayers(self.arithmetic.product)
        if self._replaces_products is None:
            self._replaces_products = self._gains_on_products(modules())
        if not self._replaces_products or self._batches_to_skip > 0:
            self._batches_to_skip -= 1
            return contextlib.nullcontext()
        return self._replacing_products()

    def _start_int8(self, modules: list[nn.Module], calibration: Mapping[str, Any]) -> None:
        if not self._suits(modules):
            raise RuntimeError(
                'precision="int8" needs an x86 CPU with AVX2, but this worker scores elsewhere.'
            )
        self._arithmetic = Int8(modules, calibration["layers"])

    @contextlib.contextmanager
    def _replacing_products(self) -> Iterator[None]:
        with LinearLayers(self.product) as layers:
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
