"""Turns the one output of a binary classifier into a score for each of its two classes."""

from enum import Enum, auto

import numpy as np

from ...backends.recorded import LossCall, Meaning, Results
from ...columns import Array
from ...data.conversion import to_numpy

# Loose enough for half precision.
_ROUNDING = 1e-2


class _Step(Enum):
    """What leads from one array to another."""

    NOTHING = auto()
    SIGMOID = auto()


def two_columns(results: Results, loss: LossCall | None) -> Array:
    """[1 - p, p] for a probability, and [0, z] for a logit."""
    scores = results.scores
    if _meaning(results, loss) is Meaning.PROBABILITY:
        return np.hstack([1 - scores, scores])
    return np.hstack([np.zeros_like(scores), scores])


def _meaning(results: Results, loss: LossCall | None) -> Meaning:
    """A sigmoid at the model's end settles it. Otherwise the loss does, and only then a bare linear layer."""
    by_model = _meaning_by_model(results.head_outputs, results.scores)
    if by_model is Meaning.PROBABILITY:
        return by_model
    by_loss = None if loss is None else _meaning_by_loss(loss)
    meaning = by_loss or by_model
    if meaning is None:
        raise ValueError(
            "The model has one output, and it is not known whether that is a logit or a probability. End the model "
            "with a linear layer or a sigmoid of one, or give its output to a binary cross-entropy."
        )
    if meaning is Meaning.QUANTITY:
        raise ValueError(
            "The model has one output and a loss for regression. A capture needs a classifier: one score for each "
            "class, or one output and a binary cross-entropy."
        )
    return meaning


def _meaning_by_model(head_outputs: Array | None, scores: Array) -> Meaning | None:
    step = None if head_outputs is None else _step(head_outputs, scores)
    if step is None:
        return None
    return Meaning.PROBABILITY if step is _Step.SIGMOID else Meaning.LOGIT


def _meaning_by_loss(loss: LossCall) -> Meaning | None:
    step = _Step.NOTHING if loss.given is None else _step(to_numpy(loss.scores), to_numpy(loss.given))
    if step is None:
        return None
    return Meaning.LOGIT if step is _Step.SIGMOID else loss.takes


def _step(before: Array, after: Array) -> _Step | None:
    if before.size != after.size:
        return None
    before = before.ravel().astype(float)
    after = after.ravel().astype(float)
    candidates = {_Step.NOTHING: before, _Step.SIGMOID: (1 + np.tanh(before / 2)) / 2}
    # Near 0.66 a number is its own sigmoid, so the nearer one counts.
    nearer = min(candidates, key=lambda step: np.abs(candidates[step] - after).max())
    return nearer if np.allclose(candidates[nearer], after, rtol=_ROUNDING, atol=_ROUNDING) else None
