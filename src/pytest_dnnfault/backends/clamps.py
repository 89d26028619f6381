"""What hardening and the back ends that add its clamps have in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

# The lowest and the highest value.
Range = tuple[float, float]


@dataclass(frozen=True)
class Clamped:
    """A copy of a model with clamps, and the paths of these layers in it."""

    model: Any
    clamps: Sequence[str]


def widest(ranges: Sequence[Range]) -> Range:
    """The range that holds all of these. A layer that is called several times is clamped to it."""
    return min(low for low, _ in ranges), max(high for _, high in ranges)
