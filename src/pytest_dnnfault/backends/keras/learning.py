"""Trains and inspects a Keras model."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ...columns import Array
from ...data.samples import Batch
from ..attributes import override
from ..graph import Tensor
from ..learning import (
    SMALLEST_PROBABILITY,
    DenseHead,
    Filler,
    LayerCall,
    Training,
    are_probabilities,
    find_head,
)
from ..outputs import pick_output
from .arrays import to_numpy
from .cloning import clone as clone
from .hooks import Place, watching
from .layers import call_model, model_inputs, named_layers
from .state import State

_HEADS = (keras.layers.Dense, keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)
# A generator's state is a seed and a counter. Starting the counters this far apart keeps their draws apart.
_DRAWS_PER_GENERATOR = 2**16


def scores(model: Any, batch: Batch) -> Array:
    """The model's own answer in inference mode, with one row per sample. It leaves the model as it was."""
    with State(model).preserved():
        return to_numpy(call_model(model, batch)).reshape(len(batch), -1)


@dataclass(frozen=True)
class _Step:
    """A traced step of training. Tracing takes longer than a round, so it is kept and its optimizer is reset."""

    run: Callable[[Any, Tensor, Tensor], None]
    optimizer: Any
    fresh_state: list[Array]


class KerasLearner:
    """The `Learner` of a Keras model."""

    def __init__(self, model: Any, probe: Batch) -> None:
        self.model = model
        self._layers = list(named_layers(model).values())
        candidates = {id(layer): layer for layer in self._layers if isinstance(layer, _HEADS)}
        calls = []

        def note(place: Place, tensor: Tensor, inputs: list[Tensor]) -> Tensor:
            if place.layer in candidates:
                calls.append(LayerCall(candidates[place.layer], to_numpy(tensor)))
            return tensor

        with watching(model, candidates.values(), note):
            own = scores(model, probe)
        head = find_head(calls, own, partial(self._rerun, probe))
        self._head = head.layer
        self._dense_head = isinstance(head.layer, keras.layers.Dense) and head.output.shape == own.shape
        self._softmaxed = are_probabilities(own)
        floats = (variable for variable in model.weights if "float" in variable.dtype)
        self._variables = {f"{number}:{variable.path}": variable for number, variable in enumerate(floats)}
        self._forget_traces()

    def _rerun(self, probe: Batch, layer: Any, filler: Filler) -> Array:
        def fill(place: Place, tensor: Tensor, inputs: list[Tensor]) -> Tensor:
            if place.layer != id(layer):
                return tensor
            return tf.cast(filler(tensor.shape), tensor.dtype)

        with watching(self.model, [layer], fill):
            return scores(self.model, probe)

    def _forget_traces(self) -> None:
        self._observe = tf.function(self._features_and_scores, autograph=False, reduce_retracing=True)
        self._steps: dict[tuple[Training, bool], _Step] = {}

    def weights(self) -> dict[str, Array]:
        return {name: variable.numpy() for name, variable in self._variables.items()}

    def trainable(self) -> set[str]:
        return {name for name, variable in self._variables.items() if variable.trainable}

    def load(self, weights: Iterable[Array]) -> None:
        # These compute with constants that they derive from their weights, and traces hold those too.
        adapted = [each for each in self._layers if isinstance(each, keras.layers.Normalization)]
        earlier = [layer.get_weights() for layer in adapted]
        for variable, values in zip(self._variables.values(), weights, strict=True):
            variable.assign(values)
        for layer, own in zip(adapted, earlier, strict=True):
            if not all(map(np.array_equal, own, layer.get_weights())):
                layer.finalize_state()
                self._forget_traces()

    def _features_and_scores(self, inputs: Any) -> tuple[Tensor, Tensor]:
        features = []

        def note(place: Place, tensor: Tensor, given: list[Tensor]) -> Tensor:
            if place.layer == id(self._head):
                features.append(given[0])
            return tensor

        with watching(self.model, [self._head], note):
            own = pick_output(self.model(inputs, training=False))
        return features[-1], own

    def observe(self, batch: Batch) -> tuple[Array, Array]:
        features, own = self._observe(model_inputs(self.model, batch))
        return to_numpy(features).reshape(len(batch), -1), to_numpy(own).reshape(len(batch), -1)

    def head(self) -> DenseHead | None:
        plain = self._dense_head and self._head.activation.__name__ in ("linear", "softmax", "log_softmax")
        if not (plain and self._head.use_bias and self._head.trainable):
            return None
        return DenseHead(self._head.kernel.numpy().T, self._head.bias.numpy())

    def set_head(self, head: DenseHead) -> None:
        self._head.kernel.assign(head.kernel.T)
        self._head.bias.assign(head.bias)

    def train(
        self, batches: Iterable[tuple[Batch, Array]], training: Training, offsets: Array | None, seed: int
    ) -> None:
        keep_statistics = offsets is not None
        if (training, keep_statistics) not in self._steps:
            self._steps[training, keep_statistics] = self._new_step(training, keep_statistics)
        step = self._steps[training, keep_statistics]
        step.optimizer.set_weights(step.fresh_state)
        generators = (each for layer in self._layers for each in getattr(layer, "_seed_generators", ()))
        for number, generator in enumerate(generators):
            generator.state.assign([seed, number * _DRAWS_PER_GENERATOR])
        shift = tf.constant(0.0 if offsets is None else offsets, tf.float32)
        for batch, labels in batches:
            step.run(model_inputs(self.model, batch), tf.constant(labels), shift)

    def _new_step(self, training: Training, keep_statistics: bool) -> _Step:
        variables = self.model.trainable_variables
        optimizer = _optimizer(variables, training)
        optimizer.build(variables)
        loss = training.loss or _cross_entropy
        norms = [each for each in self._layers if isinstance(each, keras.layers.BatchNormalization)]
        kept = [norm for norm in norms if keep_statistics and norm.trainable]

        def run(inputs: Any, labels: Tensor, shift: Tensor) -> None:
            with _using_stored_statistics(kept), tf.GradientTape() as tape:
                logits = self._logits(inputs) + shift
                total = tf.reduce_mean(loss(logits, labels)) + sum(self.model.losses)
            # An auxiliary head has no gradient, and Keras warns of each None that it is given.
            gradients = [
                tf.zeros(variable.shape, variable.dtype) if gradient is None else gradient
                for variable, gradient in zip(variables, tape.gradient(total, variables), strict=True)
            ]
            optimizer.apply(gradients, variables)

        fresh_state = [np.array(variable.numpy()) for variable in optimizer.variables]
        return _Step(tf.function(run, autograph=False, reduce_retracing=True), optimizer, fresh_state)

    def _logits(self, inputs: Any) -> Tensor:
        own = tf.cast(pick_output(self.model(inputs, training=True)), tf.float32)
        if self._softmaxed:
            return tf.math.log(tf.maximum(own, SMALLEST_PROBABILITY))
        return own


@contextmanager
def _using_stored_statistics(norms: list[Any]) -> Iterator[None]:
    """Batch norm does so when it reads itself as not trainable. The public setter would freeze its scale too."""
    with ExitStack() as undo:
        for norm in norms:
            override(undo, norm, "_trainable", False)
        yield


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


def _optimizer(variables: list[Any], training: Training) -> Any:
    if callable(training.optimizer):
        return training.optimizer(variables, training.learning_rate)
    if training.optimizer == "adam":
        return keras.optimizers.Adam(training.learning_rate)
    return keras.optimizers.SGD(training.learning_rate, training.momentum)


def learner(model: Any, probe: Batch) -> KerasLearner:
    return KerasLearner(model, probe)
