"""Some samples, as a model takes them."""

from dataclasses import dataclass
from typing import Any

from ..columns import Array


@dataclass(frozen=True)
class Batch:
    """One array per model input, with one row per sample. `keys` has their names, if they are passed by name."""

    arrays: tuple[Array, ...]
    keys: tuple[str, ...] | None = None

    def __len__(self) -> int:
        return len(self.arrays[0])

    def __getitem__(self, rows: Any) -> "Batch":
        return Batch(tuple(array[rows] for array in self.arrays), self.keys)
