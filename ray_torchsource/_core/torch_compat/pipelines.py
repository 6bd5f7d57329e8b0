"""The internals of transformers' pipelines."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

# The private attributes in which a pipeline keeps the options that it was built with.
PIPELINE_OPTIONS = frozenset(
    [
        "_preprocess_params",
        "_forward_params",
        "_postprocess_params",
        "_generate_kwargs",
        "_generation_defaults",
    ]
)


def own_batch_size(pipeline: Any) -> int | None:
    """The `batch_size` that the pipeline was built with."""
    return getattr(pipeline, "_batch_size", None)


@contextlib.contextmanager
def without_the_loaders_draw() -> Iterator[None]:
    """A pipeline's `DataLoader` draws a seed that nothing uses. If that was the only draw, this undoes it.

    Otherwise every pipeline would seem to give random answers, and a rerun could compare none.
    """
    before = torch.get_rng_state()
    after_one_draw = torch.Generator().set_state(before)
    torch.empty((), dtype=torch.int64, device="cpu").random_(generator=after_one_draw)
    yield
    if torch.get_rng_state().equal(after_one_draw.get_state()):
        torch.set_rng_state(before)
