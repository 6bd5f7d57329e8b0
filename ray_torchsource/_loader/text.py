"""Values as text, so that a state stays fit for JSON and for `torch.load`, and loading it runs no code."""

import base64
import io
import pickle
import random
import zlib
from collections import defaultdict, deque
from typing import Any

import numpy as np
import torch

_ARRAY_TYPES = [type(np.dtype(code)) for code in "?bhilqBHILQefdSU"]
# What torch's own list lacks, of the things that hold only data.
_ALLOWED: list[Any] = [
    np.ndarray,
    np.dtype,
    np.zeros(0).__reduce__()[0],
    np.float64(0).__reduce__()[0],
    *dict.fromkeys(_ARRAY_TYPES),
    bytes,
    defaultdict,
    deque,
    frozenset,
    random.Random,
    range,
]


def as_text(value: Any) -> str | None:
    """Plain values, arrays and tensors as text. It gives None for anything that `from_text` would refuse."""
    file = io.BytesIO()
    try:
        torch.save(value, file)
        _load(file.getvalue())
    except (pickle.PickleError, AttributeError, TypeError):
        return None
    return base64.b64encode(zlib.compress(file.getvalue())).decode()


def from_text(text: str) -> Any:
    return _load(zlib.decompress(base64.b64decode(text)))


def _load(data: bytes) -> Any:
    # Leaving the block takes its names off torch's list, so those that the user has put there stay out.
    users = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([each for each in _ALLOWED if each not in users]):
        return torch.load(io.BytesIO(data), weights_only=True)
