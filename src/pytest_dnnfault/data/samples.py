"""A data set that has been read."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..columns import Array, Ints, ceil_div
from ..digests import arrays_digest, digest
from .batch import Batch as Batch
from .labels import class_numbers
from .spool import Spool

# Part of the digest's definition, which stored baselines rely on.
_DIGESTED_AT_ONCE = 64


class Samples:
    """Arrays stay the user's own, so an edit to them shows here. A stream was copied as it was read."""

    def __init__(self, inputs: Batch | Spool, labels: Array | None) -> None:
        self._inputs = inputs
        self._labels = labels
        self._spool_digest: str | None = None
        if labels is not None:
            numbers = class_numbers(labels, len(inputs))
            if labels.size > len(inputs):
                # One-hot rows are not worth reading again at every use.
                self._labels = numbers

    def __len__(self) -> int:
        return len(self._inputs)

    @property
    def labels(self) -> Ints | None:
        """A copy, as class numbers."""
        return None if self._labels is None else class_numbers(self._labels, len(self))

    def with_labels(self, labels: Array) -> "Samples":
        return Samples(self._inputs, labels)

    def take(self, rows: Sequence[int] | Array) -> Batch:
        """A copy of the given samples."""
        return self._inputs[np.asarray(rows, dtype=np.int64)]

    def batches(self, size: int) -> Iterator[Batch]:
        for start in range(0, len(self), size):
            yield self.take(range(start, min(start + size, len(self))))

    def evenly_spaced(self, most: int) -> Ints:
        """The numbers of at most so many samples."""
        return np.arange(0, len(self), ceil_div(len(self), most))

    def digest(self) -> str:
        """Of the inputs and the labels, as they are now."""
        labels = self.labels
        return digest(self._inputs_digest(), arrays_digest([] if labels is None else [("labels", labels)]))

    def _inputs_digest(self) -> str:
        inputs = self._inputs
        size = _DIGESTED_AT_ONCE
        if isinstance(inputs, Batch):
            return _digest_of(inputs[start : start + size] for start in range(0, len(inputs), size))
        if self._spool_digest is None:
            self._spool_digest = _digest_of(self.batches(size))
        return self._spool_digest


def _digest_of(batches: Iterator[Batch]) -> str:
    return arrays_digest((str(batch.keys), array) for batch in batches for array in batch.arrays)
