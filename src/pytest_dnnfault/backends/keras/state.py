"""Puts back what a forward pass stores in a model."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ..graph import Tensor
from .layers import all_layers, has_own_code


class State:
    """What a pass may change: the attributes of layers with the user's code, and some variables.

    These are the untrained variables of such layers, the states of stateful RNNs, and `written`.
    A model of ordinary Keras layers has none of them, so preserving it costs nothing.
    """

    def __init__(self, model: Any, written: Iterable[Any] = ()) -> None:
        layers = all_layers(model)
        self._layers = [layer for layer in layers if has_own_code(layer)]
        stateful = [layer for layer in layers if getattr(layer, "stateful", False)]
        variables = list(written)
        for layer in [*self._layers, *stateful]:
            variables += [each.value for each in getattr(layer, "non_trainable_variables", ())]
            variables += _untracked_variables(layer)
        self._variables = list({id(each): each for each in variables}.values())

    def __bool__(self) -> bool:
        return bool(self._layers or self._variables)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """After the block, all is as before it."""
        with ExitStack() as undo:
            for layer in self._layers:
                # What a layer makes on its first call must stay.
                if getattr(layer, "built", True):
                    _keep_attributes(undo, layer)
            keep_variables(undo, self._variables)
            yield

    def preserving(self, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """The function, with each call preserved."""
        if not self:
            return function
        return self.preserved()(function)


def _untracked_variables(layer: Any) -> list[Any]:
    """Keras does not list a stateful RNN's states, nor TensorFlow's own variables."""
    states = keras.tree.flatten(layer.states) if isinstance(layer, keras.layers.RNN) else []
    found = [state.value for state in states if state is not None]
    return found + [each for each in vars(layer).values() if isinstance(each, tf.Variable)]


def keep_variables(undo: ExitStack, variables: Iterable[Any]) -> None:
    """Reading shares the variable's memory until one of the two is written, so nothing is copied."""
    for variable in variables:
        undo.callback(variable.assign, variable.read_value(), read_value=False)


def _keep_attributes(undo: ExitStack, layer: Any) -> None:
    attributes = vars(layer)
    undo.callback(_refill, attributes, dict(attributes))
    for value in attributes.values():
        if isinstance(value, np.ndarray) and value.flags.writeable:
            undo.callback(np.copyto, value, value.copy())
        elif isinstance(value, dict):
            undo.callback(_refill, value, dict(value))
        elif isinstance(value, list):
            undo.callback(list.__setitem__, value, slice(None), list(value))


def _refill(mapping: Any, content: dict[Any, Any]) -> None:
    for key in mapping.keys() - content.keys():
        del mapping[key]
    for key, value in content.items():
        if key not in mapping or mapping[key] is not value:
            mapping[key] = value


def all_variables(model: Any) -> list[Any]:
    """The TensorFlow variables behind the model's weights, seeds and states."""
    return [variable.value for variable in model.variables]


def derives_statistics(layer: Any) -> bool:
    """Whether this is a Normalization layer that computes with up-to-date copies of its variables.

    It reads the variables only in `finalize_state`, which must follow every write to them.
    """
    if not isinstance(layer, keras.layers.Normalization) or not layer.weights:
        return False
    copies = [layer.mean, layer.variance]
    variables = [layer.adapt_mean, layer.adapt_variance]
    return all(
        np.array_equal(np.ravel(held), np.ravel(tf.cast(variable.value, held.dtype)))
        for held, variable in zip(copies, variables, strict=True)
    )
