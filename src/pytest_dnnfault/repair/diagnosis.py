"""Which classes a model overfits or underfits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..analysis.classes import Classes
from ..analysis.intervals import Ints
from ..errors import check_probability
from .observation import Observation

GAMMA, THETA = 0.1, 0.9


@dataclass(frozen=True)
class Diagnosis:
    """`table` has each class's `train` and `held_out` accuracy.

    `overfit` is None when it is not assessable, because the model has probably seen the held-out data.
    """

    table: pd.DataFrame
    overfit: list[Any] | None
    underfit: list[Any]

    @classmethod
    def of(
        cls, train: Ints, held_out: Ints, classes: Classes, unseen: bool, gamma: float, theta: float
    ) -> "Diagnosis":
        """From two tallies of right and all samples by class."""
        with np.errstate(invalid="ignore"):
            table = pd.DataFrame(
                {"train": train[0] / train[1], "held_out": held_out[0] / held_out[1]}, classes.index
            )
        overfit = table.index[table["train"] - table["held_out"] >= check_probability("gamma", gamma) - 1e-12]
        underfit = table.index[(table <= check_probability("theta", theta)).all(axis=1)]
        return cls(table, overfit.tolist() if unseen else None, underfit.tolist())

    def numbers(self, labels: Sequence[Any] | None) -> list[int]:
        return [self.table.index.get_loc(label) for label in labels or ()]

    def __str__(self) -> str:
        overfit = "not assessable without validation data" if self.overfit is None else self.overfit or "none"
        return f"underfit: {self.underfit or 'none'}; overfit: {overfit}"


def diagnose(
    train: Observation,
    held_out: Observation | None,
    *,
    class_names: Sequence[str] | None = None,
    gamma: float = GAMMA,
    theta: float = THETA,
) -> Diagnosis:
    """A class overfits when training accuracy leads by `gamma`, and underfits when both are at most `theta`."""
    other, classes = train if held_out is None else held_out, Classes(train.classes, class_names)
    return Diagnosis.of(train.tallies(), other.tallies(), classes, held_out is not None, gamma, theta)
