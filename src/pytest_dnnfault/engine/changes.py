"""How trials differ from the clean run at one node."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..backends.graph import Arrays, Tensor
from ..columns import NOTHING, Ints, Mask, find, joined_ranges, union


@dataclass(frozen=True)
class Change:
    """Each trial is in one of three states: absent and so clean, in the patch, or whole.

    Attributes:
        positions: The rows that one sample has at this node.
        keys: Ascending, each trial * positions + position.
        patch: A row for each key. It holds the faulty values, not their differences.
        whole_trials: Ascending. None of them has a key.
        whole: The rows of all positions, for each whole trial.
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
    def patched_trials(self) -> Ints:
        """The trial of each key."""
        return self.keys // self.positions

    @property
    def trials(self) -> Ints:
        return union([self.patched_trials, self.whole_trials])

    def with_patch(self, keys: Ints, patch: Tensor) -> "Change":
        return Change(self.positions, keys, patch, self.whole_trials, self.whole)

    def with_whole(self, trials: Ints, whole: Tensor) -> "Change":
        return Change(self.positions, self.keys, self.patch, trials, whole)

    def between(self, start: int, stop: int) -> "Change":
        """The part for a range of trials."""
        size = self.positions
        part = Change.none(size)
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
    patched = [change for change in changes if len(change.keys)]
    if patched:
        keys = np.concatenate([change.keys for change in patched])
        result = result.with_patch(keys, arrays.concat([change.patch for change in patched]))
    whole = [change for change in changes if len(change.whole_trials)]
    if whole:
        trials = np.concatenate([change.whole_trials for change in whole])
        result = result.with_whole(trials, arrays.concat([change.whole for change in whole]))
    return result


def overlaid(arrays: Arrays, change: Change, keys: Ints, rows: Tensor) -> Change:
    """A change with more patch rows, which replace those of the same keys."""
    if not len(keys):
        return change
    if not len(change.keys):
        return change.with_patch(keys, rows)
    all_keys = np.concatenate([change.keys, keys])
    all_rows = arrays.concat([change.patch, rows])
    if keys[0] > change.keys[-1]:
        return change.with_patch(all_keys, all_rows)
    order = np.argsort(all_keys, kind="stable")
    is_last_of_its_key = np.append(np.diff(all_keys[order]) != 0, True)
    latest = order[is_last_of_its_key]
    return change.with_patch(all_keys[latest], arrays.take(all_rows, latest))


def as_patch(arrays: Arrays, change: Change, chosen: Mask) -> Change:
    """The same change with the chosen whole trials as patch rows, which can be dropped one by one."""

    def rows_of(trials: Mask) -> Tensor:
        return picked(arrays, change.whole, keys_of(np.flatnonzero(trials), change.positions))

    rest = change.with_whole(change.whole_trials[~chosen], rows_of(~chosen))
    return overlaid(arrays, rest, keys_of(change.whole_trials[chosen], change.positions), rows_of(chosen))


def without(arrays: Arrays, change: Change, trials: Ints) -> Change:
    """The change of all other trials."""
    rest = Change.none(change.positions)
    kept = np.flatnonzero(~np.isin(change.patched_trials, trials))
    if len(kept):
        rest = rest.with_patch(change.keys[kept], picked(arrays, change.patch, kept))
    kept = np.flatnonzero(~np.isin(change.whole_trials, trials))
    if len(kept):
        rows = picked(arrays, change.whole, keys_of(kept, change.positions))
        rest = rest.with_whole(change.whole_trials[kept], rows)
    return rest


def keys_of(trials: Ints, positions: int) -> Ints:
    """The keys of all positions of these trials."""
    return (trials[:, None] * positions + np.arange(positions)).ravel()


def picked(arrays: Arrays, rows: Tensor, at: Ints) -> Tensor:
    """The rows at ascending indices, without a copy when that is all of them."""
    if len(at) == rows.shape[0]:
        return rows
    return arrays.take(rows, at)


class CleanRun:
    """The clean activations that trials are compared with and completed from. It never changes them.

    Attributes:
        activations: Every node's rows, for the samples of a chunk.
        samples: Each trial's sample among those.
    """

    def __init__(self, arrays: Arrays, activations: Sequence[Tensor], samples: Ints) -> None:
        self.arrays = arrays
        self.activations = activations
        self.samples = samples

    def clean_rows(self, number: int, positions: int, keys: Ints) -> Tensor:
        """A copy of a node's clean rows at some keys."""
        trials = keys // positions
        return self.arrays.take(self.activations[number], keys + (self.samples[trials] - trials) * positions)

    def rows(self, number: int, change: Change, keys: Ints) -> Tensor:
        """A node's rows at any keys of trials that are not whole. It may be the patch itself."""
        if len(keys) == len(change.keys) and np.array_equal(keys, change.keys):
            return change.patch
        rows = self.clean_rows(number, change.positions, keys)
        found, at = find(change.keys, keys)
        if not len(found):
            return rows
        return self.arrays.put(rows, found, self.arrays.take(change.patch, at))

    def whole(self, number: int, change: Change, trials: Ints) -> Tensor:
        """A node's rows at all positions, for ascending trials. They may be the change's own."""
        if np.array_equal(trials, change.whole_trials):
            return change.whole
        arrays = self.arrays
        positions = change.positions
        starts = np.searchsorted(change.keys, trials * positions)
        stops = np.searchsorted(change.keys, (trials + 1) * positions)
        if (stops - starts == positions).all():
            return picked(arrays, change.patch, (starts[:, None] + np.arange(positions)).ravel())

        channels = self.activations[number].shape[1]
        by_sample = (-1, positions * channels)
        rows = arrays.take(arrays.reshape(self.activations[number], by_sample), self.samples[trials])
        at, found = find(change.whole_trials, trials)
        if len(found):
            rows = arrays.put(rows, at, picked(arrays, arrays.reshape(change.whole, by_sample), found))
        rows = arrays.reshape(rows, (-1, channels))

        # Only these trials' keys are looked at, since a wave's trials may be asked for one by one.
        counts = stops - starts
        at = np.arange(len(trials)).repeat(counts)
        if len(at):
            found = joined_ranges(stops, counts)
            places = change.keys[found] + (at - trials[at]) * positions
            rows = arrays.put(rows, places, picked(arrays, change.patch, found))
        return rows
