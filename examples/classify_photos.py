"""Names what each photo in a folder shows, with ResNet-18.

python examples/classify_photos.py PHOTOS OUT
"""

import sys

import timm
import torch
from torchvision.transforms import v2

import ray_torchsource as rts

NAMES = timm.data.ImageNetInfo().label_descriptions()


def best_class(logits, batch):
    probabilities, classes = logits.softmax(dim=1).max(dim=1)
    return {"name": [NAMES[number] for number in classes.tolist()], "probability": probabilities}


if __name__ == "__main__":
    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True)
    normalise = v2.Normalize(resnet.pretrained_cfg["mean"], resnet.pretrained_cfg["std"])
    model = torch.nn.Sequential(v2.ToDtype(torch.float32, scale=True), normalise, resnet)
    photos = rts.ImageFolder(sys.argv[1], resize=235, crop=224, interpolation="bicubic")  # As it was trained.
    result = rts.predict(model, photos, sys.argv[2], postprocess=best_class)
    print(result.to_pandas()[["key", "name", "probability"]])
