"""accelerate's Accelerator, which prepares our loader in place of its own."""

from typing import Any

import accelerate
import torch.distributed as dist

from ray_torchsource._loader.frameworks import accelerate_settings
from ray_torchsource._loader.frameworks.accelerate_link import Link
from ray_torchsource._loader.frameworks.accelerate_passes import current_pass
from ray_torchsource._loader.frameworks.skipping import skip_first_batches
from ray_torchsource._loader.loader import Loader
from ray_torchsource._setup_dataloader import setup_dataloader


class Accelerator(accelerate.Accelerator):
    """An `accelerate.Accelerator` whose loaders give each sample once, and resume in mid-epoch.

    `prepare` makes a `Loader` of each DataLoader, and `save_state` saves where it stands.

    Args:
        *args, **kwargs: Those of `accelerate.Accelerator`.
    """

    def prepare(self, *args: Any, device_placement: list[bool | None] | None = None) -> Any:
        """As accelerate's, and it also takes a `Loader`.

        Args:
            *args: Models, optimizers, schedulers and loaders.
            device_placement: For each of them, whether it goes to the Accelerator's device.
        """
        for item, places in zip(args, device_placement or [None] * len(args), strict=False):
            if isinstance(item, Loader):
                self.prepare_data_loader(item, places)
        return super().prepare(*args, device_placement=device_placement)

    def prepare_data_loader(
        self,
        data_loader: Any,
        device_placement: bool | None = None,
        slice_fn_for_dispatch: Any = None,
        **options: Any,
    ) -> Loader:
        """`rts.setup_dataloader` with `options`, by default with the Accelerator's device and settings.

        Args:
            data_loader: A `DataLoader`, or a `Loader`, which keeps the options that it was set up with.
            device_placement: Whether batches go to the Accelerator's device.
            slice_fn_for_dispatch: Not used, since no batch is sliced.
            **options: The arguments of `rts.setup_dataloader`, such as `mode="eval"`.
        """
        if isinstance(data_loader, Loader) and not options:
            Link.of(self).add(data_loader, places=device_placement)
            return data_loader
        if self.split_batches:
            group = options.get("group") or accelerate_settings.data_parallel_group(self)
            ranks = self.num_processes if group is None else dist.get_world_size(group)
            data_loader = accelerate_settings.with_split_batches(data_loader, ranks)
        loader = setup_dataloader(data_loader, **options)
        loader._change_options(in_runs=True)
        Link.of(self).add(loader, places=device_placement, is_split=True)
        return loader

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """All ranks' results for the current batch, with each sample's once.

        Args:
            input_data: Tensors with a row for each sample, alone or in containers, or a list of objects.
            use_gather_object: Whether to gather tensors as objects too.
        """
        if (current := current_pass(self)) is None:
            return super().gather_for_metrics(input_data, use_gather_object)
        return current.gather_for_metrics(input_data, use_gather_object)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        """The loader's next epoch, from batch `num_batches` on. After `load_state`, none is skipped twice.

        Args:
            dataloader: A prepared loader.
            num_batches: How many of this rank's batches of that epoch have been trained on.
        """
        return skip_first_batches(dataloader, num_batches)

    def free_memory(self, *objects: Any) -> Any:
        """Lets go of all that was prepared.

        Args:
            *objects: As for accelerate's.
        """
        Link.of(self).forget_loaders()
        return super().free_memory(*objects)
