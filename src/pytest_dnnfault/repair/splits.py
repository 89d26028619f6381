"""A client's data, as the rows that it trains on and those that it validates on."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..columns import Ints
from ..data.samples import Samples
from .observation import labels_of
from .parties import Client, labelled

# One sample in so many is set aside, where a client gives no validation data.
_SET_ASIDE = 5


@dataclass(frozen=True, eq=False)
class Split:
    """Some rows of a data set."""

    samples: Samples
    rows: Ints

    @property
    def labels(self) -> Ints:
        return labels_of(self.samples)[self.rows]


@dataclass(frozen=True)
class Splits:
    """`set_aside` says that the validation rows are a part of the training data, which the model may have seen."""

    training: Split
    validation: Split
    set_aside: bool

    @classmethod
    def of(cls, client: Client, model: Any) -> "Splits":
        data = labelled(client.train, model, "Its training data")
        if client.validation is not None:
            validation = labelled(client.validation, model, "Its validation data")
            return cls(_whole(data), _whole(validation), set_aside=False)
        if len(data) < 2:
            raise ValueError("It needs at least two samples, to set some aside for validation.")
        rows = np.random.default_rng(0).permutation(len(data))
        aside = max(1, len(data) // _SET_ASIDE)
        return cls(Split(data, rows[aside:]), Split(data, rows[:aside]), set_aside=True)


def _whole(samples: Samples) -> Split:
    return Split(samples, np.arange(len(samples)))
