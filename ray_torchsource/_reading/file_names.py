"""Finding the file behind a sample, to name it in a message."""

import os
import re
from bisect import bisect_right
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from ray_torchsource._datasets.keyed import own_keyed

_FILE_NAME = re.compile(r"[^\n]{1,4096}\.[A-Za-z][A-Za-z0-9]{0,7}")


def file_of(dataset: Any, index: int) -> str | None:
    """The file behind a sample, where the dataset keeps a list with one for each."""
    if isinstance(dataset, Subset):
        return file_of(dataset.dataset, dataset.indices[index])
    if isinstance(dataset, ConcatDataset):
        part = bisect_right(dataset.cumulative_sizes, index)
        return file_of(dataset.datasets[part], index - (dataset.cumulative_sizes[part - 1] if part else 0))
    if (keyed := own_keyed(dataset)) is not None:
        return str(keyed.keys(np.array([index]))[0])
    for listed in getattr(dataset, "__dict__", {}).values():
        if isinstance(listed, list | tuple) and len(listed) == len(dataset):
            entry = listed[index]
            entry = entry[0] if isinstance(entry, list | tuple) and entry else entry
            if isinstance(entry, os.PathLike) or (isinstance(entry, str) and _FILE_NAME.fullmatch(entry)):
                return str(entry)
    return None
