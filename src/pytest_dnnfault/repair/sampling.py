"""The ways in which a client chooses the samples of a round."""

from dataclasses import dataclass

import numpy as np

from ..columns import Ints
from .transport.wire import travels

# How much likelier a sample of a class in focus is to be chosen.
_FOCUS_FACTOR = 2.0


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
class Focused:
    """Random samples, more often of the classes in `focus`."""

    focus: list[int]

    def choose(self, labels: Ints, count: int, rng: np.random.Generator) -> Ints:
        """The positions of `count` different samples among these labels."""
        odds = np.where(np.isin(labels, self.focus), _FOCUS_FACTOR, 1)
        return rng.choice(len(labels), count, replace=False, p=odds / odds.sum())


Sampling = Uniform | Ranked | Focused
