"""A client's data, as the rows that it trains on and those that it validates on."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..columns import Ints, Mask
from ..data.conversion import to_numpy
from ..data.samples import Samples
from .capture.script import Capture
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
    """`chosen` are positions among the training rows, where the user chose the samples."""

    training: Split
    validation: Split
    chosen: Ints | None

    @classmethod
    def of(cls, client: Client, model: Any) -> "Splits":
        train = client.train
        validation = client.validation
        positions = None
        if isinstance(train, Capture):
            positions = train.training_positions()
            validation = train.held_out_data() if validation is None else validation
            train = train.training_data()
        data = labelled(train, model, "Its training data")
        is_chosen = np.zeros(len(data), bool)
        if client.chosen is not None:
            if positions is None and isinstance(client.train, Capture):
                raise ValueError(
                    "It has chosen samples, but the capture does not know its samples' positions."
                )
            is_chosen = _marked(client.chosen, np.arange(len(data)) if positions is None else positions)
        if validation is None:
            training, held_out = _with_some_set_aside(data, is_chosen)
        else:
            training = _whole(data)
            held_out = _whole(labelled(validation, model, "Its validation data"))
        return cls(
            training, held_out, None if client.chosen is None else np.flatnonzero(is_chosen[training.rows])
        )

    @property
    def set_aside(self) -> bool:
        """Whether the validation rows are a part of the training data, which the model may have seen."""
        return self.validation.samples is self.training.samples

    @property
    def data_sets(self) -> list[Samples]:
        """All of the client's samples."""
        return [self.training.samples] if self.set_aside else [self.training.samples, self.validation.samples]


def _whole(samples: Samples) -> Split:
    return Split(samples, np.arange(len(samples)))


def _with_some_set_aside(data: Samples, is_chosen: Mask) -> tuple[Split, Split]:
    """Chosen samples are the last to be set aside."""
    if len(data) < 2:
        raise ValueError("It needs at least two samples, to set some aside for validation.")
    rows = np.random.default_rng(0).permutation(len(data))
    rows = rows[np.argsort(is_chosen[rows], kind="stable")]
    aside = max(1, len(data) // _SET_ASIDE)
    return Split(data, rows[aside:]), Split(data, rows[:aside])


def _marked(chosen: Any, positions: Ints) -> Mask:
    """Which of these positions are among the chosen."""
    wanted = to_numpy(chosen)
    if wanted.ndim != 1 or wanted.dtype.kind not in "iu" or not len(wanted):
        raise ValueError(
            "chosen must be a list of positions in its training data, with at least one, and not a mask."
        )
    if len(unknown := np.setdiff1d(wanted, positions)):
        raise ValueError(f"Its training data has no sample at the chosen position {unknown[0]}.")
    return np.isin(positions, wanted)
