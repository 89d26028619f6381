"""Tables of which input positions feed which output positions."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ..backends.graph import Window
from ..columns import Ints


@dataclass(frozen=True)
class Reach:
    """`sources[tap, output]` is an input position and `targets[tap, input]` an output; -1 is neither."""

    sources: Ints
    targets: Ints


@lru_cache(maxsize=64)
def window_reach(window: Window, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> Reach:
    taps = np.indices(window.size).reshape(len(inputs), -1, 1)
    places = np.indices(outputs).reshape(len(inputs), 1, -1)
    flat, inside = np.zeros((), np.int64), np.ones((), bool)
    for axis, length in enumerate(inputs):
        along = places[axis] * window.stride[axis] + taps[axis] * window.dilation[axis] - window.before[axis]
        flat = flat * length + along
        inside = inside & (along >= 0) & (along < length)
    sources = np.where(inside, flat, -1)
    targets = np.full((len(sources), math.prod(inputs)), -1)
    tap, output = np.nonzero(inside)
    targets[tap, sources[tap, output]] = output
    return Reach(sources, targets)


def spatial(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    axis %= len(shape)
    return shape[:axis] + shape[axis + 1 :]
