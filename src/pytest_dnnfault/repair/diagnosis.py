"""Which classes a model overfits or underfits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..analysis.classes import Classes
from ..columns import Ints
from ..errors import check_probability
from .observation import Observation

# The paper gives no values, so these are ours.
GAMMA = 0.1
THETA = 0.9
# So that a lead of exactly gamma counts, however it rounds.
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Diagnosis:
    """How a model does on each class.

    Attributes:
        table: Each class's `train` and `held_out` accuracy.
        overfit: None when it is not assessable, because the model has probably seen the held-out data.
        underfit: The classes that are poor on both.
    """

    table: pd.DataFrame
    overfit: list[Any] | None
    underfit: list[Any]

    @classmethod
    def of(
        cls, train: Ints, held_out: Ints, classes: Classes, *, unseen: bool, gamma: float, theta: float
    ) -> "Diagnosis":
        """From two tallies by class. `unseen` says that the model was not trained on the held-out data."""
        table = pd.DataFrame({"train": _accuracy(train), "held_out": _accuracy(held_out)}, classes.index)
        lead = table["train"] - table["held_out"]
        overfit = table.index[lead >= gamma - _ROUNDING]
        underfit = table.index[(table <= theta).all(axis=1)]
        return cls(table, overfit.tolist() if unseen else None, underfit.tolist())

    def numbers(self, labels: Sequence[Any] | None) -> list[int]:
        """The numbers of the classes in `overfit` or `underfit`."""
        return [self.table.index.get_loc(label) for label in labels or ()]

    def __str__(self) -> str:
        overfit = self.overfit or "none"
        if self.overfit is None:
            overfit = "not assessable without validation data"
        return f"underfit: {self.underfit or 'none'}; overfit: {overfit}"


def _accuracy(tally: Ints) -> Any:
    """NaN for a class without samples."""
    right, total = tally
    with np.errstate(invalid="ignore"):
        return right / total


def diagnose(
    train: Observation,
    held_out: Observation | None,
    *,
    class_names: Sequence[str] | None = None,
    gamma: float = GAMMA,
    theta: float = THETA,
) -> Diagnosis:
    """Which classes a model overfits or underfits.

    Args:
        train: The model on its training data.
        held_out: The model on other data. Without it, overfitting cannot be assessed.
        class_names: One for each score.
        gamma: A class overfits when its training accuracy leads its held-out accuracy by this much.
        theta: A class underfits when both are at most this.
    """
    return Diagnosis.of(
        train.tally(),
        (held_out or train).tally(),
        Classes(train.classes, class_names),
        unseen=held_out is not None,
        gamma=check_probability("gamma", gamma),
        theta=check_probability("theta", theta),
    )
