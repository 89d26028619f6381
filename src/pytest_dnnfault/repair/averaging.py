"""How the test process moves the weights, from the sums of the clients' updates."""

from collections.abc import Sequence

import numpy as np

from ..backends.learning import FROZEN, TRAINED
from ..backends.norms import Moments, Norm
from ..columns import Array
from .replies import Statistics, Update

# Over this last share of a course with momentum, the steps shrink to nothing, so that it comes to rest.
_SLOWING_SHARE = 0.5
# The momentum reaches a half after so many steps. The first updates are the largest, and would overshoot.
_WARMING_STEPS = 2


class Averaging:
    """One course's weights. With a `momentum` of 0 it is FedAvg.

    Attributes:
        weights: A new list after each step. A weight that has not moved is the array that it was.
    """

    def __init__(
        self, weights: list[Array], roles: Sequence[str], norms: Sequence[Norm], momentum: float
    ) -> None:
        self.weights = weights
        self._roles = roles
        self._norms = norms
        self._momentum = momentum
        self._velocities: dict[int, Array] = {}
        self._steps = 0
        # Over the given weights, and those at the end of each round.
        self._means = {position: weights[position] for position, role in enumerate(roles) if role == TRAINED}
        self._rounds = 0

    def step(self, update: Update, share_left: float) -> None:
        """`share_left` is that of the course's exchanges, with this one."""
        momentum = min(self._momentum, self._steps / (self._steps + _WARMING_STEPS))
        self._steps += 1
        moving = [position for position, role in enumerate(self._roles) if role != FROZEN]
        weights = list(self.weights)
        for position, change in zip(moving, update.change, strict=True):
            if self._momentum and self._roles[position] == TRAINED:
                self._velocities[position] = change + momentum * self._velocities.get(position, 0)
                change = self._velocities[position] * min(1, share_left / _SLOWING_SHARE)
            if change.any():
                weights[position] = np.asarray(weights[position] + change, weights[position].dtype)
        self.weights = weights
        self.take(update.statistics)

    def end_round(self) -> None:
        self._rounds += 1
        for position, mean in self._means.items():
            self._means[position] = mean + (self.weights[position] - mean) / (self._rounds + 1)

    def move_to_mean(self) -> None:
        """Of all rounds. Where training has begun to overfit, that is better than any one of them."""
        self.weights = [
            np.asarray(self._means.get(position, own)) for position, own in enumerate(self.weights)
        ]

    def take(self, statistics: Statistics) -> None:
        """Make them the stored ones. Batch norm that was not anchored gives none."""
        weights = list(self.weights)
        for norm, sums in zip(self._norms, statistics.moments, strict=False):
            if pooled := Moments(sums):
                weights[norm.mean] = pooled.mean.astype(weights[norm.mean].dtype)
                weights[norm.variance] = pooled.variance.astype(weights[norm.variance].dtype)
        self.weights = weights
