"""What key holders say to each other: JSON and plain arrays, never pickles."""

import io
import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..frameworks.learning import Array

# Counts travel in this unit, far inside the range that encryption can add up.
COUNT_UNIT = 2.0**-10

Sums = dict[str, Array]


class RepairError(RuntimeError):
    """A client or the transport failed, so the repair has no result."""


@dataclass(frozen=True)
class Order:
    """What every client is to do. Their answers come back added up."""

    fields: dict[str, Any]
    arrays: dict[str, Array] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        buffer, header = io.BytesIO(), np.frombuffer(json.dumps(self.fields).encode(), np.uint8)
        np.savez(buffer, allow_pickle=False, fields=header, **self.arrays)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Order":
        arrays = dict(np.load(io.BytesIO(data), allow_pickle=False))
        return cls(json.loads(arrays.pop("fields").tobytes()), arrays)


def flattened(arrays: Sums) -> Array:
    return np.concatenate([np.ravel(array) for array in arrays.values()])


def shapes_of(arrays: Sums) -> dict[str, tuple[int, ...]]:
    return {name: np.shape(array) for name, array in arrays.items()}


def unflattened(vector: Array, shapes: dict[str, tuple[int, ...]]) -> Sums:
    sizes = [int(np.prod(shape)) for shape in shapes.values()]
    if sum(sizes) != len(vector):
        raise ValueError(f"Its model has {sum(sizes):,} weights, and the federation's has {len(vector):,}.")
    parts = np.split(vector, np.cumsum(sizes)[:-1])
    return {name: part.reshape(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}


def counted(sums: Array) -> Array:
    return np.asarray(np.rint(sums / COUNT_UNIT).astype(np.int64))
