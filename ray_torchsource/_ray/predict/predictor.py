"""The base of every predictor."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from ray.data.preprocessor import Preprocessor

from ray_torchsource._core.checks import one_of
from ray_torchsource._core.timing import Stopwatch
from ray_torchsource._core.tree import copied
from ray_torchsource._ray.blocks.exporting import to_batch
from ray_torchsource._ray.blocks.importing import ARRAY_COLUMN, from_batch
from ray_torchsource._ray.predict.outputs import checked
from ray_torchsource._ray.preprocess.base import Preprocessor as OurPreprocessor


class Predictor:
    """Scores one batch at a time, in this process.

    A subclass gives `from_checkpoint`, and `_predict_numpy` or `_predict_pandas`.

    Args:
        preprocessor: What each batch goes through first.
    """

    def __init__(self, preprocessor: Preprocessor | None = None) -> None:
        self._preprocessor = preprocessor

    @classmethod
    def from_checkpoint(cls, checkpoint: Any, *args: Any, **kwargs: Any) -> "Predictor":
        """Builds the predictor.

        Args:
            checkpoint: What `BatchPredictor` was given. Its other arguments follow.
        """
        raise NotImplementedError(f"{cls.__name__} must define the class method from_checkpoint.")

    @classmethod
    def from_pandas_udf(cls, pandas_udf: Callable[[pd.DataFrame], pd.DataFrame]) -> "Predictor":
        """A predictor that calls a plain function.

        Args:
            pandas_udf: From a DataFrame of features to a DataFrame of outputs.
        """
        return FunctionPredictor(pandas_udf)

    @classmethod
    def preferred_batch_format(cls) -> str:
        """Which of "numpy" and "pandas" to use, where a subclass can predict on both."""
        return "pandas"

    def __repr__(self) -> str:
        return f"{type(self).__name__}(preprocessor={getattr(self, '_preprocessor', None)!r})"

    def get_preprocessor(self) -> Preprocessor | None:
        return self._preprocessor

    def set_preprocessor(self, preprocessor: Preprocessor | None) -> None:
        """Replaces the preprocessor.

        Args:
            preprocessor: One of ours or of Ray's, or None for none.
        """
        self._preprocessor = preprocessor

    def predict(self, data: Any, **kwargs: Any) -> Any:
        """Preprocesses and scores one batch.

        Args:
            data: An array, a dict of arrays or a DataFrame.
            **kwargs: For `_predict_numpy` or `_predict_pandas`.
        """
        if not hasattr(self, "_preprocessor"):
            raise NotImplementedError(f"{type(self).__name__}.__init__ must call super().__init__().")
        if not isinstance(data, np.ndarray | torch.Tensor | Mapping | pd.DataFrame | pa.Table):
            raise TypeError(
                f"predict takes an array, a dict of arrays or a DataFrame, but got a {type(data).__name__}. "
                "Use BatchPredictor to score a Ray dataset."
            )
        batch_format = self._batch_format()
        batch = data if self._preprocessor is None else _preprocess(self._preprocessor, data, batch_format)
        if batch_format == "pandas":
            output = self._predict_pandas(_as_pandas(batch), **kwargs)
        else:
            output = self._predict_numpy(_as_numpy(batch), **kwargs)
        return _as_pandas(output) if isinstance(data, pd.DataFrame) else _as_numpy(output)

    def _predict_numpy(self, data: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _predict_pandas(self, data: pd.DataFrame, **kwargs: Any) -> pd.DataFrame:
        raise NotImplementedError

    def _score(self, tables: Iterable[pa.Table], watch: Stopwatch, **kwargs: Any) -> Iterator[Any]:
        """Yields the outputs of the tables' rows, in order and with named columns. It may read ahead."""
        for table in tables:
            batch = to_batch(table, self._batch_format())
            with watch.phase("model"):
                output = self.predict(batch, **kwargs)
            output = checked(output, table.num_rows)
            # A predictor may fill the same buffers again for its next batch.
            yield output if isinstance(output, pa.Table) else copied(output)

    @classmethod
    def _batch_format(cls) -> str:
        formats = [name for name in ("numpy", "pandas") if cls._overrides(f"_predict_{name}", Predictor)]
        if not formats and not cls._overrides("predict", Predictor):
            raise NotImplementedError(f"{cls.__name__} must define _predict_numpy or _predict_pandas.")
        if len(formats) == 1:
            return formats[0]
        return one_of("preferred_batch_format()", cls.preferred_batch_format(), ("numpy", "pandas"))

    @classmethod
    def _overrides(cls, method: str, base: type) -> bool:
        return getattr(cls, method) is not getattr(base, method)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            f"A {type(self).__name__} cannot be pickled, since every task would carry its model. "
            "Send the checkpoint and call from_checkpoint there, or use BatchPredictor."
        )


class FunctionPredictor(Predictor):
    def __init__(self, pandas_udf: Callable[[pd.DataFrame], pd.DataFrame]) -> None:
        super().__init__()
        self._function = pandas_udf

    @classmethod
    def from_checkpoint(cls, checkpoint: Any, pandas_udf: Any) -> "FunctionPredictor":
        return cls(pandas_udf)

    def _predict_pandas(self, data: pd.DataFrame, **kwargs: Any) -> pd.DataFrame:
        return self._function(data, **kwargs)


def _is_array(batch: Any) -> bool:
    return isinstance(batch, np.ndarray | torch.Tensor)


def _as_numpy(batch: Any) -> Any:
    return to_batch(from_batch(batch), "numpy") if isinstance(batch, pd.DataFrame | pa.Table) else batch


def _as_pandas(batch: Any) -> pd.DataFrame:
    if isinstance(batch, pd.DataFrame):
        return batch
    return to_batch(from_batch({ARRAY_COLUMN: batch} if _is_array(batch) else batch), "pandas")


def _preprocess(preprocessor: Preprocessor, data: Any, batch_format: str) -> Any:
    """The preprocessed batch, for a predictor that takes `batch_format`."""
    if _is_array(data):
        data = np.asarray(data)
    # Our `transform_batch` answers in the caller's format, and a dict of arrays would lose the categories.
    if batch_format == "pandas" and _has_our_transform_batch(preprocessor):
        return preprocessor._transform_batch_to(data, "pandas")
    batch = preprocessor.transform_batch(data)
    if batch_format == "pandas" or not _is_array(data):
        return batch
    batch = _as_numpy(batch)
    if isinstance(batch, Mapping) and list(batch) == [ARRAY_COLUMN]:
        return batch[ARRAY_COLUMN]
    return batch


def _has_our_transform_batch(preprocessor: Preprocessor) -> bool:
    return getattr(preprocessor.transform_batch, "__func__", None) is OurPreprocessor.transform_batch
