"""Labels as class numbers."""

import numpy as np

from ..columns import Array, Ints

# Smoothed labels in half precision add up to 1 only this nearly.
_ROUNDING = 1e-2


def class_numbers(labels: Array, count: int) -> Ints:
    """From a class number or a one-hot row for each of `count` samples."""
    given = len(labels) if labels.ndim else 1
    if labels.ndim == 0 or given != count:
        raise ValueError(f"There are {count} samples but {given} labels: give one label per sample.")
    if labels.dtype.kind not in "biuf":
        raise TypeError("labels must be class numbers or one-hot rows. Give the names as class_names.")
    rows = labels.reshape(count, -1)
    if rows.shape[1] > 1:
        if not np.allclose(rows.sum(1), 1, atol=_ROUNDING):
            raise ValueError(f"labels of shape {labels.shape} must be one-hot: each row must add up to 1.")
        return np.asarray(rows.argmax(1), np.int64)
    wrong = rows[~np.isfinite(rows) | (rows < 0) | (rows != np.floor(rows.astype(float)))]
    if len(wrong):
        raise ValueError(f"labels must be class numbers from 0, but one is {wrong[0]}.")
    return rows[:, 0].astype(np.int64)
