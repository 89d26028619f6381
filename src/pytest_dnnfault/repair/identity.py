"""A digest of all that a repair's result depends on, so that tests can share one repair."""

import secrets
from collections.abc import Iterable
from dataclasses import fields
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import xxhash

from ..backends.learning import Training
from ..columns import Array
from ..data.samples import Samples
from .copying import new_learner, scores_of
from .observation import BATCH_SIZE, labels_of

# Enough for batch norm to train on.
_TRIAL_STEP_SAMPLES = 8

# Unlike an id, such a name is never given to a later object, or in another process.
_function_names: WeakKeyDictionary[object, str] = WeakKeyDictionary()
_PROCESS = secrets.token_hex()


class Digest:
    """Takes in the parts of a federation, one after the other."""

    def __init__(self) -> None:
        self._state = xxhash.xxh3_128()

    def __str__(self) -> str:
        return self._state.hexdigest()

    def add_values(self, *values: object) -> None:
        """Plain values, whose repr tells all about them."""
        self._state.update(repr(values).encode())

    def add_remote(self, *values: object) -> None:
        """Something that cannot be read from here. It counts as fixed while this process lives."""
        self.add_values(_PROCESS, *values)

    def add_samples(self, samples: Samples) -> None:
        for batch in samples.batches(BATCH_SIZE):
            self.add_values(batch.keys)
            self._add_arrays(batch.arrays)
        self._add_arrays([labels_of(samples)])

    def add_training(self, training: Training) -> None:
        for field in fields(training):
            value = getattr(training, field.name)
            if callable(value):
                value = _function_names.setdefault(value, secrets.token_hex())
            self.add_values(field.name, value)

    def add_model(self, model: Any, samples: Samples, training: Training) -> None:
        """Its weights, its scores, and what one step of training makes of it.

        The step shows what the scores do not, such as frozen layers and rates of dropout.
        """
        rows = np.arange(min(len(samples), _TRIAL_STEP_SAMPLES))
        few = samples.take(rows)
        learner = new_learner(model, samples)
        self.add_values(list(learner.weights()), sorted(learner.trainable()))
        self._add_arrays(learner.weights().values())
        for batch in samples.batches(BATCH_SIZE):
            self._add_arrays([scores_of(model, batch)])
        learner.train([(few, labels_of(samples)[rows])], training, offsets=None, seed=0)
        self._add_arrays(learner.weights().values())

    def _add_arrays(self, arrays: Iterable[Array]) -> None:
        for array in arrays:
            self.add_values(array.dtype.str, array.shape)
            self._state.update(array.tobytes())
