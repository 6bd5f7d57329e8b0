"""The adapter for a transformers pipeline."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from PIL import Image
from torch import nn

from ray_torchsource._core.checks import is_instance
from ray_torchsource._core.torch_compat.pipelines import own_batch_size, without_the_loaders_draw
from ray_torchsource._scoring import listed
from ray_torchsource._scoring.adapters.base import Adapter, Calling
from ray_torchsource._scoring.borrowing import borrowed
from ray_torchsource._scoring.inputs import ATTENTION_MASK, Batch, argument_names

# These leave a batch's padding out of their answers. Others, such as feature extraction, do not.
_MASKED_TASKS = (
    "TextClassificationPipeline",
    "TokenClassificationPipeline",
    "FillMaskPipeline",
    "ZeroShotClassificationPipeline",
)
_AUDIO = ("audio", "sample_rate")


class Pipeline(Adapter):
    """Calls the pipeline on a list of inputs, with the options that it was built with.

    A pipeline runs its model on one input at a time, unless it was given a `batch_size`. Here it gets whole
    batches wherever that changes no answer.
    """

    collates = True

    @staticmethod
    def takes(model: Any, calling: Calling) -> bool:
        return is_instance(model, "transformers.pipelines.base", "Pipeline")

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        self._pipeline = copy.copy(self.model)  # It notes its device, and counts its calls.
        self._takes_batches = own_batch_size(self.model) is None and (self.sorts() or self._never_pads())
        with contextlib.ExitStack() as stack:
            for module in self.modules():
                self.device = stack.enter_context(borrowed(module, self.calling.device))
                self._pipeline.device = self.device
            yield

    def __call__(self, batch: Batch) -> Any:
        inputs = self._inputs(batch)
        self._pipeline.call_count = 0  # After ten calls on a GPU, it would advise a dataset.
        with without_the_loaders_draw():
            size = len(inputs) if self._takes_batches else None
            answers = self._pipeline(inputs, batch_size=size, num_workers=0)
        # Some give the answer to a list of one without the list.
        is_bare = len(inputs) == 1 and (self._is("FillMaskPipeline") or not isinstance(answers, list))
        return [answers] if is_bare else answers

    def input_names(self, batch: Batch) -> tuple[str, ...]:
        names = listed.field_names(batch)
        is_audio = self.model.feature_extractor is not None and set(_AUDIO) <= set(names)
        if is_audio and tuple(self.calling.inputs or ()) in ((), _AUDIO[:1]):
            return _AUDIO
        if self.calling.inputs:
            return listed.check_has(batch, self.calling.inputs)
        if len(names) == 1 or (listed.is_positional(batch) and not _is_chat(batch)):
            return names[:1]
        if self.model.image_processor is not None and self.model.tokenizer is None and "image" in names:
            return ("image",)
        return ()

    def modules(self) -> list[nn.Module]:
        return [self.model.model] if isinstance(self.model.model, nn.Module) else []

    def sorts(self) -> bool:
        tokenizer = self.model.tokenizer
        if not (any(map(self._is, _MASKED_TASKS)) and self.modules()):
            return False
        # A decoder finds a text's end by the model's padding token, so that must be the tokenizer's.
        pads_alike = tokenizer.pad_token_id == getattr(self.model.model.config, "pad_token_id", None)
        pads_behind = tokenizer.pad_token_id is not None and tokenizer.padding_side == "right"
        names = argument_names(self.model.model).intersection(tokenizer.model_input_names)
        return pads_alike and pads_behind and ATTENTION_MASK in names

    def _never_pads(self) -> bool:
        """Its inputs have one size. A batch with two sizes fails, and is then split."""
        is_whisper = getattr(self.model, "type", None) == "seq2seq_whisper"
        return is_whisper or self._is("ImageClassificationPipeline")

    def _is(self, name: str) -> bool:
        """A subclass may treat its batches otherwise, so it does not count."""
        cls = type(self.model)
        return cls.__name__ == name and cls.__module__.startswith("transformers.")

    def _inputs(self, batch: Batch) -> list[Any]:
        """In the forms that pipelines take, also for the samples of `AudioFolder` and `ImageFolder`."""
        names = self.input_names(batch)
        inputs = listed.inputs_of(batch, names)
        if names == _AUDIO:
            return [_as_sound(row["audio"], row["sample_rate"]) for row in inputs]
        if self.model.image_processor is not None:
            return [_as_picture(value) for value in inputs]
        return inputs


def _is_chat(batch: Batch) -> bool:
    """Whether a sample is a list of messages, which is one input."""
    first = listed.rows_of(batch)[0]
    return isinstance(first, list) and isinstance(first[0], dict)


def _as_sound(audio: Any, rate: Any) -> dict[str, Any]:
    raw = audio.cpu().numpy() if isinstance(audio, torch.Tensor) else audio
    return {"raw": raw, "sampling_rate": int(rate)}


def _as_picture(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _as_picture(field) for name, field in value.items()}
    if isinstance(value, torch.Tensor) and value.dtype == torch.uint8 and value.shape[:-2] == (3,):
        return Image.fromarray(value.permute(1, 2, 0).cpu().numpy())
    return value
