"""Chooses protection on some trials, and confirms it on others.

The choosing trials put the choices in order, from the safest to the cheapest. The fresh ones test them in that
order, and stop at the first that is not shown to reach the target. A choice that misses the target is then
taken only if the first such one passed its test, so all these tests together have the error of one.
"""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np
import pandas as pd

from ..analysis.evidence import Evidence
from ..analysis.intervals import Estimate
from ..columns import Floats, Mask, groups
from .account import SILENT, Account
from .knapsack import Front
from .ledger import Ledger

_CHOOSING_SHARE = 1 / 3
# A site that has shown no failure is not taken for harmless: it counts as if it had shown so many more.
_UNSEEN_FAILURES = 0.5
# The choices that are tested are those that seem to reach these multiples of the target.
_TESTED = np.append(0, np.geomspace(1e-2, 4, 64))
_CURVE_POINTS = 24
# A budget that is just a choice's cost must hold it, whatever the rounding.
_ROUNDING = 1e-12


def choosing_trials(evidence: Evidence) -> Mask:
    """A random part of each site's trials. Exact figures need no others, so they hold none back."""
    chosen = np.zeros(len(evidence.trials), bool)
    if not evidence.setting.weight_cap:
        return chosen
    if evidence.counts.min() < 2:
        raise ValueError(
            "A plan needs some trials to choose on and others to confirm on. Run more at each site."
        )
    rng = np.random.default_rng(evidence.setting.seed)
    for _, rows in groups(evidence.trials.site):
        chosen[rng.permutation(rows)[: max(int(_CHOOSING_SHARE * len(rows)), 1)]] = True
    return chosen


class Planner:
    """Sites that have protection keep it. The others may get one of the mechanisms in `using`."""

    def __init__(self, choosing: Ledger, fresh: Ledger, using: Sequence[str]) -> None:
        self._fresh = fresh
        self._is_exact = not any(account.evidence.setting.weight_cap for account in fresh.accounts)
        given = choosing.mechanisms
        self._options = list(dict.fromkeys([None, *using, *given]))
        check_bits = [choosing.protection(option).check_bits for option in self._options]
        allowed = [
            [option == own if own else option in (None, *using) for option in self._options] for own in given
        ]
        costs = np.where(allowed, np.outer(choosing.words, check_bits), np.inf)
        fits = np.concatenate([self._fits_by_option(account) for account in choosing.accounts])
        self._front = Front.of(costs, fits)
        self._bits = float(choosing.bits.sum())

    def _fits_by_option(self, account: Account) -> Floats:
        silent = account.silent_trials
        evidence = account.evidence
        rates = (
            np.bincount(silent.site, silent.weight, len(evidence.counts)) + _UNSEEN_FAILURES * evidence.caps
        )
        return np.outer(
            rates * account.raw, [account.shares_under(option).passed for option in self._options]
        )

    def _mechanisms(self, choice: int) -> list[str | None]:
        return [self._options[option] for option in self._front.options(choice)]

    def _fit(self, choice: int, alpha: float) -> Estimate:
        return self._fresh.under(self._mechanisms(choice)).total(SILENT, alpha)

    def reaching(self, fit: float, alpha: float) -> list[str | None]:
        """The cheapest protection that is confirmed to reach a FIT, as a gate would at this look."""
        alpha /= self._fresh.looks
        if self._fit(0, alpha / 2).upper[0] <= fit:
            return self._mechanisms(0)
        targets = np.array([fit]) if self._is_exact else fit * _TESTED
        choices = np.unique(self._front.cheapest(targets))[::-1].tolist()
        confirmed = list(takewhile(lambda choice: self._fit(choice, alpha / 2).upper[0] <= fit, choices))
        if not confirmed:
            best = self._fit(len(self._front.costs) - 1, alpha / 2)
            raise ValueError(
                f"No protection is shown to reach a FIT of {fit:.3g}. The best leaves {best.estimate[0]:.3g}, or up "
                f"to {best.upper[0]:.3g}. Allow other mechanisms with using=, run more trials, or reload more often."
            )
        return self._mechanisms(confirmed[-1])

    def within(self, budget: float) -> list[str | None]:
        """The protection with the least FIT whose check bits are at most this share of the stored bits."""
        (choice,) = self._front.best(np.array([budget * self._bits * (1 + _ROUNDING)]))
        if choice < 0:
            least = self._front.costs[0] / self._bits
            raise ValueError(
                f"The protection that is given costs {least:.3g} already, and budget is {budget:.3g}."
            )
        return self._mechanisms(int(choice))

    def curve(self, alpha: float) -> pd.DataFrame:
        """Some of the best choices, spread over both their cost and their FIT."""
        front = self._front
        choices = np.arange(len(front.costs))
        if len(choices) > 2 * _CURVE_POINTS:
            by_cost = front.best(np.linspace(front.costs[0], front.costs[-1], _CURVE_POINTS))
            by_fit = front.cheapest(front.fits[0] * np.geomspace(1, 1e-4, _CURVE_POINTS))
            choices = np.union1d(by_cost, by_fit)
        fits = np.concatenate([self._fit(choice, alpha) for choice in choices.tolist()], axis=1)
        return Estimate(*fits).frame(pd.Index(front.costs[choices] / self._bits, name="memory"))
