"""Memory for the copies of a model's inputs and features.

A copy in memory of its own costs a page fault for every 4 kB, which takes several times as long as the copying. So
arrays are cut from large blocks, and a block whose arrays are all gone is used again.
"""

import math
import weakref
from typing import Any

import numpy as np

from ...columns import Array, ceil_div

_BLOCK_BYTES = 2**25
# A larger array would leave too much of a block unused.
_LARGEST_ARRAY = _BLOCK_BYTES // 4
_ALIGNMENT = 64


class Arena:
    """It never holds more blocks than were once in use together."""

    def __init__(self) -> None:
        self._spare: list[Array] = []
        self._block: Array = np.empty(0, np.uint8)
        self._used = 0

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        """As `np.empty`."""
        size = math.prod(shape) * dtype.itemsize
        if not 0 < size <= _LARGEST_ARRAY or dtype.hasobject:
            return np.empty(shape, dtype)
        if self._used + size > len(self._block):
            self._next_block()
        array: Array = np.ndarray(shape, dtype, self._block, self._used)
        self._used += ceil_div(size, _ALIGNMENT) * _ALIGNMENT
        return array

    def _next_block(self) -> None:
        memory = self._spare.pop() if self._spare else np.empty(_BLOCK_BYTES, np.uint8)
        # Through a memoryview, so that the arrays refer to this one and not straight to `memory`.
        self._block = np.frombuffer(memory.data, np.uint8)
        self._used = 0
        weakref.finalize(self._block, _hand_back, weakref.ref(self), memory)


def _hand_back(owner: "weakref.ref[Arena]", memory: Array) -> None:
    if (arena := owner()) is not None:
        arena._spare.append(memory)
