"""Trains and inspects a Keras model."""

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ..graph import Tensor
from ..learning import Array, Training, are_probabilities
from ..outputs import pick_scores
from ..samples import Batch
from .arrays import to_numpy
from .hooks import Place, watching
from .layers import call_model, model_inputs, named_layers

_HEADS = (keras.layers.Dense, keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)


def clone(model: Any) -> Any:
    # Safe mode guards against code in files. This model is already in memory.
    with keras.src.saving.serialization_lib.SafeModeScope(False):
        custom = {type(layer).__name__: type(layer) for layer in model._flatten_layers()}
        with keras.saving.custom_object_scope(custom):
            twin = keras.models.clone_model(model)
    if not twin.built and (config := model.get_build_config()):
        twin.build_from_config(config)
    twin.set_weights(model.get_weights())
    return twin


class KerasLearner:
    def __init__(self, model: Any, probe: Batch) -> None:
        self.model = model
        self._layers = list(named_layers(model).values())
        heads, called = {id(layer): layer for layer in self._layers if isinstance(layer, _HEADS)}, []

        def note(place: Place, tensor: Tensor, inputs: list[Tensor]) -> Tensor:
            called.extend([(heads[place.layer], tensor)] if place.layer in heads else [])
            return tensor

        with watching(model, heads.values(), note):
            scores = to_numpy(call_model(model, probe))
        if not called:
            raise ValueError(
                "The model has no dense or convolution layer whose input could serve as features."
            )
        self._head, logits = called[-1]
        self._softmaxed = are_probabilities(scores.reshape(len(probe), -1))
        self._dense_head = isinstance(self._head, keras.layers.Dense) and logits.shape == scores.shape
        floats = (variable for variable in model.weights if "float" in variable.dtype)
        self._variables = {f"{number}:{variable.path}": variable for number, variable in enumerate(floats)}
        self._observe = tf.function(self._features_and_scores, autograph=False, reduce_retracing=True)
        self._steps: dict[tuple[Training, bool], tuple[Any, Any, list[Array]]] = {}

    def weights(self) -> dict[str, Array]:
        return {name: variable.numpy() for name, variable in self._variables.items()}

    def trainable(self) -> set[str]:
        return {name for name, variable in self._variables.items() if variable.trainable}

    def load(self, weights: Iterable[Array]) -> None:
        for variable, values in zip(self._variables.values(), weights, strict=True):
            variable.assign(values)

    def _features_and_scores(self, inputs: Any) -> tuple[Tensor, Tensor]:
        seen = []

        def note(place: Place, tensor: Tensor, given: list[Tensor]) -> Tensor:
            seen.extend(given[:1])
            return tensor

        with watching(self.model, [self._head], note):
            return pick_scores(self.model(inputs, training=False)), seen[-1]

    def observe(self, batch: Batch) -> tuple[Array, Array]:
        scores, features = self._observe(model_inputs(self.model, batch))
        return to_numpy(features).reshape(len(batch), -1), to_numpy(scores).reshape(len(batch), -1)

    def head(self) -> tuple[Array, Array] | None:
        plain = self._dense_head and self._head.activation.__name__ in ("linear", "softmax", "log_softmax")
        if not (plain and self._head.use_bias and self._head.trainable):
            return None
        return self._head.kernel.numpy().T, self._head.bias.numpy()

    def set_head(self, kernel: Array, bias: Array) -> None:
        self._head.kernel.assign(kernel.T)
        self._head.bias.assign(bias)

    def train(
        self, batches: Iterable[tuple[Batch, Array]], training: Training, offsets: Array | None, seed: int
    ) -> None:
        # Tracing takes longer than a round, so the step is kept and its optimiser is reset.
        key = training, offsets is not None
        if key not in self._steps:
            self._steps[key] = self._new_step(*key)
        step, optimizer, fresh = self._steps[key]
        optimizer.set_weights(fresh)
        generators = (each for layer in self._layers for each in getattr(layer, "_seed_generators", ()))
        for number, generator in enumerate(generators):
            generator.state.assign([seed % 2**31, number << 16])
        shift = tf.constant(0.0 if offsets is None else offsets, tf.float32)
        for batch, labels in batches:
            step(model_inputs(self.model, batch), tf.constant(labels), shift)

    def _new_step(self, training: Training, keep_statistics: bool) -> tuple[Any, Any, list[Array]]:
        variables = self.model.trainable_variables
        optimizer = _optimizer(variables, training)
        optimizer.build(variables)
        loss = training.loss or (lambda logits, y: tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits))
        norms = [each for each in self._layers if isinstance(each, keras.layers.BatchNormalization)]
        frozen = [norm for norm in norms if keep_statistics and norm.trainable]

        def step(inputs: Any, labels: Tensor, shift: Tensor) -> None:
            # Batch norm uses its stored statistics when it reads itself as not trainable.
            for norm in frozen:
                vars(norm)["_trainable"] = False
            try:
                with tf.GradientTape() as tape:
                    scores = tf.cast(pick_scores(self.model(inputs, training=True)), tf.float32)
                    logits = tf.math.log(tf.maximum(scores, 1e-30)) if self._softmaxed else scores
                    total = tf.reduce_mean(loss(logits + shift, labels)) + sum(self.model.losses)
            finally:
                for norm in frozen:
                    vars(norm)["_trainable"] = True
            optimizer.apply(tape.gradient(total, variables, unconnected_gradients="zero"), variables)

        fresh = [np.array(variable.numpy()) for variable in optimizer.variables]
        return tf.function(step, autograph=False, reduce_retracing=True), optimizer, fresh


def _optimizer(variables: list[Any], training: Training) -> Any:
    if callable(training.optimizer):
        return training.optimizer(variables, training.learning_rate)
    if training.optimizer == "adam":
        return keras.optimizers.Adam(training.learning_rate)
    return keras.optimizers.SGD(training.learning_rate, training.momentum)


learner = KerasLearner
