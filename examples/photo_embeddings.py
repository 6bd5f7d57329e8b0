"""Embeds a folder of photos with ResNet-18. Run it again after adding photos, and it embeds only those.

python -m examples.photo_embeddings PHOTOS OUT
"""

import sys

import timm
import torch
from torchvision.transforms import v2

import ray_torchsource as rts


def embedder():
    """It takes uint8 images, which are a quarter of the bytes to move."""
    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)
    normalise = v2.Normalize(resnet.pretrained_cfg["mean"], resnet.pretrained_cfg["std"])
    return torch.nn.Sequential(v2.ToDtype(torch.float32, scale=True), normalise, resnet)


def embed(photos, out, **options):
    return rts.predict(embedder, rts.ImageFolder(photos, resize=256, crop=224), out, **options)


if __name__ == "__main__":
    print(embed(*sys.argv[1:3], max_errors=10).to_pandas())
