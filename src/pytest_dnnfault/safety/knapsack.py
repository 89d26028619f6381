"""Chooses one option at each site, for the least FIT at every cost.

The best choices for the first n sites extend the best ones for the first n - 1. So it keeps, site by site, the
choices that no other beats in both cost and FIT.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..columns import Floats, Ints

# Beyond so many choices, only the best in each of so many steps of cost is kept.
_MOST_CHOICES = 2**13


@dataclass(frozen=True)
class Front:
    """Choices by rising cost and falling FIT. `steps` has, for each site, what each choice extends and with what."""

    costs: Floats
    fits: Floats
    steps: Sequence[tuple[Ints, Ints]]

    @classmethod
    def of(cls, costs: Floats, fits: Floats) -> "Front":
        """From a row for each site, and a column for each option. One that a site cannot have costs infinity."""
        total_costs = np.zeros(1)
        total_fits = np.zeros(1)
        steps = []
        for own_costs, own_fits in zip(costs, fits, strict=True):
            options = np.flatnonzero(np.isfinite(own_costs))
            total_costs = np.add.outer(total_costs, own_costs[options]).ravel()
            total_fits = np.add.outer(total_fits, own_fits[options]).ravel()
            kept = _unbeaten(total_costs, total_fits)
            total_costs = total_costs[kept]
            total_fits = total_fits[kept]
            steps.append((kept // len(options), options[kept % len(options)]))
        return cls(total_costs, total_fits, steps)

    def options(self, choice: int) -> list[int]:
        """Each site's option in one choice."""
        chosen = []
        for earlier, option in reversed(self.steps):
            chosen.append(int(option[choice]))
            choice = earlier[choice]
        return chosen[::-1]

    def cheapest(self, fits: Floats) -> Ints:
        """The choice that reaches each of these, or else the last."""
        return np.minimum(np.searchsorted(-self.fits, -fits), len(self.fits) - 1)

    def best(self, costs: Floats) -> Ints:
        """The choice within each of these, or else -1."""
        return np.searchsorted(self.costs, costs, side="right") - 1


def _unbeaten(costs: Floats, fits: Floats) -> Ints:
    order = np.lexsort((fits, costs))
    best_before = np.minimum.accumulate(np.append(np.inf, fits[order][:-1]))
    kept = order[fits[order] < best_before]
    if len(kept) <= _MOST_CHOICES:
        return np.asarray(kept)
    # Only the cheapest choice is in step 0.
    extra = costs[kept] - costs[kept[0]]
    step = np.ceil(extra / extra[-1] * _MOST_CHOICES)
    return np.asarray(kept[np.append(np.diff(step) > 0, True)])
