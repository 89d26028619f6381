"""The table of trials, in columns."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..columns import Array, Floats, Ints, Mask

_VALUES = ("before", "after")
# The stratum of a fault whose change is too small to forecast anything from.
ORDINARY = -1


@dataclass(frozen=True)
class Trials:
    """One entry per trial. `index`, `bit`, `before` and `after` have a column for each of its faults.

    Attributes:
        weight: How much less likely the trial was than under uniform sampling, so its mean is 1.
        failed: The task's ruling, whether or not the output was finite.
        predicted: The class, under a task whose answer is one class.
        before: The values that the faults met. They can reveal the samples, so files leave them out.
        after: The values that they left, likewise.
        stratum: Under stratified sampling, the size and direction of the fault's change, or ORDINARY.
        strata: For each stratum, at how many selected bits of the struck value a fault would be in it.
        events: Under a task with class sets, what each failure lost and gained, as packed `ClassEvents`.
        dangerous: Under a monitor, whether the trial would have failed without it.
    """

    sample: NDArray[np.int32]
    site: NDArray[np.int32]
    index: Ints
    bit: NDArray[np.int8]
    weight: Floats
    failed: Mask
    predicted: NDArray[np.int32]
    finite: Mask
    before: Floats | None = None
    after: Floats | None = None
    stratum: NDArray[np.int8] | None = None
    strata: NDArray[np.uint8] | None = None
    events: Array | None = None
    dangerous: Mask | None = None

    def __len__(self) -> int:
        return len(self.sample)

    def __getitem__(self, rows: Any) -> "Trials":
        return Trials(**{name: column[rows] for name, column in self.columns().items()})

    def columns(self, *, values: bool = True) -> dict[str, Array]:
        """The columns that it has, with or without the struck `values`."""
        names = [column.name for column in fields(self) if values or column.name not in _VALUES]
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    @classmethod
    def joined(cls, parts: Sequence["Trials"]) -> "Trials":
        """One table of all the parts. It has the struck values only if all of them do."""
        if len(parts) == 1:
            return parts[0]
        names = parts[0].columns(values=all(part.before is not None for part in parts))
        return cls(**{name: np.concatenate([getattr(part, name) for part in parts]) for name in names})
