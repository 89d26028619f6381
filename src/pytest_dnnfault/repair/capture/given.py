"""The inputs that a model was given in one pass, as a client's data."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...backends.recorded import MOST_SAMPLES, Inputs, Missing
from ...columns import Array, Ints
from ...data.samples import Batch

NO_TRAINING = Missing("the script trained no model")
_NO_LABELS = Missing("the script showed its labels neither to a loss nor in a comparison with predictions")
_TOO_MANY = Missing(f"a capture keeps only the latest {MOST_SAMPLES:,} samples of a loop")
_UNEVEN = Missing("the model's inputs differ in number, names or shape from one batch to another")


@dataclass(frozen=True)
class GivenData:
    """`rows` picks, from all batches in turn, the samples that `labels` belong to."""

    batches: list[Batch]
    rows: Ints
    labels: Ints

    def pair(self) -> tuple[Any, Ints]:
        """New arrays: (inputs, labels). Several inputs are a tuple, or a dict if the model got them by name."""
        keys = self.batches[0].keys
        columns = zip(*(batch.arrays for batch in self.batches), strict=True)
        arrays = tuple(map(self._gathered, columns))
        if keys is not None:
            return dict(zip(keys, arrays, strict=True)), self.labels.copy()
        return arrays[0] if len(arrays) == 1 else arrays, self.labels.copy()

    def _gathered(self, parts: tuple[Array, ...]) -> Array:
        """As `np.concatenate(parts)[rows]`, in half the memory."""
        places = np.full(sum(map(len, parts)), -1)
        places[self.rows] = np.arange(len(self.rows))
        dtype = np.result_type(*{part.dtype for part in parts})
        gathered = np.empty((len(self.rows), *parts[0].shape[1:]), dtype)
        start = 0
        for part in parts:
            own = places[start : start + len(part)]
            gathered[own[own >= 0]] = part[own >= 0]
            start += len(part)
        return gathered


def given_data(inputs: list[Inputs], rows: Ints, labels: Ints | None, complete: bool) -> GivenData | Missing:
    """`complete` says that the pass has lost no sample to the limit on their number."""
    batches = []
    for each in inputs:
        if isinstance(each, Missing):
            return each
        batches.append(each)
    if labels is None:
        return _NO_LABELS
    if not complete:
        return _TOO_MANY
    if len({(batch.keys, batch.shape) for batch in batches}) > 1:
        return _UNEVEN
    return GivenData(batches, rows, labels)


def pair_of(data: GivenData | Missing, what: str) -> tuple[Any, Ints]:
    """(inputs, labels), or an error that says why not."""
    if isinstance(data, Missing):
        raise ValueError(
            f"The capture cannot give the script's {what}: {data.cause}. "
            "Give the client its data yourself, as in Client((inputs, labels))."
        )
    return data.pair()
