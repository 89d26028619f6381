"""What clients answer. Only the sum over all clients is ever read, so every field is an array that adds up.

A tally has two rows: the samples that were predicted rightly, and all samples.
"""

from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from ..columns import Array
from .observation import Ints
from .refit import LossSums


@dataclass(frozen=True)
class Validation:
    """A model on the validation data. In an array by client, each fills its own column and leaves the rest zero."""

    tally_by_class: Ints
    tally_by_client: Ints
    log2_largest_feature_by_client: Array

    @property
    def accuracy(self) -> float:
        """Over all clients' validation samples."""
        right, total = self.tally_by_class.sum(1)
        return float(right / total)


@dataclass(frozen=True)
class Census:
    """How the model that was given does, and how much data the clients have."""

    validation: Validation
    training_tally: Ints
    samples_per_round: Ints
    clients_with_validation_data: Ints


@dataclass(frozen=True)
class Update:
    """`change` is that of the weights, times the client's share of the round's samples.

    The other fields are about the weights before it. `training_tally` is there when the sampling needed it anyway.
    """

    validation: Validation
    change: Array
    training_tally: Ints | None = None


@dataclass(frozen=True)
class HeadTrial:
    """`estimate` comes from the features and the head's matrix, and not from the model's own call."""

    estimate: Validation
    loss: LossSums


def to_arrays(reply: Any, prefix: str = "") -> dict[str, Array]:
    """A reply as named arrays."""
    arrays: dict[str, Array] = {}
    for field in fields(reply):
        value = getattr(reply, field.name)
        name = prefix + field.name
        if is_dataclass(value):
            arrays |= to_arrays(value, f"{name}.")
        elif value is not None:
            arrays[name] = value
    return arrays


def from_arrays(kind: Any, arrays: dict[str, Array], prefix: str = "") -> Any:
    """The reply of this kind, from the sum of all clients' arrays."""
    values = {}
    for field in fields(kind):
        name = prefix + field.name
        if is_dataclass(field.type):
            values[field.name] = from_arrays(field.type, arrays, f"{name}.")
        elif name in arrays:
            values[field.name] = arrays[name]
    return kind(**values)
