"""Scoring data with a model: one batch in this process, or a whole dataset on Ray actors."""

from ray_torchsource.predict._batch_predictor import BatchPredictor
from ray_torchsource.predict._predictor import Predictor
from ray_torchsource.predict._torch_predictor import TorchPredictor

__all__ = ["BatchPredictor", "Predictor", "TorchPredictor"]
