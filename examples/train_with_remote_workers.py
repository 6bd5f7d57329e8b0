"""Trains here, on batches that Ray workers fetch and augment anywhere in the cluster.

RAY_ADDRESS=HEAD:6379 python -m examples.train_with_remote_workers WORKERS

Without RAY_ADDRESS, it starts a Ray on this machine. It runs under torchrun too.
"""

import os
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import ray_torchsource as rts


class Strokes(Dataset):
    """Noisy images of a row or a column. Its random draws are the same on whichever worker it runs."""

    def __len__(self):
        return 2048

    def __getitem__(self, index):
        image, label = 0.3 * torch.randn(1, 12, 12), index % 2
        image.transpose(1, 1 + label)[0, torch.randint(12, ())] += 1
        return image, label


def train(loader, epochs=2, after_step=lambda step: None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 8, 5), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(8, 2))
    if torch.distributed.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for epoch in range(epochs):
        for step, (images, labels) in enumerate(loader):
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(model(images), labels)).backward()
            optimizer.step()
            after_step(step)
        print(f"epoch {epoch}: loss {loss.item():.3f}")
    return model


def make_loader(remote_workers=None, num_workers=0):
    loader = DataLoader(Strokes(), batch_size=64, shuffle=True, num_workers=num_workers)
    return rts.setup_dataloader(loader, remote_workers=remote_workers, device="cpu", seed=0)


if __name__ == "__main__":
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
    train(make_loader(remote_workers=int(sys.argv[1]) if sys.argv[1:] else 2))
