"""A calibration's vectors as text. A job often copies its record, which is slow for lists of numbers."""

import base64

import numpy as np
import torch


def as_text(vector: torch.Tensor) -> str:
    """Base64 of its little-endian float32 values."""
    return base64.b64encode(vector.detach().numpy().astype("<f4").tobytes()).decode()


def from_text(text: str) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(base64.b64decode(text), "<f4").astype(np.float32))
