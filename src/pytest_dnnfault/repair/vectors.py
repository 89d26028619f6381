"""Named arrays as one vector, and back."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..columns import Array


def flattened(arrays: Mapping[str, Array]) -> Array:
    """All values, in the order of the mapping."""
    return np.concatenate([np.ravel(array) for array in arrays.values()])


def unflattened(vector: Array, shapes: Mapping[str, Sequence[int]]) -> dict[str, Array]:
    """The inverse of `flattened`, given the arrays' shapes in the same order."""
    ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()])
    pieces = np.split(vector, ends[:-1])
    return {name: piece.reshape(shapes[name]) for name, piece in zip(shapes, pieces, strict=True)}
