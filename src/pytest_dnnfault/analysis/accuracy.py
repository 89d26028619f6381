"""Accuracy without faults, and its gate."""

from collections.abc import Mapping

import numpy as np

from ..columns import Ints, Mask
from ..errors import check_probability
from .classes import ClassChoice, Classes, Threshold, check_of
from .explanation import with_samples_needed
from .intervals import Estimate, mean, proportion
from .verdict import Check, Verdict


def overall_accuracy(predicted: Ints, labels: Ints, alpha: float) -> Estimate:
    """The share of all samples that are predicted rightly."""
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
        verdict = Verdict("accuracy", (check_of("all classes", overall, 0, "at least", threshold),))
    else:
        present = np.bincount(labels, minlength=len(classes)) > 0
        by_class = class_accuracy(predicted, labels, len(classes), alpha)

        def check(title: str, number: int, limit: float) -> Check:
            return check_of(title, by_class, number, "at least", limit)

        verdict = classes.judge("accuracy", check, minimum, choice, present)
    return with_samples_needed(verdict, len(labels))


def paired_gain(was_right: Mask, is_right: Mask, groups: Ints, size: int, alpha: float) -> Estimate:
    """The change of accuracy on the same samples, by group. Each scores 0, a half or 1: lost, same, won."""
    scores = (1 + is_right.astype(float) - was_right) / 2
    return Estimate(*(2 * column - 1 for column in mean(scores, groups, size, alpha)))
