"""Tables are columns of NumPy arrays. These are the operations on them that several layers need."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

NOTHING: Ints = np.empty(0, np.int64)


def ceil_div(total: int, each: int) -> int:
    """How many parts of size `each` it takes to hold `total`."""
    return -(-total // each)


def widened(values: Array) -> Floats:
    """A copy in float64, which holds every value of every format."""
    # A flip can make a signalling NaN, whose conversion raises NumPy's invalid flag.
    with np.errstate(invalid="ignore"):
        return values.astype(np.float64)


def gaps(first: Array, second: Array) -> Floats:
    """The size of each difference: 0 where both hold the same NaN or infinity, and infinite where one does."""
    first = widened(first)
    second = widened(second)
    same = (first == second) | (np.isnan(first) & np.isnan(second))
    with np.errstate(all="ignore"):
        return np.where(same, 0, np.nan_to_num(np.abs(first - second), nan=np.inf, posinf=np.inf))


def agree(first: Array, second: Array, share: float) -> bool:
    """Whether they have one shape, and no gap beyond this share of the first's largest finite value."""
    if first.shape != second.shape:
        return False
    if np.array_equal(first, second):
        return True
    wide = widened(first)
    largest = np.abs(wide[np.isfinite(wide)]).max(initial=0)
    return bool((gaps(first, second) <= share * largest).all())


def flat_rows(values: Array) -> Array:
    """One row for each entry of the first axis, in a type that NumPy computes with quickly."""
    rows = values.reshape(len(values), -1)
    if rows.dtype in (np.float32, np.float64):
        return rows
    return widened(rows)


def finite_rows(values: Array) -> Mask:
    """Which entries of the first axis hold neither NaN nor infinity."""
    return np.asarray(np.isfinite(flat_rows(values)).all(1))


def groups(values: Array) -> Iterator[tuple[int, Ints]]:
    """Each distinct value with the rows that hold it, both in ascending order."""
    if not len(values):
        return
    keys = values
    if values.min() >= 0 and values.max() <= np.iinfo(np.int16).max:
        # NumPy sorts 16-bit integers by radix, several times faster.
        keys = values.astype(np.int16)
    order = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.diff(values[order])) + 1
    for rows in np.split(order, starts):
        yield int(values[rows[0]]), rows


def ranks(order: Ints) -> Ints:
    """The inverse of a permutation: where each entry stands in that order."""
    result = np.empty_like(order)
    result[order] = np.arange(len(order))
    return result


def joined_ranges(stops: Ints, counts: Ints) -> Ints:
    """The last `count` numbers before each stop, one range after the other."""
    return np.asarray(np.arange(counts.sum()) + np.repeat(stops - counts.cumsum(), counts))


def without_repeats(ordered: Ints) -> Ints:
    """The distinct values of a sorted array."""
    first = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=first[1:])
    return ordered[first]


def distinct_with_slots(values: Ints) -> tuple[Ints, Ints]:
    """`np.unique` with its inverse, quicker on the nearly sorted arrays that the engine makes."""
    if (values[1:] > values[:-1]).all():
        return values, np.arange(len(values))
    distinct = without_repeats(np.sort(values))
    return distinct, np.searchsorted(distinct, values)


def union(parts: Sequence[Ints]) -> Ints:
    """The sorted union of sorted arrays."""
    filled = [part for part in parts if len(part)]
    if not filled:
        return NOTHING
    if len(filled) == 1:
        return without_repeats(filled[0])
    return without_repeats(np.sort(np.concatenate(filled)))


def find(ordered: Ints, wanted: Ints) -> tuple[Ints, Ints]:
    """Which of `wanted` are in a sorted array, and where they are."""
    if not len(ordered):
        return NOTHING, NOTHING
    at = np.minimum(np.searchsorted(ordered, wanted), len(ordered) - 1)
    found = np.flatnonzero(ordered[at] == wanted)
    return found, at[found]
