"""The table of trials, in columns."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

_VALUES = ("before", "after")


@dataclass(frozen=True)
class Trials:
    """One entry per trial. `index`, `bit`, `before` and `after` have a column for each of its faults.

    `weight` is how much less likely the trial was than under uniform sampling, so its mean is 1.
    """

    sample: NDArray[np.int32]
    site: NDArray[np.int32]
    index: NDArray[np.int64]
    bit: NDArray[np.int8]
    before: NDArray[np.float64]
    after: NDArray[np.float64]
    predicted: NDArray[np.int32]
    finite: NDArray[np.bool_]
    weight: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.sample)

    def __getitem__(self, rows: Any) -> "Trials":
        return Trials(**{name: column[rows] for name, column in self.columns().items()})

    def columns(self, *, values: bool = True) -> dict[str, NDArray[Any]]:
        """The struck `values` can reveal the samples, so files leave them out."""
        names = [column.name for column in fields(self) if values or column.name not in _VALUES]
        return {name: getattr(self, name) for name in names}

    @classmethod
    def from_columns(cls, columns: dict[str, NDArray[Any]]) -> "Trials":
        """Struck values that were left out are NaN."""
        unknown = np.broadcast_to(np.nan, columns["index"].shape)
        return cls(**{**dict.fromkeys(_VALUES, unknown), **columns})

    @classmethod
    def joined(cls, parts: Sequence["Trials"]) -> "Trials":
        if len(parts) == 1:
            return parts[0]
        return cls(**{f.name: np.concatenate([getattr(part, f.name) for part in parts]) for f in fields(cls)})
