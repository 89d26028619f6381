"""What a model makes of some samples. Clients and `capture_script` both produce this."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..backends.learning import Learner, class_scores
from ..columns import Array, Floats, Mask
from ..data.samples import Samples

Ints = NDArray[np.int64]
BATCH_SIZE = 256
_NOT_FINITE = "The model gives NaN or infinity on some samples."
# Far enough below any logit to take a class out of the softmax.
_ABSENT = -1e4


@dataclass(frozen=True)
class Observation:
    """For each sample: its last hidden features, the predicted class and the true one.

    `positions` has each sample's position in a captured script's data set, where that is known.
    """

    features: Array
    predictions: Ints
    labels: Ints | None
    classes: int
    positions: Ints | None = None

    @classmethod
    def of(cls, features: Array, scores: Array, labels: Ints | None) -> "Observation":
        """From a model's scores, which are checked against the labels."""
        if not np.isfinite(features).all():
            raise ValueError(_NOT_FINITE)
        check_scores(scores, labels)
        return cls(features, scores.argmax(1), labels, scores.shape[1])

    @property
    def known_labels(self) -> Ints:
        """`labels`, or an error where there are none."""
        if self.labels is None:
            raise ValueError("This needs the samples' labels, and none were found.")
        return self.labels

    def tally(self) -> Ints:
        """Two rows by class: the samples predicted rightly, and all samples."""
        return tally(self.predictions, self.known_labels, self.classes)


def check_scores(scores: Array, labels: Ints | None) -> None:
    """Raise unless they are numbers, with one for each class of the labels."""
    classes = scores.shape[1]
    if np.isnan(scores).any():
        raise ValueError(_NOT_FINITE)
    if classes == 1:
        raise ValueError("Repair and capture need one score per class, and this model returns just one.")
    if labels is not None and labels.max() >= classes:
        raise ValueError(f"A label is {labels.max()}, but the model has {classes} classes.")


def tally(predictions: Ints, labels: Ints, classes: int) -> Ints:
    """Two rows by class: the samples predicted rightly, and all samples."""
    right = np.bincount(labels[predictions == labels], minlength=classes)
    total = np.bincount(labels, minlength=classes)
    return np.array([right, total])


def offsets_without(classes: Mask) -> Floats:
    """Added to the logits, they take these classes out of the loss."""
    return np.where(classes, _ABSENT, 0.0)


def labels_of(samples: Samples) -> Ints:
    """A repair refuses data without labels as it reads it, so these are always there."""
    assert samples.labels is not None
    return samples.labels


def observe(learner: Learner, samples: Samples, rows: Ints) -> Observation:
    """What the learner's model makes of these rows of a data set."""
    batches = (samples.take(rows[start : start + BATCH_SIZE]) for start in range(0, len(rows), BATCH_SIZE))
    features, scores = zip(*map(learner.observe, batches), strict=True)
    by_class = class_scores(np.concatenate(scores), learner.last_step)
    return Observation.of(np.concatenate(features), by_class, labels_of(samples)[rows])
