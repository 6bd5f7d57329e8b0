"""Finds objects in photos of any size, with a torchvision detector. Each row has its own number of boxes.

python -m examples.detect_objects PHOTOS OUT
"""

import sys

import torch
from torchvision.models import detection
from torchvision.transforms import v2

import ray_torchsource as rts


def detector():
    return detection.ssdlite320_mobilenet_v3_large(weights="DEFAULT")


def collate(samples):
    return [v2.functional.to_dtype(sample["image"], torch.float32, scale=True) for sample in samples]


def confident(detections, images):
    return [{name: values[found["scores"] > 0.5] for name, values in found.items()} for found in detections]


def detect(photos, out, model=detector, **options):
    return rts.predict(
        model, rts.ImageFolder(photos), out, collate_fn=collate, postprocess=confident, **options
    )


if __name__ == "__main__":
    print(detect(*sys.argv[1:3]).to_pandas())
