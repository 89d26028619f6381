"""Trains and inspects a Keras model."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ...columns import Array
from ...data.samples import Batch
from ..graph import Tensor
from ..learning import (
    FROZEN,
    SMALLEST_PROBABILITY,
    TRACKED,
    TRAINED,
    DenseHead,
    Filler,
    LayerCall,
    Lesson,
    Training,
    are_probabilities,
    class_scores,
    find_head,
)
from ..norms import Anchor, Moments, Norm
from ..outputs import pick_output
from .arrays import to_numpy
from .cloning import clone as clone
from .hooks import Place, watching
from .layers import call_model, model_inputs, named_layers
from .norms import Anchoring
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

    def __init__(self, model: Any, probe: Batch, last_step: str | None = None) -> None:
        self.model = model
        self.last_step = last_step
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
        self._gives_probabilities = last_step == "sigmoid" if last_step else are_probabilities(own)
        self._variables = [variable for variable in model.weights if "float" in variable.dtype]
        self._batch_norms = [
            each for each in self._layers if isinstance(each, keras.layers.BatchNormalization)
        ]
        self._forget_traces()

    def _rerun(self, probe: Batch, layer: Any, filler: Filler) -> Array:
        def fill(place: Place, tensor: Tensor, inputs: list[Tensor]) -> Tensor:
            if place.layer != id(layer):
                return tensor
            return tf.cast(filler(tensor.shape), tensor.dtype)

        with watching(self.model, [layer], fill):
            return class_scores(scores(self.model, probe), self.last_step)

    def _forget_traces(self) -> None:
        self._observe = tf.function(self._features_and_scores, autograph=False, reduce_retracing=True)
        self._steps: dict[tuple[Training, bool], _Step] = {}
        self._measures: dict[tuple[bool, ...], Callable[[Any], None]] = {}
        self._anchoring = Anchoring(self._moving_norms())

    def weights(self) -> list[Array]:
        return [variable.numpy() for variable in self._variables]

    def roles(self) -> list[str]:
        frozen = {
            id(each)
            for layer in self._layers
            if not layer.trainable
            for each in layer._non_trainable_variables
        }
        return [
            TRAINED if variable.trainable else FROZEN if id(variable) in frozen else TRACKED
            for variable in self._variables
        ]

    def adopt(self, roles: Sequence[str]) -> None:
        if list(roles) == self.roles():
            return
        # A layer's flag sets those of all that it holds, so the outer ones come first.
        self.model.trainable = True
        by_variable = dict(zip(map(id, self._variables), roles, strict=True))
        for norm in self._batch_norms:
            norm.trainable = by_variable[id(norm.moving_mean)] != FROZEN
        for variable, role in zip(self._variables, roles, strict=True):
            variable.trainable = role == TRAINED
        self._forget_traces()

    def norms(self) -> list[Norm]:
        positions = {id(variable): position for position, variable in enumerate(self._variables)}
        return [
            Norm(positions[id(layer.moving_mean)], positions[id(layer.moving_variance)], layer.epsilon)
            for layer in self._moving_norms()
        ]

    def _moving_norms(self) -> list[Any]:
        return list({id(norm): norm for norm in self._batch_norms if norm.trainable and norm.built}.values())

    def load(self, weights: Iterable[Array]) -> None:
        # These compute with constants that they derive from their weights, and traces hold those too.
        adapted = [each for each in self._layers if isinstance(each, keras.layers.Normalization)]
        earlier = [layer.get_weights() for layer in adapted]
        for variable, values in zip(self._variables, weights, strict=True):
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
        activations = ("linear", "softmax", "log_softmax", self.last_step)
        plain = self._dense_head and self._head.activation.__name__ in activations
        parts = [self._head.kernel, self._head.bias]
        if not (plain and all(isinstance(each, keras.Variable) and each.trainable for each in parts)):
            return None
        return DenseHead(self._head.kernel.numpy().T, self._head.bias.numpy())

    def set_head(self, head: DenseHead) -> None:
        self._head.kernel.assign(head.kernel.T)
        self._head.bias.assign(head.bias)

    def train(self, lesson: Lesson) -> list[Moments]:
        kind = (lesson.training, bool(lesson.anchors))
        if kind not in self._steps:
            self._steps[kind] = self._new_step(*kind)
        step = self._steps[kind]
        step.optimizer.set_weights(step.fresh_state)
        generators = (each for layer in self._layers for each in getattr(layer, "_seed_generators", ()))
        for number, generator in enumerate(generators):
            generator.state.assign([lesson.seed, number * _DRAWS_PER_GENERATOR])
        if lesson.anchors:
            self._anchoring.start(lesson.anchors)
        shift = tf.constant(0.0 if lesson.offsets is None else lesson.offsets, tf.float32)
        for batch, labels in lesson.batches:
            step.run(model_inputs(self.model, batch), tf.constant(labels), shift)
        return self._anchoring.moments if lesson.anchors else []

    def measure(self, batches: Iterable[Batch], anchors: Sequence[Anchor | None]) -> list[Moments]:
        anchored = tuple(anchor is not None for anchor in anchors)

        def run(inputs: Any) -> None:
            with self._anchoring.traced(also_in_inference=anchored):
                self.model(inputs, training=False)

        if anchored not in self._measures:
            self._measures[anchored] = tf.function(run, autograph=False, reduce_retracing=True)
        self._anchoring.start(anchors)
        for batch in batches:
            self._measures[anchored](model_inputs(self.model, batch))
        return self._anchoring.moments

    def _new_step(self, training: Training, is_anchored: bool) -> _Step:
        variables = self.model.trainable_variables
        optimizer = _optimizer(variables, training)
        optimizer.build(variables)
        loss = training.loss or _cross_entropy

        def run(inputs: Any, labels: Tensor, shift: Tensor) -> None:
            with self._anchoring.traced() if is_anchored else nullcontext(), tf.GradientTape() as tape:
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
        own = tf.reshape(own, [tf.shape(own)[0], -1])
        if self.last_step:
            other = 1 - own if self._gives_probabilities else tf.zeros_like(own)
            own = tf.concat([other, own], 1)
        if self._gives_probabilities:
            return tf.math.log(tf.maximum(own, SMALLEST_PROBABILITY))
        return own


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


def _optimizer(variables: list[Any], training: Training) -> Any:
    if callable(training.optimizer):
        return training.optimizer(variables, training.learning_rate)
    if training.optimizer == "adam":
        return keras.optimizers.Adam(training.learning_rate)
    return keras.optimizers.SGD(training.learning_rate, training.momentum)


def learner(model: Any, probe: Batch, last_step: str | None) -> KerasLearner:
    return KerasLearner(model, probe, last_step)
