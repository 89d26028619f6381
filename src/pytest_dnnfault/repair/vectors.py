"""Named arrays as one vector, and back."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..columns import Array


def flattened(arrays: Mapping[str, Array]) -> Array:
    return np.concatenate([np.ravel(array) for array in arrays.values()])


def unflattened(vector: Array, shapes: Mapping[str, Sequence[int]]) -> dict[str, Array]:
    ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()])
    pieces = np.split(vector, ends[:-1])
    return {name: piece.reshape(shapes[name]) for name, piece in zip(shapes, pieces, strict=True)}
