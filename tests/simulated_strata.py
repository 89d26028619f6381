"""Simulated stratified campaigns with a known truth. They run many at once, by counting each sort of trial."""

from dataclasses import dataclass

import numpy as np

from pytest_dnnfault.analysis.evidence import PRECISION_LOOKS
from pytest_dnnfault.analysis.intervals import Estimate, Tally, signed_sum
from pytest_dnnfault.analysis.strata import ROUNDS, forecasts_from

BITS = 32
EXPONENT_BITS = 8
LEVELS = 0.5 ** (np.arange(24) / 2)
# Runs whose boldest forecasts round up to the same step are bounded together.
STEPS = 32


@dataclass(frozen=True)
class Site:
    """One bit makes a value huge. `up`, `down` and `ordinary` are the failure rates of the three strata."""

    size: float
    up: float
    down: float
    ordinary: float
    positive: float = 0.5
    trials: int = 1024

    def chances(self):
        """By the value's sign, by whether the bit is the huge one, and by outcome."""
        rates = np.array([[self.ordinary, self.up], [self.ordinary, self.down]])
        drawn = np.outer([self.positive, 1 - self.positive], [1 - 1 / BITS, 1 / BITS])
        return np.stack([drawn * (1 - rates), drawn * rates], axis=-1)


DESIGNS = {
    "like a ResNet": [Site(4, 0.8, 0.03, 1e-3), Site(1, 0.95, 0, 1e-4, trials=256)],
    "certain strata": [Site(1, 1, 0, 0), Site(1, 1, 0, 0, positive=1)],
    "rare exceptions": [Site(1, 0.99, 0.002, 1e-4), Site(1, 1, 0, 0)],
    "useless strata": [Site(1, 0.01, 0.01, 0.01), Site(1, 0.5, 0.5, 0.5)],
    "10,000:1, misleading small site": [Site(10_000, 0.02, 0, 1e-4), Site(1, 1, 1, 0.3, trials=256)],
    "100:1, rare failures": [Site(100, 0.002, 0, 0), Site(1, 0.9, 0, 0.01, trials=256)],
}


class Runs:
    """Many independent campaigns on one design."""

    def __init__(self, sites, count, rng):
        self.sites = sites
        self.rng = rng
        self.stages = 0
        self.shares = np.array([site.size for site in sites]) / sum(site.size for site in sites)
        self.rate = self.shares @ [site.chances()[..., 1].sum() for site in sites]
        # By run, round, site, sign, huge bit and outcome.
        self.counts = np.zeros((count, ROUNDS, len(sites), 2, 2, 2), np.int32)

    def __len__(self):
        return len(self.counts)

    def run_stage(self):
        for number, site in enumerate(self.sites):
            each_round = site.trials * 2**self.stages // ROUNDS
            drawn = self.rng.multinomial(each_round, site.chances().ravel(), self.counts.shape[:2])
            self.counts[:, :, number] += drawn.reshape(*drawn.shape[:2], 2, 2, 2)
        self.stages += 1
        self._tally()

    def _tally(self):
        huge = self.counts[..., 1, :]
        earlier = huge.cumsum(1) - huge
        forecasts = forecasts_from(earlier[..., 1], earlier.sum(-1), np.zeros(len(self.sites), int))
        credits = forecasts[..., None, None] * np.array([[1 / BITS], [1 / BITS - 1]]) + [0, 1]
        trials = np.array([site.trials for site in self.sites]) * (2**self.stages - 1)
        weights = self.shares / trials
        drawn = np.nonzero(self.counts)
        values = credits[drawn] * weights[drawn[2]]
        boldest = np.maximum(np.ceil(forecasts.max((1, 2, 3)) * STEPS), 1) / STEPS
        highest = (1 + boldest * EXPONENT_BITS / BITS) * weights.max()
        self.trials = trials.sum()
        self.gains = tally(drawn[0], values, self.counts[drawn], highest)
        self.losses = tally(drawn[0], -values, self.counts[drawn], boldest * weights.max())

    def rate_bounds(self, alpha):
        bounds = np.empty((3, len(self)))
        for cap in np.unique(self.losses.cap):
            runs = self.losses.cap == cap
            bounds[:, runs] = signed_sum(self.gains[runs], self.losses[runs], self.trials, alpha)
        return Estimate(*bounds).at_least(0)


def tally(runs, values, repeats, caps):
    """As `Tally.of` for the values above 0, each of which is there so many times."""
    above = values > 0
    runs = runs[above]
    values = values[above]
    repeats = repeats[above]
    relative = values / caps[runs]
    steps = np.clip(-2 * np.log2(relative), 0, len(LEVELS) - 1).astype(int)
    below = np.append(LEVELS[1:], 0)[steps]
    staying = (relative - below) / (LEVELS[steps] - below)
    width = len(LEVELS) + 1
    cells = runs * width + steps
    counts = np.bincount(cells, repeats * staying, len(caps) * width)
    counts = counts + np.bincount(cells + 1, repeats * (1 - staying), len(caps) * width)
    return Tally(
        np.bincount(runs, values * repeats, len(caps)), caps, LEVELS, counts.reshape(-1, width)[:, :-1]
    )


def simulate(sites, alphas, count, rng, looks, precision):
    """By use of the bounds and by alpha: how many of `count` runs missed on each side.

    A run that has not reached the `precision` by the last look gives no interval, and so no miss.
    """
    runs = Runs(sites, count, rng)
    found = {}
    going = {alpha: np.ones(count, bool) for alpha in alphas}

    def note(use, alpha, bounds, counted=True):
        missed = np.array([bounds.lower > runs.rate, bounds.upper < runs.rate]) & counted
        found[use, alpha] = found.get((use, alpha), False) | missed

    for look in range(looks):
        runs.run_stage()
        for alpha in alphas:
            if look in (0, looks - 1):
                note(f"strata, {'last' if look else 'first'} look", alpha, runs.rate_bounds(alpha))
            note("strata, early stopping", alpha, runs.rate_bounds(alpha / looks))
            bounds = runs.rate_bounds(alpha / PRECISION_LOOKS)
            done = bounds.upper - bounds.lower <= precision * bounds.estimate
            note("strata, precision", alpha, bounds, going[alpha] & done)
            going[alpha] &= ~done
    return {key: missed.sum(1) for key, missed in found.items()}
