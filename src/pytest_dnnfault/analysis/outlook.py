"""Foresees whether more trials could decide a gate. `growth` is how many times its trials it may yet have.

This only chooses when to stop. A gate that stops is undecided, so a wrong forecast never passes a model.
"""

import math
from dataclasses import dataclass

from scipy.special import ndtri

from .verdict import Check, Verdict

# A gate is given up when even luck of this many standard deviations would not decide it.
_LUCK = 2.0


@dataclass(frozen=True)
class Outlook:
    """For checks whose threshold stays, while their interval narrows. `alpha` is that of one look."""

    alpha: float

    def is_hopeless(self, verdict: Verdict, growth: float) -> bool:
        """One check that cannot pass keeps the gate from passing, and any check can make it fail."""
        if math.isinf(growth):
            return False
        undecided = [check for check in verdict.checks if check.status == "undecided"]
        if all(self.may_pass(check, growth) for check in undecided):
            return False
        return not any(self.may_fail(check, growth) for check in undecided)

    def growth_needed(self, check: Check) -> float:
        """How many times the trials would decide the check, if its estimate held."""
        return check.growth_needed

    def may_pass(self, check: Check, growth: float) -> bool:
        """Whether a lucky estimate would clear the threshold."""
        doubt = Doubt.of(check)
        # After few failures, zero cuts the lower side short, and it alone would understate the spread.
        spread = (doubt.below + doubt.above) / 2
        fall = min(self._drift(spread, growth), doubt.below)
        return doubt.above_after(growth) - fall <= doubt.room

    def may_fail(self, check: Check, growth: float) -> bool:
        """Whether an unlucky estimate would be clearly beyond the threshold."""
        doubt = Doubt.of(check)
        return self._drift(doubt.even, growth) - doubt.even / math.sqrt(growth) > doubt.room

    def _drift(self, reach: float, growth: float) -> float:
        """How far luck may move an estimate whose interval now has this reach."""
        deviation = reach / -float(ndtri(self.alpha / 2))
        return _LUCK * deviation * math.sqrt(1 - 1 / growth)


@dataclass(frozen=True)
class Doubt:
    """A check, turned so that it passes below its threshold.

    Attributes:
        below: From the estimate down to the lower bound.
        above: From the estimate up to the upper bound.
        room: From the estimate up to the threshold. Negative for an estimate beyond it.
    """

    below: float
    above: float
    room: float

    @classmethod
    def of(cls, check: Check) -> "Doubt":
        check = check.risk or check
        below = check.estimate - check.lower
        above = check.upper - check.estimate
        if check.direction == "at most":
            return cls(below, above, check.threshold - check.estimate)
        return cls(above, below, check.estimate - check.threshold)

    @property
    def even(self) -> float:
        """The part that both sides have. It shrinks with the root of the trials."""
        return min(self.below, self.above)

    @property
    def unseen(self) -> float:
        """The rest of the upper side allows for failures that no trial showed. It shrinks with the trials."""
        return self.above - self.even

    def above_after(self, growth: float) -> float:
        """What is left of `above` with more trials."""
        return self.even / math.sqrt(growth) + self.unseen / growth
