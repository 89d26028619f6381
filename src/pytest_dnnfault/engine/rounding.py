"""Tells which differences a sum cannot feel.

A floating-point sum is only as exact as one unit in the last place of its terms' total size. A
difference that moves no output by more than that is rounding, as much as another batch size is.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LARGEST_GAIN = 1e30


@dataclass(frozen=True)
class Sensitivity:
    """`gains[c]` is the most that a unit change of input channel c moves an output, as a share of
    the size of that output's terms on typical inputs. `typical` is the response to such an input.

    Gains are capped, so `typical` falls short where the terms are denormal, and `resolution` with it.
    """

    gains: NDArray[Any]
    typical: float
    resolution: float

    @classmethod
    def of(cls, taps: Iterable[NDArray[Any]], inputs: NDArray[Any], depthwise: bool) -> "Sensitivity":
        """From each tap's matrix of input by output channels, and the mean size of each input channel."""
        matrices = list(taps)
        terms = sum(inputs * np.abs(m[0]) if depthwise else inputs @ np.abs(m) for m in matrices)
        with np.errstate(all="ignore"):
            shares = np.nan_to_num(np.minimum(1 / np.asarray(terms), _LARGEST_GAIN), nan=_LARGEST_GAIN)
            each = [(np.abs(m) * shares).max(0 if depthwise else 1) for m in matrices]
        gains = np.nan_to_num(np.minimum(np.max(each, axis=0), _LARGEST_GAIN), nan=_LARGEST_GAIN)
        typical = float(gains @ inputs)
        resolution = float(np.finfo(inputs.dtype).eps) * min(typical * len(matrices), 1)
        return cls(gains.astype(inputs.dtype), typical, resolution)

    def is_felt(self, response: NDArray[Any], clean_response: NDArray[Any]) -> NDArray[np.bool_]:
        """For the responses to rows of differences and to their clean rows. Faint rows round more finely."""
        with np.errstate(all="ignore"):
            scale = np.minimum(clean_response / self.typical, 1) if self.typical else 0
            return np.asarray(~(response <= self.resolution * scale))
