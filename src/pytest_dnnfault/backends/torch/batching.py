"""Where the batch lies in a tensor."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Batching:
    """The batch is on `axis`, where each sample takes `fold` successive entries.

    Attention that merges four heads into the batch makes (8, 5) of two samples and (12, 5) of three. That is
    Batching(axis=0, fold=4), and one sample's shape is (4, 5).
    """

    axis: int = 0
    fold: int = 1

    @classmethod
    def between(cls, of_two: Sequence[int], of_three: Sequence[int]) -> "Batching | None":
        """From a tensor's shapes in batches of two and three; None unless just one axis grew with them."""
        if len(of_two) != len(of_three):
            return None
        grown = [axis for axis, (two, three) in enumerate(zip(of_two, of_three, strict=True)) if two != three]
        if len(grown) != 1:
            return None
        axis = grown[0]
        in_proportion = 3 * of_two[axis] == 2 * of_three[axis]
        if not in_proportion:
            return None
        return cls(axis, fold=of_two[axis] // 2)

    @classmethod
    def of_one(cls, shape: Sequence[int]) -> "Batching":
        """The likeliest reading of a tensor's shape in a batch of one."""
        if not shape:
            return cls()
        if 1 in shape:
            return cls(axis=list(shape).index(1))
        return cls(axis=0, fold=shape[0])

    def sample_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """One sample's part of a batch of this shape."""
        folded = [self.fold] if self.fold > 1 else []
        return (*shape[: self.axis], *folded, *shape[self.axis + 1 :])

    def rank(self, sample_shape: Sequence[int]) -> int:
        """The number of axes that a batch of such samples has."""
        if self.fold == 1:
            return len(sample_shape) + 1
        return len(sample_shape)

    def first(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view with one sample per entry of the first axis."""
        if self.fold > 1:
            tensor = tensor.unflatten(self.axis, (-1, self.fold))
        if self.axis:
            tensor = tensor.movedim(self.axis, 0)
        return tensor

    def restored(self, tensor: torch.Tensor) -> torch.Tensor:
        """The inverse of `first`."""
        if self.axis:
            tensor = tensor.movedim(0, self.axis)
        if self.fold > 1:
            tensor = tensor.flatten(self.axis, self.axis + 1)
        return tensor
