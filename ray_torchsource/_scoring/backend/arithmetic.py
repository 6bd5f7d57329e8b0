"""The kernels of one precision."""

from torch import Tensor

from ray_torchsource._scoring.backend.convolutions import FloatKernel, Kernels, Packed, finite_nodes
from ray_torchsource._scoring.backend.fusing import Convolution
from ray_torchsource._scoring.backend.products import float_product


class Arithmetic:
    """This one is float32. `int8/` has two others.

    Attributes:
        is_exact: The model itself may score a batch in its place, since it gives the same.
    """

    is_exact = True

    def kernels(self, convolutions: list[Convolution], packed: Packed) -> Kernels:
        """A kernel for each of a graph's convolutions."""
        finite = finite_nodes(convolutions)
        return {convolution.last: FloatKernel(convolution, packed, finite) for convolution in convolutions}

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        """A linear layer's result for a matrix. None leaves it to torch."""
        return float_product(x, weight, bias)
