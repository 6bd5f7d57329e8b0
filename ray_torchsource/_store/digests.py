"""The stamps that are digests: of a sample's whole content, or of the value of `stamp=`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ray_torchsource._core.permutation import scramble
from ray_torchsource._reading.sameness.column_digests import digest_each, digest_each_row
from ray_torchsource._store.stamps import StampKind, Stamps, as_stamps, no_stamps


def digests_of_samples(samples: Sequence[Any]) -> Stamps:
    """A sample with content that cannot be seen, such as a lock, gets no stamp."""
    try:
        return as_stamps(digest_each(samples), StampKind.DIGEST)
    except Exception:
        if len(samples) == 1:
            return no_stamps(1)
    return np.concatenate([digests_of_samples([sample]) for sample in samples])


def digests_of_stacked(fields: Sequence[torch.Tensor]) -> Stamps:
    """As `digests_of_samples` of the tuples `(field[row] for field in fields)`."""
    return as_stamps(digest_each_row(fields), StampKind.DIGEST)


def given_stamps(values: Sequence[Any]) -> Stamps:
    """The stamps for these values of `stamp=`."""
    try:
        return as_stamps(digest_each(values), StampKind.GIVEN)
    except Exception as error:
        raise TypeError(
            f"stamp= gave values such as {values[0]!r:.100}, which cannot be compared ({error}). "
            "Give a number, a text or a date."
        ) from error


def salted(stamps: Stamps, numbers: NDArray[np.int64]) -> Stamps:
    """Stamps of the same kinds, which also change with `numbers`."""
    noise = as_stamps(scramble(numbers.astype(np.uint64)), StampKind.NONE)
    return np.where(stamps == 0, stamps, stamps ^ noise)
