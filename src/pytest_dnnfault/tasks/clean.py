"""Fault-free answers."""

import numpy as np

from ..columns import Array, Ints, finite_rows
from ..data.samples import Batch
from .protocol import Judge


def clean_answers(judge: Judge, outputs: Array, batch: Batch, numbers: Ints) -> Array:
    """The answers in fault-free outputs, for the samples with these numbers."""
    answers = judge.clean_answers(outputs, batch)
    doubted = np.flatnonzero(~judge.finite(outputs, answers, answers))
    if not len(doubted):
        return answers
    # Minus infinity is a usual way to rule a class out.
    broken = doubted[~finite_rows(np.maximum(outputs[doubted], 0))]
    if len(broken):
        raise ValueError(
            f"Without any fault, the model's output for sample {numbers[broken[0]]} holds NaN or infinity. "
            "Check that sample's values and the model's weights. If it has a monitor, this is a false alarm: "
            "harden it on more calibration data, or with a larger margin."
        )
    return answers
