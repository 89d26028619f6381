"""Simulated campaigns with a known truth, for counting how often bounds miss it."""

from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv

from pytest_dnnfault.analysis.evidence import PRECISION_LOOKS
from pytest_dnnfault.analysis.intervals import Estimate, Tally, share, weighted_sum

LOOKS = 7
# Guided sampling's weights, from a fault that it avoids to one that it favours strongly.
GUIDED = (1 / 0.7, 0.5, 0.1, 0.02)


@dataclass(frozen=True)
class Site:
    """A site's failures are spread evenly over faults with these `weights`. `trials` is for the first stage."""

    size: float
    rate: float
    weights: tuple = (1.0,)
    trials: int = 1000


def designs(rare):
    """Models whose largest site expects `rare` failures in its first stage, under uniform sampling."""
    rate = rare / 1000
    return {
        "equal sites": [Site(1, rate), Site(1, 2 * rate)],
        "10:1": [Site(10, rate), Site(1, 0.05)],
        "100:1": [Site(100, rate), Site(1, 0.3)],
        "10,000:1": [Site(10_000, rate), Site(1, 0.5)],
        "10,000:1, many trials": [Site(10_000, rate / 1000, trials=10**6), Site(1, 0.5, trials=10**6)],
        "five sizes": [Site(10_000 / 10**n, rate * 2**n) for n in range(5)],
        "guided, 100:1": [Site(100, rate, GUIDED), Site(1, 0.05, GUIDED)],
        "guided, 10,000:1": [Site(10_000, rate, GUIDED), Site(1, 0.05, GUIDED)],
        "guide misses some": [Site(1, rate, GUIDED[:1]), Site(1, 0.005, GUIDED[-1:])],
        "unequal trials": [Site(100, rate), Site(1, 0.3, trials=20), Site(10, 0.01, trials=5000)],
    }


class Runs:
    """Many independent campaigns on one design. A kind of failure is a site and a weight."""

    def __init__(self, sites, count, rng):
        self.sites = sites
        self.rng = rng
        self.stages = 0
        chances = np.array([site.size for site in sites]) / sum(site.size for site in sites)
        harm = chances * [site.rate for site in sites]
        self.rate = harm.sum()
        self.first_share = harm[0] / harm.sum()
        per_trial = chances / [site.trials for site in sites]
        self.weights = np.concatenate(
            [each * np.array(s.weights) for each, s in zip(per_trial, sites, strict=True)]
        )
        self.cap = per_trial.max() * max(max(site.weights) for site in sites)
        self.of_first = np.arange(len(self.weights)) < len(sites[0].weights)
        self.failures = np.zeros((count, len(self.weights)))

    @property
    def growth(self):
        """How many times the first stage's trials have run."""
        return 2**self.stages - 1

    @property
    def trials(self):
        return self.growth * sum(site.trials for site in self.sites)

    def run_stage(self):
        drawn = []
        for site in self.sites:
            chances = site.rate / len(site.weights) / np.array(site.weights)
            outcomes = [*chances, 1 - chances.sum()]
            drawn.append(
                self.rng.multinomial(site.trials * 2**self.stages, outcomes, len(self.failures))[:, :-1]
            )
        self.failures += np.hstack(drawn)
        self.stages += 1

    def tally(self, failures):
        """A tally is linear in its trials, so those of single trials add up to that of each run."""
        kinds = len(self.weights)
        one = Tally.of(np.arange(kinds), self.weights / self.growth, kinds, self.cap / self.growth)
        return Tally(
            failures @ one.total, np.full(len(failures), one.cap[0]), one.levels, failures @ one.counts
        )

    def rate_bounds(self, alpha):
        return weighted_sum(self.tally(self.failures), self.trials, alpha)

    def share_bounds(self, alpha):
        """The first site's share of the failures."""
        return share(
            self.tally(self.failures * self.of_first), self.tally(self.failures * ~self.of_first), alpha
        )

    def moment_fit(self, alpha):
        """A control that the simulation must catch: a beta distribution fitted to mean and variance."""
        relative = self.weights / self.cap
        count = self.trials

        def quantile(imaginary, level):
            mean = (self.failures @ relative + imaginary) / (count + 1)
            variance = ((self.failures @ relative**2 + imaginary) / (count + 1) - mean**2) / (count + 2)
            with np.errstate(invalid="ignore"):
                strength = mean * (1 - mean) / variance - 1
            bound = betaincinv(mean * strength, (1 - mean) * strength, level)
            return np.nan_to_num(bound) * count * self.cap / self.growth

        total = self.failures @ self.weights / self.growth
        return Estimate(total, quantile(0, alpha / 2), quantile(1, 1 - alpha / 2))


def misses(bounds, truth):
    """For each run, whether the lower bound is above the truth, and whether the upper one is below it."""
    return np.array([bounds.lower > truth, bounds.upper < truth])


def simulate(sites, alphas, count, rng):
    """By use of the bounds and by alpha: how many of `count` runs missed on each side."""
    runs = Runs(sites, count, rng)
    runs.run_stage()
    found = {}
    for alpha in alphas:
        found["rate", alpha] = misses(runs.rate_bounds(alpha), runs.rate)
        found["share", alpha] = misses(runs.share_bounds(alpha), runs.first_share)
        found["moment fit", alpha] = misses(runs.moment_fit(alpha), runs.rate)
        found["early stopping", alpha] = np.zeros((2, count), bool)
    # A gate could stop at any look, so a miss at any of them counts.
    for _ in range(LOOKS):
        for alpha in alphas:
            found["early stopping", alpha] |= misses(runs.rate_bounds(alpha / LOOKS), runs.rate)
        runs.run_stage()
    return {key: missed.sum(1) for key, missed in found.items()}


def simulate_precision(sites, alpha, precision, count, rng):
    """How many runs missed on each side, when each stops at the first interval that is narrow enough."""
    runs = Runs(sites, count, rng)
    missed = np.zeros(2, int)
    while len(runs.failures):
        runs.run_stage()
        bounds = runs.rate_bounds(alpha / PRECISION_LOOKS)
        done = bounds.upper - bounds.lower <= precision * bounds.estimate
        missed += misses(bounds, runs.rate)[:, done].sum(1)
        runs.failures = runs.failures[~done]
    return missed
