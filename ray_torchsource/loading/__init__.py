"""The training loader: one data set-up for every launcher, sharded and resumable."""

from ray_torchsource.loading._loader import Loader, setup_dataloader

__all__ = ["Loader", "setup_dataloader"]
