"""How far two computations of the same scores may differ by rounding alone."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..formats import FORMATS
from .strikes import widened

Floats = NDArray[np.float64]

# Other batch sizes and memory layouts add up in another order. These shares of the scores' spread are well
# above what that does in each format, and well below what a wrong operation does.
_SHARES = {"float64": 1e-8, "float32": 1e-3, "float16": 1e-2, "bfloat16": 4e-2, "int8": 1e-2, "uint8": 1e-2}
# Scores with a large common offset are themselves stored this many units in the last place apart.
_LAST_PLACES = 8


def rounding_share(dtypes: Iterable[str]) -> float:
    """The share for a model that computes in these formats."""
    return max((_SHARES.get(dtype, 0) for dtype in dtypes), default=0) or _SHARES["float32"]


def last_place(dtype: str) -> float:
    """One unit in the last place, as a share of the value; 0 for integers."""
    if dtype not in FORMATS or not FORMATS[dtype].mantissa_bits:
        return 0.0
    return 2.0 ** -FORMATS[dtype].mantissa_bits


def allowance(scores: NDArray[Any], share: float, dtype: str, least_spread: float) -> Floats:
    """For each score of each row, the difference that is still rounding.

    The spread is measured from the median, so that one class that is masked out cannot widen it for all.
    """
    finite = np.nan_to_num(widened(scores), nan=0, posinf=0, neginf=0)
    with np.errstate(over="ignore"):
        deviations = finite - np.median(finite, axis=1, keepdims=True)
        spread = np.maximum(deviations.max(1, keepdims=True), least_spread)
        size = np.abs(deviations if scores.shape[1] > 1 else finite)
        return np.asarray(
            share * np.maximum(spread, size) + _LAST_PLACES * last_place(dtype) * np.abs(finite)
        )


def gaps(first: NDArray[Any], second: NDArray[Any]) -> Floats:
    """The size of each difference: 0 where both hold the same NaN or infinity, and infinite where one does."""
    first = widened(first)
    second = widened(second)
    same = (first == second) | (np.isnan(first) & np.isnan(second))
    with np.errstate(all="ignore"):
        return np.where(same, 0, np.nan_to_num(np.abs(first - second), nan=np.inf, posinf=np.inf))
