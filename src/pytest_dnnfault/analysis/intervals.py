"""Confidence bounds for sums and shares of weighted trials.

Both forms equal the Clopper-Pearson interval when weights are equal. Each bound adds one imaginary
trial of the largest possible weight on its own side, so it never collapses when nothing was seen.
`alpha` is always the chance that the two-sided interval misses.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy.special import betaincinv

from ..errors import check_probability

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]


class Estimate(NamedTuple):
    estimate: Floats
    lower: Floats
    upper: Floats

    def frame(self, index: Any = None) -> pd.DataFrame:
        return pd.DataFrame({name: np.ravel(column) for name, column in self._asdict().items()}, index=index)


@dataclass(frozen=True)
class Tally:
    """The weights of the trials in which an event happened: their sum, and the sum of their squares."""

    total: Floats
    squares: Floats

    @classmethod
    def of(cls, groups: NDArray[Any], weights: Floats, size: int) -> "Tally":
        return cls(
            np.bincount(groups, weights, size).astype(float),
            np.bincount(groups, weights * weights, size).astype(float),
        )

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.total + other.total, self.squares + other.squares)

    def reshape(self, *shape: int) -> "Tally":
        return Tally(self.total.reshape(shape), self.squares.reshape(shape))

    def others(self) -> "Tally":
        """For each entry, the tally of the remaining entries along the last axis."""
        return Tally(*(np.maximum(x.sum(-1, keepdims=True) - x, 0) for x in (self.total, self.squares)))


def alpha_of(confidence: float) -> float:
    if not 0.5 <= check_probability("confidence", confidence) < 1:
        raise ValueError(f"confidence must be at least 0.5 and below 1, not {confidence!r}.")
    return 1 - confidence


def proportion(successes: ArrayLike, count: ArrayLike, alpha: float) -> Estimate:
    """Clopper-Pearson bounds. Counts may be fractions; a count of zero gives NaN in [0, 1]."""
    hits = np.asarray(successes, dtype=float)
    misses = np.maximum(np.asarray(count, dtype=float) - hits, 0)
    return share(Tally(hits, hits), Tally(misses, misses), 1.0, alpha)


def weighted_sum(tally: Tally, trials: ArrayLike, cap: ArrayLike, alpha: float) -> Estimate:
    """Bounds on the expected tally of independent trials that each add between 0 and `cap`.

    This is Gaffke's Dirichlet bound, with a beta distribution matched to its mean and variance.
    A cap of zero marks an exact result.
    """
    n, largest = np.asarray(trials, dtype=float), np.asarray(cap, dtype=float)

    def quantile(total: Floats, squares: Floats, level: float) -> Floats:
        with np.errstate(all="ignore"):
            mean = total / largest / (n + 1)
            variance = (squares / largest**2 / (n + 1) - mean**2) / (n + 2)
            strength = mean * (1 - mean) / variance - 1
            bound = betaincinv(mean * strength, (1 - mean) * strength, level) * n * largest
        return np.where(np.isfinite(bound), bound, tally.total)

    lower = quantile(tally.total, tally.squares, alpha / 2)
    upper = quantile(tally.total + largest, tally.squares + largest**2, 1 - alpha / 2)
    return Estimate(tally.total, np.minimum(lower, tally.total), np.maximum(upper, tally.total))


def share(part: Tally, rest: Tally, cap: ArrayLike, alpha: float) -> Estimate:
    """Bounds on part / (part + rest), from the F distribution of a ratio of two gamma variables."""
    largest = np.asarray(cap, dtype=float)

    def lowest(own: Tally, other: Tally) -> Floats:
        total, squares = other.total + largest, other.squares + largest**2
        with np.errstate(all="ignore"):
            own_scale, other_scale = own.squares / own.total, squares / total
            beta = betaincinv(own.total / own_scale, total / other_scale, alpha / 2)
            bound = beta * own_scale / (beta * own_scale + (1 - beta) * other_scale)
        return np.where(np.isfinite(bound), bound, 0.0)

    with np.errstate(invalid="ignore"):
        estimate = part.total / (part.total + rest.total)
    exact = (largest == 0) & ~np.isnan(estimate)
    return Estimate(
        estimate,
        np.where(exact, estimate, lowest(part, rest)),
        np.where(exact, estimate, 1 - lowest(rest, part)),
    )
