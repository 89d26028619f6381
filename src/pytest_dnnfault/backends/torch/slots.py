"""Copies a running script's tensors cheaply.

None of a step's own tensors is kept: small ones that live on split the free memory, and every later step then pays
for new pages.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ...columns import Array
from ...data.conversion import to_numpy
from ..recording import Empty

_SLOT_BYTES_AT_ONCE = 2**23
_MOST_KINDS_OF_SLOT = 16


class Slots:
    """Copies tensors into arrays. These are made many at a time, so that a copy takes one operation."""

    def __init__(self, empty: Empty) -> None:
        self._empty = empty
        # By shape and type: unused arrays, each with a tensor on its memory, and how many were last made at once.
        self._free: dict[Hashable, list[tuple[Array, Tensor]]] = {}
        self._made: dict[Hashable, int] = {}

    def kept(self, tensor: Tensor) -> Any:
        """A copy of either kind. On an accelerator it stays there, so that the script does not have to wait for it."""
        if tensor.is_cpu:
            try:
                return self.copy(tensor)
            except (RuntimeError, TypeError):
                # As for a sparse tensor, or under `torch.vmap`.
                pass
        return tensor.detach().clone()

    def copy(self, tensor: Tensor) -> Array:
        kind = tensor.shape, tensor.dtype
        array, slot = (self._free.get(kind) or self._make(kind, tensor)).pop()
        slot.copy_(tensor.detach() if tensor.requires_grad else tensor)
        return array

    def clear(self) -> None:
        """Unused slots hold on to the whole block of memory that they lie in."""
        self._free.clear()
        self._made.clear()

    def _make(self, kind: Hashable, like: Tensor) -> list[tuple[Array, Tensor]]:
        """Twice as many as the last time, so that a shape which never comes again wastes little."""
        if len(self._free) > _MOST_KINDS_OF_SLOT:
            self.clear()
        count = max(1, min(2 * self._made.get(kind, 0), _SLOT_BYTES_AT_ONCE // max(1, like.nbytes)))
        dtype = to_numpy(torch.empty(0, dtype=like.dtype, device="cpu")).dtype
        block = self._empty((count, *like.shape), dtype)
        # Outside inference mode, a tensor that was made in it cannot be written to.
        with torch.inference_mode(False):
            slots = torch.from_numpy(block).unbind()
        self._made[kind] = count
        self._free[kind] = [(block[number, ...], slots[number]) for number in reversed(range(count))]
        return self._free[kind]
