"""Tables of which input positions feed which output positions."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ..backends.graph import Window
from ..columns import Ints


@dataclass(frozen=True)
class Reach:
    """`sources[tap, output]` is an input position and `targets[tap, input]` an output; -1 is neither.

    A window of two taps that slides over three inputs gives two outputs:

        sources = [[0, 1],      targets = [[ 0, 1, -1],
                   [1, 2]]                 [-1, 0,  1]]
    """

    sources: Ints
    targets: Ints


@lru_cache(maxsize=64)
def window_reach(window: Window, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> Reach:
    """The reach of a window between two spatial shapes. Callers share the tables, and must not write to them."""
    rank = len(inputs)
    # For each axis, these broadcast to (tap, output).
    taps = np.indices(window.size).reshape(rank, -1, 1)
    positions = np.indices(outputs).reshape(rank, 1, -1)
    flat = np.zeros((), np.int64)
    inside = np.ones((), bool)
    for axis, length in enumerate(inputs):
        start = positions[axis] * window.stride[axis] - window.before[axis]
        along = start + taps[axis] * window.dilation[axis]
        flat = flat * length + along
        inside = inside & (along >= 0) & (along < length)
    sources = np.where(inside, flat, -1)
    targets = np.full((len(sources), math.prod(inputs)), -1)
    tap, output = np.nonzero(inside)
    # Through one tap, an input feeds at most one output.
    targets[tap, sources[tap, output]] = output
    return Reach(sources, targets)


def spatial(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    """A sample's shape without its channel axis."""
    axis %= len(shape)
    return shape[:axis] + shape[axis + 1 :]
