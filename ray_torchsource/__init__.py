"""Any PyTorch dataset, read in parallel on Ray Data, scored in batches and fed to training.

Names load on first use, so the loader, `Nanoset` and `ParquetDataset` never import Ray.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray_torchsource._nested import to_device
    from ray_torchsource.batches import iter_torch_batches
    from ray_torchsource.checkpoint import TorchCheckpoint
    from ray_torchsource.errors import SampleError
    from ray_torchsource.loading import Loader, setup_dataloader
    from ray_torchsource.monitor import JobServer, Monitor
    from ray_torchsource.parquet import ParquetDataset
    from ray_torchsource.predict import BatchPredictor, Predictor, TorchPredictor
    from ray_torchsource.preprocess import BatchMapper, Chain, Preprocessor
    from ray_torchsource.source import TorchDatasource, from_torch
    from ray_torchsource.tokens import Nanoset
    from ray_torchsource.train import DatasetConfig, TorchTrainer

_HOMES = {
    "BatchMapper": "preprocess",
    "BatchPredictor": "predict",
    "Chain": "preprocess",
    "DatasetConfig": "train",
    "JobServer": "monitor",
    "Loader": "loading",
    "Monitor": "monitor",
    "Nanoset": "tokens",
    "ParquetDataset": "parquet",
    "Predictor": "predict",
    "Preprocessor": "preprocess",
    "SampleError": "errors",
    "TorchCheckpoint": "checkpoint",
    "TorchDatasource": "source",
    "TorchPredictor": "predict",
    "TorchTrainer": "train",
    "from_torch": "source",
    "iter_torch_batches": "batches",
    "setup_dataloader": "loading",
    "to_device": "_nested",
}

__all__ = [
    "BatchMapper",
    "BatchPredictor",
    "Chain",
    "DatasetConfig",
    "JobServer",
    "Loader",
    "Monitor",
    "Nanoset",
    "ParquetDataset",
    "Predictor",
    "Preprocessor",
    "SampleError",
    "TorchCheckpoint",
    "TorchDatasource",
    "TorchPredictor",
    "TorchTrainer",
    "from_torch",
    "iter_torch_batches",
    "setup_dataloader",
    "to_device",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
