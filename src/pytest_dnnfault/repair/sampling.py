"""The ways in which a client chooses the samples of a round."""

from dataclasses import dataclass

import numpy as np

from ..columns import Array
from .observation import Ints
from .transport.wire import travels

# How much likelier a sample of a class in focus is to be chosen.
_FOCUS_FACTOR = 2.0
# Far enough below any logit to take a class out of the softmax.
_ABSENT = -1e4


@travels
@dataclass(frozen=True)
class Uniform:
    """Any samples, as in FedAvg."""


@travels
@dataclass(frozen=True)
class Ranked:
    """ANNMD's choice for these classes: see `selection`."""

    underfit: list[int]
    overfit: list[int]


@travels
@dataclass(frozen=True)
class Balanced:
    """Random samples, more often of the classes in `focus`, with a loss that allows for the client's skew."""

    focus: list[int]
    # Over all clients.
    class_counts: Ints

    def choose(self, labels: Ints, count: int, rng: np.random.Generator) -> Ints:
        """The positions of `count` different samples among these labels."""
        odds = np.where(np.isin(labels, self.focus), _FOCUS_FACTOR, 1)
        return rng.choice(len(labels), count, replace=False, p=odds / odds.sum())

    def offsets(self, labels: Ints) -> Array:
        """For the logits. With its own class shares in the softmax, a client does not teach the model its skew."""
        own = np.bincount(labels, minlength=len(self.class_counts))
        shares = np.maximum(own, 1) / np.maximum(self.class_counts, 1)
        return np.where(own > 0, np.log(shares), _ABSENT)


Sampling = Uniform | Ranked | Balanced
