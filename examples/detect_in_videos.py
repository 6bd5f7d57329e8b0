"""Finds the objects in one frame of each second of a folder's videos, with DETR. It needs the extra `video`.

python examples/detect_in_videos.py VIDEOS OUT
"""

import sys

from transformers import pipeline

import ray_torchsource as rts


def detr():
    return pipeline("object-detection", "facebook/detr-resnet-50", threshold=0.9)


if __name__ == "__main__":
    videos = rts.VideoFolder(sys.argv[1], fps=1)
    result = rts.predict(detr, videos, sys.argv[2])
    print(result.to_pandas()[["key", "seconds", "predictions"]])
