"""Takes the luck of the draw out of a failure rate.

Most of the doubt in a rate is about how many huge changes happened to be drawn, and little about what they do.
But the struck value tells, without any trial, what stratum the fault at each of its other bits would be in.
So each trial counts as

    its outcome - the forecast for its own bit + the mean forecast over all bits of its value

For example, one of 32 bits makes a value huge, and huge values have failed nine times in ten. A trial at
that bit counts 1 - 0.9 + 0.028 if it fails, and 0 - 0.9 + 0.028 if not. At another bit, a pass counts 0.028.

A trial's bit is uniform, and its forecast comes from other trials only, those of earlier rounds. So the two
forecasts have the same mean, and the sum is unbiased however wrong they are. Good ones make it vary less.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..columns import Floats, Ints, Mask
from ..faults.sites import Site
from .trials import ORDINARY, Trials

# The first round has no forecast, so it should be a small part of the whole.
ROUNDS = 64
# What wider experience says of a stratum counts as this many trials of narrower experience.
_PRIOR_TRIALS = 4


@dataclass(frozen=True)
class Credits:
    """What each trial counts as, and the range that this was known to lie in before the trial ran."""

    values: Floats
    lowest: float
    highest: float


def credits_of(trials: Trials, failed: Mask, sites: Sequence[Site], bits: Sequence[Sequence[int]]) -> Credits:
    """For trials with strata. `bits` has each site's selected bits."""
    assert trials.stratum is not None
    assert trials.strata is not None
    bit_counts = np.array([len(own) for own in bits])
    kinds = np.unique([site.kind for site in sites], return_inverse=True)[1]
    seen = np.zeros((len(sites), trials.strata.shape[1]))
    failures = np.zeros_like(seen)
    values = failed.astype(float)
    boldest = 0.0
    for number in range(ROUNDS):
        rows = slice(number, None, ROUNDS)
        site = trials.site[rows]
        forecasts = forecasts_from(failures, seen, kinds)
        boldest = max(boldest, float(forecasts.max()))
        values[rows] += np.vecdot(forecasts[site], trials.strata[rows]) / bit_counts[site]

        special = np.flatnonzero(trials.stratum[rows] != ORDINARY)
        cells = (site[special], trials.stratum[rows][special])
        values[rows][special] -= forecasts[cells]
        np.add.at(seen, cells, 1)
        np.add.at(failures, cells, failed[rows][special])
    widest = max(np.isin(own, stratified_bits(site)).mean() for site, own in zip(sites, bits, strict=True))
    return Credits(values, -boldest, 1 + boldest * float(widest))


def stratified_bits(site: Site) -> range:
    """The bits whose faults can be other than ordinary. Only an exponent can change a value beyond its scale."""
    return site.format.field("exponent") if site.format.mantissa_bits else range(0)


def forecasts_from(failures: Floats, seen: Floats, kinds: Ints) -> Floats:
    """By site and stratum: the rate at the site, drawn towards that at its kind, and that towards all sites'.

    `failures` and `seen` count earlier trials, with sites and strata as their last two axes.
    """
    overall = failures.sum(-2, keepdims=True) / (seen.sum(-2, keepdims=True) + 1)
    of_kind = np.eye(kinds.max() + 1)[kinds].T
    by_kind = (of_kind @ failures + _PRIOR_TRIALS * overall) / (of_kind @ seen + _PRIOR_TRIALS)
    return np.asarray((failures + _PRIOR_TRIALS * by_kind[..., kinds, :]) / (seen + _PRIOR_TRIALS))
