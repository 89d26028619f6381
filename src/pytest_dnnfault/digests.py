"""Digests of values. Saved campaigns and baselines hold them, so an equal input must give the same for ever."""

from collections.abc import Iterable

import numpy as np
import xxhash

from .columns import Array


def digest(*values: object) -> str:
    """Of plain values, whose text is exact and whole. Not of arrays, whose text leaves values out."""
    return xxhash.xxh3_128_hexdigest(repr(values).encode())


def arrays_digest(named: Iterable[tuple[str, Array]]) -> str:
    """Of the arrays' names, types, shapes and bytes."""
    state = xxhash.xxh3_128()
    for name, array in named:
        state.update(f"{name} {array.dtype.str} {array.shape}".encode())
        state.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return state.hexdigest()
