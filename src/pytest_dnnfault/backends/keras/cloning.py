"""Copies a Keras model object by object.

Keras's own copies go through the model's configuration and weights. That loses whatever a layer derived or
was given later, such as an adapted mean, and fails on most subclassed models.
"""

import copy
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.ops.function import make_node_key
from keras.src.ops.node import Node
from keras.src.utils.tracking import Tracker

from ..closures import rebound
from .layers import all_layers, steps_of

_COPIED = (keras.Operation, keras.Variable, keras.random.SeedGenerator, keras.Metric, Tracker)
# What compile(), fit() and predict() leave on a model.
_UNCOMPILED = {
    "compiled": False,
    "_run_eagerly": False,
    **dict.fromkeys(["optimizer", "loss", "history", "_loss_tracker", "_eval_epoch_iterator"]),
    **dict.fromkeys(["_compile_config", "_compile_loss", "_compile_metrics", "_compiled_trainable_state"]),
    **dict.fromkeys(["train_function", "test_function", "predict_function"]),
}
# TensorFlow's records of an object's parts, for checkpoints.
_CHECKPOINT_PREFIX = "_self_"


def clone(model: Any) -> Any:
    """An equal model of the same class that shares no layer or variable with this one, and is not compiled.

    Args:
        model: A built Keras model of any kind.
    """
    return _Copier(model).copy_of(model)


class _Copier:
    def __init__(self, model: Any) -> None:
        self._parts = {id(each) for each in [*all_layers(model), *model.variables]}
        # Each original is kept with its copy, so that no other object can take its id.
        self._copies: dict[int, tuple[Any, Any]] = {}

    def copy_of(self, value: Any) -> Any:
        """The one copy of a value. What is no part of a model, such as a tensor or a class, is shared."""
        if id(value) not in self._copies:
            self._note(value, self._new_copy(value))
        return self._copies[id(value)][1]

    def _note(self, value: Any, twin: Any) -> Any:
        """A copy is noted before it is filled, since its parts may refer back to it."""
        return self._copies.setdefault(id(value), (value, twin))[1]

    def _new_copy(self, value: Any) -> Any:
        if isinstance(value, _COPIED):
            return self._object(value)
        if isinstance(value, tf.Variable):
            return tf.Variable(value.read_value(), trainable=value.trainable, name=value.name.split(":")[0])
        if isinstance(value, keras.KerasTensor):
            operation, call, output = value._keras_history
            return self.copy_of(operation._inbound_nodes[call]).outputs[output]
        if isinstance(value, Node):
            return self._node(value)
        if isinstance(value, list | dict | set):
            return self._container(value)
        if isinstance(value, tuple):
            items = [self.copy_of(each) for each in value]
            return value._make(items) if hasattr(value, "_make") else tuple(items)
        if isinstance(value, np.ndarray):
            return value.copy()
        return self._function(value)

    def _function(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return rebound(value, lambda each: id(each) in self._parts, self.copy_of)
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self.copy_of(value.__self__))
        if isinstance(value, partial):
            return partial(
                self.copy_of(value.func), *self.copy_of(value.args), **self.copy_of(value.keywords)
            )
        if isinstance(value, tf.types.experimental.PolymorphicFunction):
            return tf.function(self.copy_of(value.python_function), input_signature=value.input_signature)
        return value

    def _object(self, value: Any) -> Any:
        twin = self._note(value, object.__new__(type(value)))
        own = vars(twin)
        if isinstance(value, keras.Operation):
            # Copying a call adds it here. Calls in other models are left behind.
            own.update(_inbound_nodes=[], _outbound_nodes=[])
        if isinstance(value, keras.Model):
            own.update({name: blank for name, blank in _UNCOMPILED.items() if name in vars(value)})
        if isinstance(value, keras.Function):
            # In running order, so that no copy waits for a long chain of others.
            steps = [self.copy_of(step) for step in steps_of(value)]
            own["_nodes"] = set(map(_node_key, steps))
        for name, attribute in list(vars(value).items()):
            if name not in own and not name.startswith(_CHECKPOINT_PREFIX):
                own[name] = self.copy_of(attribute)
        if isinstance(value, Tracker):
            twin.stored_ids = {
                store: {id(self.copy_of(each)) for each in items}
                for store, (_, items) in value.config.items()
            }
        if isinstance(value, keras.Layer):
            _track_for_checkpoints(value, twin)
        return twin

    def _node(self, node: Any) -> Any:
        operation = self.copy_of(node.operation)
        # An input layer holds its own output, so copying the layer may have copied this call.
        if id(node) in self._copies:
            return self.copy_of(node)
        args = self.copy_of(node.arguments.args)
        kwargs = self.copy_of(node.arguments.kwargs)
        outputs = [copy.copy(tensor) for tensor in node.outputs]
        for tensor in outputs:
            vars(tensor).pop("_keras_history", None)
            vars(tensor).pop("_keras_mask", None)
        return Node(operation, args, kwargs, outputs)

    def _container(self, value: Any) -> Any:
        """Keras's and Python's own containers keep their class. Any other becomes a plain one."""
        tracked = hasattr(value, "tracker")
        if tracked or type(value).__module__ in ("builtins", "collections"):
            twin = type(value)()
        else:
            twin = next(kind() for kind in (list, dict, set) if isinstance(value, kind))
        self._note(value, twin)
        if isinstance(value, dict):
            twin.update({key: self.copy_of(each) for key, each in value.items()})
        elif isinstance(value, list):
            twin.extend([self.copy_of(each) for each in value])
        else:
            twin.update(value)
        if hasattr(value, "default_factory"):
            twin.default_factory = value.default_factory
        if tracked:
            twin.tracker = self.copy_of(value.tracker)
        return twin


def _node_key(node: Any) -> Any:
    """How a model lists one of its calls."""
    return make_node_key(node.operation, node.operation._inbound_nodes.index(node))


def _track_for_checkpoints(layer: Any, twin: Any) -> None:
    own = vars(twin)
    own["_tracked"] = [name for name in own["_tracked"] if own.get(name) is not None]
    for name in vars(layer).get("_self_unconditional_dependency_names", ()):
        if isinstance(own.get(name), tf.__internal__.tracking.Trackable):
            twin._track_trackable(own[name], name)
