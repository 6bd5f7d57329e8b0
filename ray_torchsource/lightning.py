"""Lightning Fabric, with its data loaders set up by `setup_dataloader`."""

from typing import TYPE_CHECKING, Any

from ray_torchsource._core.checks import require
from ray_torchsource._core.torch_compat.launchers import check_launched, shards_the_model
from ray_torchsource._core.torch_compat.versions import warn_if_untested
from ray_torchsource._loader.loader import Loader
from ray_torchsource._setup_dataloader import setup_dataloader

if TYPE_CHECKING:
    from lightning.fabric import Fabric as _Fabric
else:
    _Fabric = require("lightning.fabric", extra="lightning").Fabric

__all__ = ["Fabric"]


class Fabric(_Fabric):
    """A `lightning.Fabric` whose loaders shard streams too, and resume in mid-epoch.

    Args:
        *args, **kwargs: Those of `lightning.Fabric`.
    """

    def setup_dataloaders(self, *dataloaders: Any, **options: Any) -> Loader | list[Loader]:
        """Calls `setup_dataloader` on each. As in Lightning, one loader is returned without a list.

        Args:
            *dataloaders: The `DataLoader`s or `DataLoader2`s.
            **options: As for `setup_dataloader`.
        """
        if not dataloaders:
            raise ValueError("setup_dataloaders() needs at least one DataLoader.")
        loaders = [self.setup_dataloader(dataloader, **options) for dataloader in dataloaders]
        return loaders[0] if len(loaders) == 1 else loaders

    def setup_dataloader(
        self,
        dataloader: Any,
        *,
        use_distributed_sampler: bool = True,
        move_to_device: bool = True,
        **options: Any,
    ) -> Loader:
        """`rts.setup_dataloader` with `options`, by default on Fabric's device and ranks.

        Args:
            dataloader: A `DataLoader` or a `DataLoader2`.
            use_distributed_sampler: False says that the data is already split, and is not to be evened out.
            move_to_device: Whether batches go to Fabric's device.
            **options: The arguments of `rts.setup_dataloader`, such as `mode="eval"`.
        """
        warn_if_untested("lightning")
        check_launched(self)
        defaults: dict[str, Any] = {"device": self.device if move_to_device else None}
        # Ranks that share one model by tensor parallelism must see the same batches.
        if (mesh := getattr(self.strategy, "device_mesh", None)) is not None:
            defaults["group"] = mesh.get_group("data_parallel")
        if not use_distributed_sampler:
            defaults |= {"sharding": "none", "uneven": "exact"}
        loader = setup_dataloader(dataloader, **defaults | options)
        if shards_the_model(self.strategy):  # Each forward needs all ranks, in evaluation too.
            loader._change_options(steps_together=True)
        return loader
