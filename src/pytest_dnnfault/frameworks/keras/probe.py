"""Records the data that a Keras script trains and evaluates on.

Keras runs its loops as compiled graphs, so the features come from one pass of the final model.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ..learning import Array
from ..recording import Entry, Pass, Recording
from ..samples import read_samples
from .learning import KerasLearner

_BATCH = 512


class KerasProbe:
    def __init__(self, recording: Recording) -> None:
        self._recording, self._inside = recording, False
        self._learner: KerasLearner | None = None

    def watched(self, site: int, function: Any) -> Callable[..., Any] | None:
        if self._inside or not tf.executing_eagerly():
            return None
        name, owner = getattr(function, "__name__", ""), getattr(function, "__self__", None)
        if isinstance(owner, keras.Model) and name in ("fit", "evaluate", "predict", "train_on_batch"):
            return partial(self._method, site, function)
        if isinstance(function, keras.Model):
            return partial(self._model, site, function)
        if isinstance(function, keras.losses.Loss) or name.endswith("categorical_crossentropy"):
            return partial(self._loss, function)
        if isinstance(function, type) and issubclass(function, keras.Model):
            return partial(self._built, function)
        return (
            partial(self._step, site, function)
            if isinstance(function, tf.types.experimental.PolymorphicFunction)
            else None
        )

    def _run(self, function: Any, args: Any, kwargs: Any) -> Any:
        self._inside = True
        try:
            return function(*args, **kwargs)
        finally:
            self._inside = False

    def _built(self, kind: type, *args: Any, **kwargs: Any) -> Any:
        self._recording.model = self._run(kind, args, kwargs)
        return self._recording.model

    def _method(self, site: int, method: Any, *args: Any, **kwargs: Any) -> Any:
        recording, name, result = self._recording, method.__name__, self._run(method, args, kwargs)
        recording.model, given = method.__self__, inspect.signature(method).bind(*args, **kwargs).arguments
        x, y, held_out = given.get("x"), given.get("y"), given.get("validation_data")
        if held_out is None and (share := given.get("validation_split")):
            cut = int(len(given["y"]) * (1 - share))
            held_out = keras.tree.map_structure(lambda a: a[cut:], (x, y))
            x, y = keras.tree.map_structure(lambda a: a[:cut], (x, y))
        self._add(site, name in ("fit", "train_on_batch"), x, y, whole=name != "train_on_batch")
        if held_out is not None:
            x, y = held_out[:2] if isinstance(held_out, tuple | list) else (held_out, None)
            self._add(site, False, x, y, whole=True)
        if name == "fit":
            recording.loss = result.history["loss"][-1]
        elif name == "train_on_batch" or (name == "evaluate" and recording.training is None):
            recording.loss = result["loss"] if isinstance(result, dict) else keras.tree.flatten(result)[0]
        return result

    def _model(self, site: int, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(keras.tree.flatten(inputs)[0], keras.KerasTensor):
            self._recording.model = model
            self._add(site, bool(kwargs.get("training")), inputs, None)
        return self._run(model, (inputs, *args), kwargs)

    def _loss(self, function: Any, labels: Any, *args: Any, **kwargs: Any) -> Any:
        self._recording.offer_labels(labels)
        loss = function(labels, *args, **kwargs)
        if (
            self._recording.training is None
            or (self._recording.latest or [None])[0] is self._recording.training
        ):
            self._recording.loss = loss
        return loss

    def _step(self, site: int, function: Any, *args: Any, **kwargs: Any) -> Any:
        """A compiled step on (inputs, labels). It trains if it moves the model's weights."""
        model, data = self._recording.model, [each for each in args if hasattr(each, "shape")]
        if model is None or len(data) != 2:
            return self._run(function, args, kwargs)
        before = model.trainable_weights[-1].numpy() if model.built else None
        result = self._run(function, args, kwargs)
        trains = before is None or not np.array_equal(before, model.trainable_weights[-1].numpy())
        self._add(site, trains, *data)
        if trains and getattr(result, "shape", None) == ():
            self._recording.loss = result
        return result

    def _add(self, site: int, training: bool, inputs: Any, labels: Any, whole: bool = False) -> None:
        shape = getattr(keras.tree.flatten(inputs)[0], "shape", (1,))
        self._recording.add(site, training, Entry(inputs, shape[0], labels), id(inputs), whole)

    def results(self, recorded: Pass) -> tuple[Array, Array, list[Any]]:
        model, labels = self._recording.model, []
        parts: list[tuple[Array, Array]] = []
        for entry in recorded.entries.values():
            inputs = tuple(entry.payload) if isinstance(entry.payload, list) else entry.payload
            samples = read_samples(inputs, None, model)
            self._learner = self._learner or KerasLearner(model, samples.take([0]))
            parts += map(self._learner.observe, samples.batches(_BATCH))
            labels.append(samples.labels if entry.labels is None else entry.labels)
        features, scores = (np.concatenate(column) for column in zip(*parts, strict=True))
        return features, scores, labels

    def weights(self) -> dict[str, Array]:
        return {variable.path: variable.numpy() for variable in self._recording.model.weights}


probe = KerasProbe
