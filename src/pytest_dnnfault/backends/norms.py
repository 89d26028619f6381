"""Batch norm on clients whose data differs.

Ordinary batch norm centres each batch, so a client with only cats and one with only ships both see features around
zero, and what tells them apart is lost. Fixed statistics keep it, but training with them diverges. An anchor does
both: the batch is normalised as usual, and then put where this client's data lies among all clients'.

    pooled mean 1, deviation 2;  this client's mean 2, deviation 1   ->   normalised * 0.5 + 0.5

For a lone client, or clients with like data, that is ordinary batch norm.
"""

from dataclasses import dataclass

import numpy as np

from ..columns import Array, Floats


@dataclass(frozen=True)
class Anchor:
    """For each channel. It is a constant, through which no gradient flows."""

    scale: Array
    shift: Array


@dataclass(frozen=True)
class Norm:
    """A batch norm whose statistics may move. `mean` and `variance` are their positions among the weights."""

    mean: int
    variance: int
    epsilon: float


@dataclass(frozen=True)
class Moments:
    """What a batch norm was given. `sums` adds up, over batches and clients, rows of 1, the mean and the mean square."""

    sums: Floats

    @classmethod
    def of_batch(cls, mean: Array, variance: Array) -> "Moments":
        wide = mean.astype(float)
        return cls(np.array([np.ones_like(wide), wide, variance + wide * wide]))

    @classmethod
    def of_nothing(cls, channels: int) -> "Moments":
        return cls(np.zeros((3, channels)))

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(self.sums + other.sums)

    def __bool__(self) -> bool:
        """Whether the layer ran on batch statistics at all."""
        return bool(self.sums[0].all())

    def weighing(self, share: float) -> "Moments":
        """The same, with this weight in a sum."""
        return Moments(self.sums / self.sums[0] * share) if self else self

    @property
    def mean(self) -> Floats:
        return np.asarray(self.sums[1] / self.sums[0])

    @property
    def variance(self) -> Floats:
        return np.asarray(np.maximum(self.sums[2] / self.sums[0] - self.mean**2, 0))

    def anchor(self, norm: Norm, weights: list[Array]) -> Anchor:
        """Of the client with these moments, where `weights` hold the pooled ones."""
        deviation = np.sqrt(weights[norm.variance].astype(float) + norm.epsilon)
        return Anchor(
            scale=np.sqrt(self.variance + norm.epsilon) / deviation,
            shift=(self.mean - weights[norm.mean].astype(float)) / deviation,
        )
