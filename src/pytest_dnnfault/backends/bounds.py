"""What hardening and the back ends that add its bounds have in common."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..columns import Array

# The kinds of their sites.
BOUND = "Bound"
MONITOR = "Monitor"

# The lowest and the highest value.
Range = tuple[float, float]
# Is shown some values that a bound would get.
Note = Callable[[Array], None]


@dataclass(frozen=True)
class Place:
    """After a site's layer, or `before` it, on its first argument."""

    site: str
    before: bool = False


@dataclass(frozen=True)
class Bound:
    """Keeps the values between `low` and `high`, and puts `fill` in the place of all others, NaN too.

    With an `axis`, counted from the end, a row along it that has more than `most` such values is left as it is.
    Nothing of it could be saved, and filling it would turn every such fault into one plausible answer.
    """

    low: float
    high: float
    fill: float = 0.0
    axis: int | None = None
    most: int = 0

    @property
    def kind(self) -> str:
        return BOUND if math.isfinite(self.fill) else MONITOR

    @property
    def only_zeroes(self) -> bool:
        """Such a bound with a `low` of 0 is a ReLU too, and can take the place of one."""
        return self.fill == 0 and self.axis is None


@dataclass(frozen=True)
class Bounded:
    """A copy of a model with bounds, and the names of these in it."""

    model: Any
    bounds: Sequence[str]
