"""Checks that a copy of a model computes what the original does."""

from collections.abc import Callable, Iterable

import numpy as np

from ..columns import Array
from ..data.samples import Batch

# The same operations may add up in another order. As a share of the sample's largest output.
_TOLERANCE = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}

Forward = Callable[[Batch], Array]


def same_outputs(original: Array, copy: Array) -> bool:
    """Whether two arrays with one row per sample are equal up to rounding."""
    if original.shape != copy.shape:
        return False
    tolerance = _TOLERANCE.get(original.dtype.name, 0)
    expected = original.astype(np.float64).reshape(len(original), -1)
    found = copy.astype(np.float64).reshape(len(copy), -1)
    largest = np.abs(expected).max(axis=1, keepdims=True, initial=0, where=np.isfinite(expected))
    # A lone output can be near zero, where its own size says nothing of the rounding in it.
    scale = np.maximum(largest, np.median(largest))
    return bool(np.isclose(found, expected, rtol=0, atol=tolerance * scale, equal_nan=True).all())


def check_copy(original: Forward, copy: Forward, batches: Iterable[Batch], what: str) -> None:
    """Raise ValueError unless the copy gives the original's outputs.

    Args:
        original: Gives the original model's outputs for a batch.
        copy: The same for the copy.
        batches: The samples to compare them on.
        what: The copy's name in the error, such as "The hardened model".
    """
    for batch in batches:
        expected = original(batch)
        try:
            found = copy(batch)
        except Exception as error:
            raise ValueError(f"{what} does not run ({type(error).__name__}: {error}).") from error
        if not same_outputs(expected, found):
            raise ValueError(
                f"{what} does not give the original's scores. Look for code in the model that depends on "
                "the identity, the type or the attributes of its own layers."
            )
