"""Accuracy without faults, and its gate."""

from collections.abc import Mapping

import numpy as np

from ..errors import check_probability
from .classes import ClassChoice, Classes, Threshold, check_of
from .intervals import Estimate, Ints, proportion
from .verdict import Verdict


def overall_accuracy(predicted: Ints, labels: Ints, alpha: float) -> Estimate:
    return proportion([np.sum(predicted == labels)], [len(labels)], alpha)


def class_accuracy(predicted: Ints, labels: Ints, classes: int, alpha: float) -> Estimate:
    """The share of each class's samples that are predicted rightly."""
    right = np.bincount(labels[predicted == labels], minlength=classes)
    return proportion(right, np.bincount(labels, minlength=classes), alpha)


def judge_accuracy(
    predicted: Ints, labels: Ints, classes: Classes, minimum: Threshold, choice: ClassChoice, alpha: float
) -> Verdict:
    """Judge overall accuracy, or each class's own when classes are chosen or `minimum` is a mapping."""
    if choice is None and not isinstance(minimum, Mapping):
        overall = overall_accuracy(predicted, labels, alpha)
        threshold = check_probability("The threshold", minimum)
        return Verdict("accuracy", (check_of("all classes", overall, 0, "at least", threshold),))
    present = np.bincount(labels, minlength=len(classes)) > 0
    by_class = class_accuracy(predicted, labels, len(classes), alpha)
    return classes.judge("accuracy", by_class, "at least", minimum, choice, present)
