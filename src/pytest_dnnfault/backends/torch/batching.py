"""Where the batch lies in a tensor."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Batching:
    """The batch is on `axis`, where each sample takes `fold` successive entries."""

    axis: int = 0
    fold: int = 1

    @classmethod
    def between(cls, of_two: Sequence[int], of_three: Sequence[int]) -> "Batching | None":
        """From a tensor's shapes in batches of two and three; None unless just one axis grew with them."""
        if len(of_two) != len(of_three):
            return None
        grown = [axis for axis, (two, three) in enumerate(zip(of_two, of_three, strict=True)) if two != three]
        if len(grown) != 1 or 3 * of_two[grown[0]] != 2 * of_three[grown[0]]:
            return None
        return cls(grown[0], of_two[grown[0]] // 2)

    @classmethod
    def of_one(cls, shape: Sequence[int]) -> "Batching":
        """The likeliest reading of a tensor's shape in a batch of one."""
        return cls(list(shape).index(1)) if 1 in shape else cls(0, shape[0] if shape else 1)

    def sample_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[: self.axis], *([self.fold] if self.fold > 1 else []), *shape[self.axis + 1 :])

    def rank(self, sample_shape: Sequence[int]) -> int:
        """The number of axes that a batch of such samples has."""
        return len(sample_shape) + (self.fold == 1)

    def first(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view with one sample per entry of the first axis."""
        if self.fold > 1:
            tensor = tensor.unflatten(self.axis, (-1, self.fold))
        return tensor.movedim(self.axis, 0) if self.axis else tensor

    def restored(self, tensor: torch.Tensor) -> torch.Tensor:
        """The inverse of `first`."""
        tensor = tensor.movedim(0, self.axis) if self.axis else tensor
        return tensor.flatten(self.axis, self.axis + 1) if self.fold > 1 else tensor
