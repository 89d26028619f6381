"""Finds where in the script's data set each sample of a pass came from.

The script gives hints: the rows that a loader drew, or that it indexed an array with. A hint counts only if the
labels at those rows are the labels that the model was given, in every batch. So a wrong one is never used.
"""

from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from ...backends.recorded import Entry, Pass, Results
from ...data.conversion import to_numpy
from ...data.labels import class_numbers
from ...loaded import is_instance
from ..observation import Ints

# A shuffle that leaves so many rows as they were has shuffled nothing.
_ROWS_COMPARED = 64
# What is not labels, or not positions, raises one of these.
_UNFIT = (IndexError, TypeError, ValueError)


class Variable:
    """An array of the script's that may hold its labels. It is not copied, so it may be shuffled in place."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self._start = self._first_rows()

    @staticmethod
    def may_be(value: object) -> bool:
        """Whether the value has the shape of labels: class numbers, or one-hot rows."""
        tensor = is_instance(value, "torch", "Tensor") or is_instance(value, "tensorflow", "Tensor")
        return (tensor or isinstance(value, np.ndarray)) and len(getattr(value, "shape", ())) in (1, 2)

    def labels(self) -> Ints | None:
        """None if it holds something else, or has changed."""
        if self._start is None or self._start != self._first_rows():
            return None
        return _as_labels(self._array)

    def _first_rows(self) -> bytes | None:
        # Sparse, symbolic and other unusual tensors fail in ways of their own.
        with suppress(Exception):
            return to_numpy(self._array[:_ROWS_COMPARED, ...]).tobytes()
        return None


def positions_of(recorded: Pass, results: Results, labels: Ints | None) -> Ints | None:
    """One position for each row of the results, or None where they cannot be known."""
    as_given = np.arange(len(results.scores))
    if results.in_order is not None:
        return as_given if results.in_order else None
    if labels is None:
        return None
    entries = list(recorded.entries.values())
    for source in entries[0].draws:
        if (found := _from_loader(entries, source, labels)) is not None:
            return found
    # With one class, any rows would pass the test.
    if len(np.unique(labels)) > 1:
        known = [own for each in recorded.variables if (own := each.labels()) is not None]
        # Each guess takes the size of the data set and the number of rows that the model was given.
        for guess in (_by_batch, _in_turn, _by_epoch):
            for own in known:
                for rows in guess(entries, len(own), len(labels)):
                    if np.array_equal(own[rows], labels):
                        return rows
    # One call outside any loop was given the data set itself.
    if len(entries) == 1 and not recorded.in_loop:
        return as_given
    return None


def _from_loader(entries: list[Entry], source: Hashable, labels: Ints) -> Ints | None:
    with suppress(KeyError, *_UNFIT):
        draws = [entry.draws[source] for entry in entries]
        for column in zip(*(draw.columns for draw in draws), strict=True):
            drawn = _as_labels(np.concatenate([to_numpy(each) for each in column]))
            if drawn is not None and np.array_equal(drawn, labels):
                return np.concatenate([np.asarray(draw.rows, np.int64) for draw in draws])
    return None


def _by_batch(entries: list[Entry], size: int, count: int) -> Iterator[Ints]:
    """As in `inputs[rows]` or `inputs[start:stop]` at each step."""
    everything = np.arange(size)
    for source in entries[0].draws:
        with suppress(KeyError, *_UNFIT):
            yield np.concatenate([_taken(everything, entry.draws[source].rows) for entry in entries])


def _in_turn(entries: list[Entry], size: int, count: int) -> Iterator[Ints]:
    """As in `inputs.split(64)`, perhaps without the last few."""
    if count <= size:
        yield np.arange(count)


def _by_epoch(entries: list[Entry], size: int, count: int) -> Iterator[Ints]:
    """As in `inputs[order].split(64)`."""
    for draw in entries[0].draws.values():
        with suppress(*_UNFIT):
            yield _taken(np.arange(size), draw.rows)[:count]


def _taken(positions: Ints, rows: Any) -> Ints:
    if isinstance(rows, slice):
        return positions[rows]
    return np.ravel(positions[to_numpy(rows)])


def _as_labels(values: Any) -> Ints | None:
    with suppress(*_UNFIT):
        return class_numbers(to_numpy(values), len(values))
    return None
