"""Quantiles of randomly reweighted trials: the numerical part of the confidence bounds.

Give each trial an independent exponential factor E. Both "the reweighted mean is below m" and "the odds
of one kind of trial are below r" then say that a sum of terms d * E is negative. The chance of that is
found at the saddle point of the sum's generating function. Unlike a fit to moments, this follows every
weight into the far tail: one heavy trial among a million light ones keeps its long tail.

Weights are given as `levels` in (0, 1], with `levels[0] == 1`. Each row of `counts` is one problem, and
says how many trials have each level. `chance` is the probability that lies beyond the quantile.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, ndtri

Floats = NDArray[np.float64]
Rows = NDArray[np.intp]
# For some rows, each at its own log tilt: the tail's normal score, and the quantile that has this tail.
Tail = Callable[[Rows, Floats], tuple[Floats, Floats]]

# The saddle point gives a tail's probability to within a few percent. Asking for a smaller tail puts
# that error on the safe side.
_TAIL_MARGIN = 0.95
# Nearer to the centre than this, a score's correction is lost in rounding. No bound lies there.
_LEAST_ROOT = 0.01
_SCORE_TOLERANCE = 1e-6
_LONGEST_STEP = 3.0
# Beyond this log tilt, an upward tilt would round to -1. The quantile is then within 1e-13 of its limit.
_HIGHEST_UPWARD = 30.0
_MOST_STEPS = 200
# Newton's method starts close and doubles its digits at each step.
_BALANCING_STEPS = 4


class _Tilted(NamedTuple):
    """Sums over trials of log(1 + u * x), of y = u * x / (1 + u * x), and of y squared."""

    logs: Floats
    pull: Floats
    squares: Floats


def _tilted(levels: Floats, counts: Floats, tilt: Floats) -> _Tilted:
    scaled = tilt[:, None] * levels
    pulls = scaled / (1 + scaled)
    weighted = counts * pulls
    return _Tilted(np.vecdot(counts, np.log1p(scaled)), weighted.sum(1), np.vecdot(weighted, pulls))


def mean_quantile(levels: Floats, counts: Floats, size: Floats, chance: float, *, upper: bool) -> Floats:
    """A quantile of the reweighted mean of `size` trials, of which those not in `counts` are zero.

    For the upper one, each row must have a whole trial at the level 1, and a whole one below it.
    For the lower one, it must have a whole trial above zero, and one at zero.
    """

    def tail(rows: Rows, log_tilt: Floats) -> tuple[Floats, Floats]:
        # An upward tilt stays above -1, where the heaviest trial's generating function ends.
        tilt = -expit(log_tilt) if upper else np.exp(log_tilt)
        sums = _tilted(levels, counts[rows], tilt)
        mean_pull = sums.pull / size[rows]
        exponent = sums.logs + size[rows] * np.log1p(-mean_pull)
        curvature = (sums.squares - sums.pull * mean_pull) / (1 - mean_pull) ** 2
        return _score(exponent, curvature), mean_pull / (1 - mean_pull) / tilt

    return _solve(tail, counts @ levels**2, chance, _HIGHEST_UPWARD if upper else np.inf)


def lowest_odds(levels: Floats, part: Floats, rest: Floats, chance: float) -> Floats:
    """The lower quantile of the reweighted total of `part`, divided by that of `rest`.

    Each row of `part` must have a whole trial, and each row of `rest` a whole one at the level 1.
    """

    def tail(rows: Rows, log_tilt: Floats) -> tuple[Floats, Floats]:
        tilt = np.exp(log_tilt)
        own = _tilted(levels, part[rows], tilt)
        counter_tilt = _balancing_tilt(levels, rest[rows], own.pull)
        other = _tilted(levels, rest[rows], -counter_tilt)
        return _score(own.logs + other.logs, own.squares + other.squares), counter_tilt / tilt

    return _solve(tail, part @ levels**2, chance, np.inf)


def _balancing_tilt(levels: Floats, counts: Floats, pull: Floats) -> Floats:
    """The v at which v * x / (1 - v * x) adds up to `pull`.

    As a function of s = 1 / v, the reciprocal of that sum is concave and almost straight. So Newton's
    method rises to the root from any s below it, such as these two.
    """
    total = counts @ levels
    inverse = np.maximum(1 + counts[:, 0] / pull, total / pull + counts @ levels**2 / total)
    for _ in range(_BALANCING_STEPS):
        closeness = 1 / (inverse[:, None] - levels)
        terms = counts * levels * closeness
        reached = terms.sum(1)
        inverse += reached * (reached / pull - 1) / np.vecdot(terms, closeness)
    return np.asarray(1 / inverse)


def _score(exponent: Floats, curvature: Floats) -> Floats:
    """Barndorff-Nielsen's r*: the normal score with the same tail probability."""
    root = np.sqrt(2 * np.maximum(exponent, 0))
    with np.errstate(all="ignore"):
        correction = np.log(np.sqrt(curvature) / root) / root
    return np.asarray(np.where(root > _LEAST_ROOT, root + correction, root))


def _solve(tail: Tail, squares: Floats, chance: float, highest: float) -> Floats:
    """Each row's quantile, by secant steps that stay between the tilts known to be too low and too high."""
    target = -ndtri(chance * _TAIL_MARGIN)
    quantiles = np.empty(len(squares))
    rows = np.arange(len(squares))
    # For many light trials, the score is the tilt times the root of the sum of squares.
    point = np.minimum(np.log(target / np.sqrt(squares)), 0)
    slope = np.full(len(rows), target)
    low = np.full(len(rows), -np.inf)
    high = np.full(len(rows), highest)
    score, quantiles[rows] = tail(rows, point)
    for _ in range(_MOST_STEPS):
        is_open = (np.abs(score - target) > _SCORE_TOLERANCE) & (high - low > _SCORE_TOLERANCE)
        if np.isnan(score).any():
            break
        if not is_open.any():
            return quantiles
        rows, point, score, slope, low, high = (x[is_open] for x in (rows, point, score, slope, low, high))
        low = np.where(score < target, point, low)
        high = np.where(score < target, high, point)
        proposal = point + np.clip((target - score) / slope, -_LONGEST_STEP, _LONGEST_STEP)
        proposal = np.where((low < proposal) & (proposal < high), proposal, (low + high) / 2)
        new_score, quantiles[rows] = tail(rows, proposal)
        # The score rises with the tilt. Where rounding hides that, the next step is a longest one.
        slope = np.maximum((new_score - score) / (proposal - point), _SCORE_TOLERANCE**2)
        point = proposal
        score = new_score
    raise ArithmeticError("A confidence bound did not converge. Please report this as a bug.")
