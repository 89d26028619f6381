"""The copies of the user's model that a repair works on, and the checks that they equal it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backends.copies import check_copy, same_outputs
from ..backends.learning import Learner, Learning, class_scores
from ..backends.registry import backend_of
from ..columns import Array
from ..data.samples import Batch, Samples
from ..digests import arrays_digest
from ..subject.subject import Subject
from .observation import BATCH_SIZE, check_scores
from .transport.wire import travels

_COMPARED_SAMPLES = 64
# Another machine may round far more coarsely, as with TF32. As a share of the largest score.
_ACROSS_MACHINES = 2e-2


def scores_of(model: Any, batch: Batch) -> Array:
    """The model's own answer, with one row per sample."""
    return _learning(model).scores(model, batch)


def own_scores(model: Any, samples: Samples, last_step: str | None) -> Array:
    """One for each class, from the plain call of the model, as its user would make it."""
    own = np.concatenate([scores_of(model, batch) for batch in samples.batches(BATCH_SIZE)])
    scores = class_scores(own, last_step)
    check_scores(scores, samples.labels)
    return scores


def new_learner(model: Any, samples: Samples) -> Learner:
    """A learner on a copy of the model, which has given the model's scores on some of these samples."""
    last_step = _last_step(model, samples) if scores_of(model, samples.take([0])).size == 1 else None
    learner = _unchecked_learner(model, samples, last_step)
    count = min(len(samples), _COMPARED_SAMPLES)
    batch = samples.take(np.linspace(0, len(samples) - 1, count, dtype=int))
    original = scores_of(model, batch)
    if not same_outputs(original, scores_of(model, batch)):
        raise ValueError("The model is random in inference mode, so no figure about it would hold.")
    check_copy(lambda _: original, lambda each: learner.observe(each)[1], [batch], "The copy for the repair")
    return learner


def _unchecked_learner(model: Any, samples: Samples, last_step: str | None) -> Learner:
    learning = _learning(model)
    return learning.learner(learning.clone(model), samples.take([0]), last_step)


def _last_step(model: Any, samples: Samples) -> str:
    """What makes a model's lone score, as a campaign finds it."""
    with Subject(model, samples, threshold=0).examiner.examined() as examination:
        last_step = examination.engine.adapter.last_step
    if last_step not in ("linear", "sigmoid"):
        raise ValueError(
            "The model returns one score, and does not end in a linear layer or a sigmoid, so it is not known "
            "which class a score means."
        )
    return last_step


@dataclass(frozen=True)
class Replica:
    """A learner on a copy of a model, and the weights that the model had."""

    learner: Learner
    weights: list[Array]

    @classmethod
    def of(cls, model: Any, samples: Samples) -> "Replica":
        learner = new_learner(model, samples)
        return cls(learner, learner.weights())

    def twin(self, model: Any, samples: Samples) -> "Replica":
        """Another of the same model. It is made as this one was, and so needs no check of its own."""
        return Replica(_unchecked_learner(model, samples, self.learner.last_step), self.weights)


def weight_digests(weights: list[Array]) -> list[str]:
    """One for each."""
    return [arrays_digest([("", each)]) for each in weights]


def _learning(model: Any) -> Learning:
    learning = backend_of(model).learning()
    if learning is None:
        raise ValueError("This model's back end cannot train, so it cannot be repaired.")
    return learning


@travels
@dataclass(frozen=True)
class KnownAnswer:
    """The model's scores on made-up inputs. A client that builds its own model must get the same from it."""

    inputs: list[Array]
    keys: list[str]
    scores: Array

    @classmethod
    def of(cls, learner: Learner, like: Batch) -> "KnownAnswer | None":
        """On inputs of the shapes and types of `like`. None for a model that does not take such inputs."""
        rng = np.random.default_rng(0)
        # From 0 up to 2, so that whole numbers are valid as tokens and masks.
        inputs = [rng.uniform(0, 2, array.shape).astype(array.dtype) for array in like.arrays]
        try:
            _, scores = learner.observe(Batch(tuple(inputs), like.keys))
        except Exception:
            return None
        return cls(inputs, list(like.keys or ()), scores.astype(float))

    def confirm(self, learner: Learner) -> None:
        """Raise unless this learner gives the same scores, as far as another machine can."""
        _, scores = learner.observe(Batch(tuple(self.inputs), tuple(self.keys) or None))
        tolerance = _ACROSS_MACHINES * np.abs(np.nan_to_num(self.scores, posinf=0, neginf=0)).max()
        same_shape = scores.shape == self.scores.shape
        if not (same_shape and np.allclose(scores, self.scores, rtol=0, atol=tolerance, equal_nan=True)):
            raise ValueError(
                "With the same weights, its model gives other scores than the federation's. "
                "Its loader must build the same architecture."
            )
