"""Finds the ranges that clean data gives a model's activations."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import numpy as np

from ..backends.bounds import Bound, Place, Range
from ..backends.protocol import Rewriting
from ..columns import Array, widened
from ..data.samples import Batch
from ..subject.examination import Examination
from ..subject.subject import Subject


class HeldElsewhere(ABC):
    """Calibration data that `harden` does not get to see."""

    @abstractmethod
    def _ranges(self, subject: Subject, places: Sequence[Place]) -> dict[Place, Range]:
        """What `ranges_in` would give on it, or a little more. The caller holds the subject's model."""


def rewriting_of(subject: Subject) -> Rewriting:
    rewriting = subject.examiner.definition.backend.rewriting()
    if rewriting is None:
        raise ValueError("This model's back end cannot rewrite it, so it cannot be hardened.")
    return rewriting


def ranges_in(
    examination: Examination, rewriting: Rewriting, batches: Iterable[Batch], places: Iterable[Place]
) -> dict[Place, Range]:
    """A place that no sample passes through is left out."""
    adapter = examination.engine.adapter
    ranges: dict[Place, Range] = {}

    def note(place: Place, values: Array) -> None:
        low, high = widened(np.array([values.min(), values.max()])).tolist()
        if math.isnan(low):
            raise ValueError(f"On the calibration data, {place.site!r} holds NaN.")
        lowest, highest = ranges.get(place, (low, high))
        ranges[place] = min(low, lowest), max(high, highest)

    with rewriting.calibrating(adapter, {place: partial(note, place) for place in places}):
        for batch in batches:
            adapter.outputs(batch)
    return ranges


def batches_within(
    examination: Examination, rewriting: Rewriting, batches: Iterable[Batch], bounds: Mapping[Place, Bound]
) -> list[Batch]:
    """Those on which none of the bounds would act."""

    def is_within(batch: Batch) -> bool:
        ranges = ranges_in(examination, rewriting, [batch], bounds)
        return all(
            bounds[place].low < low and high < bounds[place].high for place, (low, high) in ranges.items()
        )

    return list(filter(is_within, batches))
