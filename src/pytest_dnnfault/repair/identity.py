"""Digests of all that a repair's result depends on, so that tests can share one repair."""

import secrets
from collections.abc import Iterable
from dataclasses import fields
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from ..backends.learning import Lesson, Training
from ..columns import Array
from ..data.samples import Samples
from ..digests import arrays_digest, digest
from ..tasks.code_digest import code_digest
from .copying import new_learner, scores_of
from .observation import BATCH_SIZE, labels_of

# Enough for batch norm to train on.
_STEP_SAMPLES = 8

# Unlike an id, such a name is never given to a later object, or in another process.
_function_names: WeakKeyDictionary[object, str] = WeakKeyDictionary()


def samples_digest(samples: Samples) -> str:
    """Of the inputs and the labels."""
    inputs = [(batch.keys, _in_order(batch.arrays)) for batch in samples.batches(BATCH_SIZE)]
    return digest(inputs, _in_order([labels_of(samples)]))


def training_digest(training: Training) -> str:
    """Of every field. A function whose code cannot be read whole counts as the object that it is."""
    values = {}
    for field in fields(training):
        value = getattr(training, field.name)
        if callable(value):
            value = code_digest(value) or _function_names.setdefault(value, secrets.token_hex())
        values[field.name] = value
    return digest(values)


def model_digest(model: Any, samples: Samples, training: Training) -> str:
    """Of its weights, its scores, and what one step of training makes of it.

    The step shows what the scores do not, such as frozen layers and rates of dropout.
    """
    learner = new_learner(model, samples)
    weights = _in_order(learner.weights())
    scores = _in_order(scores_of(model, batch) for batch in samples.batches(BATCH_SIZE))
    rows = np.arange(min(len(samples), _STEP_SAMPLES))
    learner.train(Lesson([(samples.take(rows), labels_of(samples)[rows])], training, seed=0))
    return digest(learner.roles(), weights, scores, _in_order(learner.weights()))


def _in_order(arrays: Iterable[Array]) -> str:
    """The digest of arrays that have no names."""
    return arrays_digest(("", array) for array in arrays)
