"""Memory for the copies of a model's inputs.

A copy in memory of its own costs a page fault for every 4 kB, which takes several times as long as the copying. So
copies are cut from large blocks, and a block whose copies are all gone is used again.
"""

import weakref

import numpy as np

from ...columns import Array, ceil_div

_BLOCK_BYTES = 2**23
# A larger copy would leave too much of a block unused.
_LARGEST_COPY = _BLOCK_BYTES // 8
_ALIGNMENT = 64


class Arena:
    """It never holds more blocks than were once in use together."""

    def __init__(self) -> None:
        self._spare: list[Array] = []
        self._block: Array = np.empty(0, np.uint8)
        self._used = 0

    def copy(self, array: Array) -> Array:
        size = array.nbytes
        if not 0 < size <= _LARGEST_COPY or array.dtype.hasobject:
            return array.copy()
        if self._used + size > len(self._block):
            self._next_block()
        copy: Array = np.ndarray(array.shape, array.dtype, self._block, self._used)
        copy[...] = array
        self._used += ceil_div(size, _ALIGNMENT) * _ALIGNMENT
        return copy

    def _next_block(self) -> None:
        memory = self._spare.pop() if self._spare else np.empty(_BLOCK_BYTES, np.uint8)
        # Through a memoryview, so that the copies refer to this array and not straight to `memory`.
        self._block = np.frombuffer(memory.data, np.uint8)
        self._used = 0
        weakref.finalize(self._block, _hand_back, weakref.ref(self), memory)


def _hand_back(owner: "weakref.ref[Arena]", memory: Array) -> None:
    if (arena := owner()) is not None:
        arena._spare.append(memory)
