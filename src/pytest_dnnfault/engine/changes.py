"""How trials differ from the clean run at one node."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..frameworks.graph import Tensor
from ..frameworks.interface import Arrays
from .strikes import Ints, without_repeats

NOTHING = np.empty(0, np.int64)


@dataclass(frozen=True)
class Change:
    """A trial is absent, in the patch, or whole.

    The patch has a row for each of `keys`, which are trial * positions + position. `whole` has the
    rows of all positions for each of `whole_trials`. Both are in ascending order.
    """

    positions: int
    keys: Ints
    patch: Tensor
    whole_trials: Ints
    whole: Tensor

    @classmethod
    def none(cls, positions: int) -> "Change":
        return cls(positions, NOTHING, None, NOTHING, None)

    def __bool__(self) -> bool:
        return bool(len(self.keys) or len(self.whole_trials))

    @property
    def row_count(self) -> int:
        return len(self.keys) + len(self.whole_trials) * self.positions

    @property
    def trials(self) -> Ints:
        return union([self.keys // self.positions, self.whole_trials])

    def with_patch(self, keys: Ints, patch: Tensor) -> "Change":
        return Change(self.positions, keys, patch, self.whole_trials, self.whole)

    def with_whole(self, trials: Ints, whole: Tensor) -> "Change":
        return Change(self.positions, self.keys, self.patch, trials, whole)

    def between(self, start: int, stop: int) -> "Change":
        """The part for a range of trials."""
        size, part = self.positions, Change.none(self.positions)
        first, last = np.searchsorted(self.keys, (start * size, stop * size)).tolist()
        if last > first:
            part = part.with_patch(self.keys[first:last], self.patch[first:last])
        first, last = np.searchsorted(self.whole_trials, (start, stop)).tolist()
        if last > first:
            part = part.with_whole(self.whole_trials[first:last], self.whole[first * size : last * size])
        return part


def joined(arrays: Arrays, changes: Sequence[Change]) -> Change:
    """The changes of successive ranges of trials, as one."""
    result = Change.none(changes[0].positions)
    if patched := [change for change in changes if len(change.keys)]:
        keys = np.concatenate([change.keys for change in patched])
        result = result.with_patch(keys, arrays.concat([change.patch for change in patched]))
    if whole := [change for change in changes if len(change.whole_trials)]:
        trials = np.concatenate([change.whole_trials for change in whole])
        result = result.with_whole(trials, arrays.concat([change.whole for change in whole]))
    return result


def overlaid(arrays: Arrays, change: Change, keys: Ints, rows: Tensor) -> Change:
    """A change with more patch rows, which replace those of the same keys."""
    if not len(keys):
        return change
    if not len(change.keys):
        return change.with_patch(keys, rows)
    merged, all_rows = np.concatenate([change.keys, keys]), arrays.concat([change.patch, rows])
    if keys[0] > change.keys[-1]:
        return change.with_patch(merged, all_rows)
    order = np.argsort(merged, kind="stable")
    latest = order[np.append(np.diff(merged[order]) != 0, True)]
    return change.with_patch(merged[latest], arrays.take(all_rows, latest))


def as_patch(arrays: Arrays, change: Change, chosen: NDArray[np.bool_]) -> Change:
    """The same change with the chosen whole trials as patch rows, which can be dropped one by one."""

    def rows_of(trials: NDArray[np.bool_]) -> Tensor:
        return picked(arrays, change.whole, all_keys(np.flatnonzero(trials), change.positions))

    rest = change.with_whole(change.whole_trials[~chosen], rows_of(~chosen))
    return overlaid(arrays, rest, all_keys(change.whole_trials[chosen], change.positions), rows_of(chosen))


def all_keys(trials: Ints, positions: int) -> Ints:
    return (trials[:, None] * positions + np.arange(positions)).ravel()


def union(parts: Sequence[Ints]) -> Ints:
    """The sorted union of sorted arrays."""
    filled = [part for part in parts if len(part)]
    if len(filled) < 2:
        return without_repeats(filled[0]) if filled else NOTHING
    return without_repeats(np.sort(np.concatenate(filled)))


def find(ordered: Ints, wanted: Ints) -> tuple[Ints, Ints]:
    """Which of `wanted` are in a sorted array, and where they are."""
    if not len(ordered):
        return NOTHING, NOTHING
    at = np.minimum(np.searchsorted(ordered, wanted), len(ordered) - 1)
    found = np.flatnonzero(ordered[at] == wanted)
    return found, at[found]


def picked(arrays: Arrays, rows: Tensor, at: Ints) -> Tensor:
    """The rows at ascending indices, without a copy when that is all of them."""
    return rows if len(at) == rows.shape[0] else arrays.take(rows, at)


class Baseline:
    """The clean activations that trials are compared with and completed from."""

    def __init__(self, arrays: Arrays, clean: Sequence[Tensor], samples: Ints) -> None:
        self.arrays, self.clean, self.samples = arrays, clean, samples

    def clean_rows(self, number: int, positions: int, keys: Ints) -> Tensor:
        trials = keys // positions
        return self.arrays.take(self.clean[number], keys + (self.samples[trials] - trials) * positions)

    def rows(self, number: int, change: Change, keys: Ints) -> Tensor:
        """A node's rows at any keys of trials that are not whole."""
        if len(keys) == len(change.keys) and np.array_equal(keys, change.keys):
            return change.patch
        rows = self.clean_rows(number, change.positions, keys)
        found, at = find(change.keys, keys)
        return self.arrays.put(rows, found, self.arrays.take(change.patch, at)) if len(found) else rows

    def whole(self, number: int, change: Change, trials: Ints) -> Tensor:
        """A node's rows at all positions, for ascending trials."""
        if np.array_equal(trials, change.whole_trials):
            return change.whole
        arrays, positions, channels = self.arrays, change.positions, self.clean[number].shape[1]
        starts, stops = (np.searchsorted(change.keys, (trials + n) * positions) for n in (0, 1))
        if (stops - starts == positions).all():
            return picked(arrays, change.patch, (starts[:, None] + np.arange(positions)).ravel())
        by_sample = (-1, positions * channels)
        rows = arrays.take(arrays.reshape(self.clean[number], by_sample), self.samples[trials])
        found, at = find(trials, change.whole_trials)
        if len(found):
            rows = arrays.put(rows, at, picked(arrays, arrays.reshape(change.whole, by_sample), found))
        rows = arrays.reshape(rows, (-1, channels))
        owners = change.keys // positions
        found, at = find(trials, owners)
        if len(found):
            places = change.keys[found] + (at - owners[found]) * positions
            rows = arrays.put(rows, places, picked(arrays, change.patch, found))
        return rows
