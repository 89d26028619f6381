"""What clients answer. Only the sum over all clients is ever read, so every field is an array that adds up.

Of flags, the sum tells only whether any client set them. A tally has two rows: the samples that were predicted
rightly, and all samples.
"""

from dataclasses import dataclass, fields, is_dataclass
from typing import Any, get_origin

from ..columns import Array, Floats, Ints, Mask
from .refit import LossSums
from .transport.wire import travels


@dataclass(frozen=True)
class Lacking:
    """A flag for each weight."""

    weights: Mask


@dataclass(frozen=True)
class Census:
    """How much data the clients have. A client that would like n exchanges in a round sets the first n flags."""

    class_counts: Ints
    samples_per_round: Ints
    lacks_validation_data: Mask
    wants_exchanges: Mask


@travels
@dataclass(frozen=True)
class Tallies:
    """By class."""

    training: Ints
    validation: Ints


@travels
@dataclass(frozen=True)
class Validation:
    """Tallies on the validation data. In `by_client`, each fills its own column, and only if it was asked to."""

    overall: Ints
    in_focus: Ints
    by_client: Ints | None = None

    @property
    def accuracy(self) -> float:
        """Over all clients' validation samples."""
        right, total = self.overall
        return float(right / total)


@dataclass(frozen=True)
class Statistics:
    """The sums of `Moments` for each batch norm, in which a client weighs as its share of a round's samples."""

    moments: list[Floats]


@dataclass(frozen=True)
class Update:
    """`change` is that of each weight that is not frozen, times the client's share of the round's samples."""

    change: list[Array]
    statistics: Statistics


@dataclass(frozen=True)
class HeadTrial:
    """`estimate` comes from the features and the head's matrix, and not from the model's own call."""

    estimate: Validation
    loss: LossSums


@dataclass(frozen=True)
class Extremes:
    """The flags of `ranges.levels_passed`."""

    passed: Mask


def to_arrays(reply: Any, prefix: str = "") -> dict[str, Array]:
    """A reply as named arrays."""
    arrays: dict[str, Array] = {}
    for field in fields(reply):
        value = getattr(reply, field.name)
        name = prefix + field.name
        if is_dataclass(value):
            arrays |= to_arrays(value, f"{name}.")
        elif isinstance(value, list):
            arrays |= {f"{name}.{number}": each for number, each in enumerate(value)}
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
        elif get_origin(field.type) is list:
            values[field.name] = [array for key, array in arrays.items() if key.startswith(f"{name}.")]
        elif name in arrays:
            values[field.name] = arrays[name]
    return kind(**values)
