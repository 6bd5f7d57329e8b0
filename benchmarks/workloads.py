"""The datasets that the reading benchmarks share with their workers."""

import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset, TensorDataset


def write_jpegs(folder: Path, count: int) -> None:
    """500 x 375 crops of the two photographs that scikit-learn ships, in ten classes."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    photos, rng = load_sample_images().images, np.random.default_rng(0)
    for number in range(count):
        photo = photos[number % len(photos)]
        top, left = rng.integers(photo.shape[0] - 375), rng.integers(photo.shape[1] - 500)
        path = folder / str(number % 10) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(photo[top : top + 375, left : left + 500]).save(path, quality=90)


def jpegs(folder: Path) -> Dataset:
    from torchvision import transforms
    from torchvision.datasets import ImageFolder

    return ImageFolder(folder, transforms.Compose([transforms.Resize((224, 224)), transforms.PILToTensor()]))


def _images(count: int) -> torch.Tensor:
    return torch.randint(256, (count, 28, 28), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)


class Floats(Dataset):
    """28 x 28 floats and a label, picked from a small table, so that fetching costs next to nothing."""

    def __init__(self, length: int) -> None:
        self.length, self.table = length, _images(1000).float()

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.table[index % 1000], index


def in_memory(length: int) -> TensorDataset:
    """Bytes, as MNIST keeps them."""
    return TensorDataset(_images(length), torch.arange(length))


class Waiting(Floats):
    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        time.sleep(0.005)
        return super().__getitem__(index)


def crunch(row: dict) -> dict:
    """About a millisecond of Python."""
    return {"id": row["id"], "value": sum(i * i % 7 for i in range(20_000 + row["id"] % 5))}
