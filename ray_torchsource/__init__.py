"""Any PyTorch dataset, read in parallel on Ray Data, scored in batches and fed to training.

Names load on first use, so that what needs no Ray imports none.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ray_torchsource._core.collecting import collecting_rarely

if TYPE_CHECKING:
    from ray_torchsource._core.errors import SampleError as SampleError
    from ray_torchsource._core.tree import to_device as to_device
    from ray_torchsource._datasets.blend.dataset import Blend as Blend
    from ray_torchsource._datasets.files.dataset import Files as Files
    from ray_torchsource._datasets.images.folder import ImageFolder as ImageFolder
    from ray_torchsource._datasets.media.audio import AudioFolder as AudioFolder
    from ray_torchsource._datasets.media.video import VideoFolder as VideoFolder
    from ray_torchsource._datasets.packed.dataset import Packed as Packed
    from ray_torchsource._datasets.parquet.dataset import ParquetDataset as ParquetDataset
    from ray_torchsource._datasets.tar.dataset import TarDataset as TarDataset
    from ray_torchsource._datasets.tokens.nanoset import Nanoset as Nanoset
    from ray_torchsource._jobs.calls import export as export
    from ray_torchsource._jobs.calls import predict as predict
    from ray_torchsource._jobs.calls import write_parquet as write_parquet
    from ray_torchsource._jobs.result import Result as Result
    from ray_torchsource._loader.loader import Loader as Loader
    from ray_torchsource._ray.batches import iter_torch_batches as iter_torch_batches
    from ray_torchsource._ray.checkpoint.torch_checkpoint import TorchCheckpoint as TorchCheckpoint
    from ray_torchsource._ray.monitor.host import JobServer as JobServer
    from ray_torchsource._ray.monitor.monitor import Monitor as Monitor
    from ray_torchsource._ray.predict.batch_predictor import BatchPredictor as BatchPredictor
    from ray_torchsource._ray.predict.predictor import Predictor as Predictor
    from ray_torchsource._ray.predict.torch_predictor import TorchPredictor as TorchPredictor
    from ray_torchsource._ray.preprocess.base import Preprocessor as Preprocessor
    from ray_torchsource._ray.preprocess.chain import Chain as Chain
    from ray_torchsource._ray.preprocess.mapper import BatchMapper as BatchMapper
    from ray_torchsource._ray.read.datasource import TorchDatasource as TorchDatasource
    from ray_torchsource._ray.read.from_torch import from_torch as from_torch
    from ray_torchsource._ray.train.config import DatasetConfig as DatasetConfig
    from ray_torchsource._ray.train.trainer import TorchTrainer as TorchTrainer
    from ray_torchsource._setup_dataloader import setup_dataloader as setup_dataloader

_HOMES = {
    "AudioFolder": "_datasets.media.audio",
    "BatchMapper": "_ray.preprocess.mapper",
    "BatchPredictor": "_ray.predict.batch_predictor",
    "Blend": "_datasets.blend.dataset",
    "Chain": "_ray.preprocess.chain",
    "DatasetConfig": "_ray.train.config",
    "Files": "_datasets.files.dataset",
    "ImageFolder": "_datasets.images.folder",
    "JobServer": "_ray.monitor.host",
    "Loader": "_loader.loader",
    "Monitor": "_ray.monitor.monitor",
    "Nanoset": "_datasets.tokens.nanoset",
    "Packed": "_datasets.packed.dataset",
    "ParquetDataset": "_datasets.parquet.dataset",
    "Predictor": "_ray.predict.predictor",
    "Preprocessor": "_ray.preprocess.base",
    "Result": "_jobs.result",
    "SampleError": "_core.errors",
    "TarDataset": "_datasets.tar.dataset",
    "TorchCheckpoint": "_ray.checkpoint.torch_checkpoint",
    "TorchDatasource": "_ray.read.datasource",
    "TorchPredictor": "_ray.predict.torch_predictor",
    "TorchTrainer": "_ray.train.trainer",
    "VideoFolder": "_datasets.media.video",
    "export": "_jobs.calls",
    "from_torch": "_ray.read.from_torch",
    "iter_torch_batches": "_ray.batches",
    "predict": "_jobs.calls",
    "setup_dataloader": "_setup_dataloader",
    "to_device": "_core.tree",
    "write_parquet": "_jobs.calls",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with collecting_rarely():
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
