"""A bound as a layer of Keras's own classes, so that a hardened model loads without this package."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
from keras import ops

from ..attributes import override
from ..bounds import BOUND, MONITOR, Bound

# The names of the functions in such layers.
_FUNCTIONS = {BOUND: "value_bound", MONITOR: "value_monitor"}
_KINDS = {function: kind for kind, function in _FUNCTIONS.items()}


def bound_layer(bound: Bound, name: str, like: Any) -> Any:
    """For tensors of this one's rank and type. An Activation passes masks on, and saves its function."""
    values = keras.Input([None] * (len(like.shape) - 1), dtype=like.dtype)
    kept = ops.logical_and(ops.greater(values, bound.low), ops.less(values, bound.high))
    if bound.axis is not None:
        outside = ops.sum(ops.cast(ops.logical_not(kept), "int32"), bound.axis, keepdims=True)
        kept = ops.logical_or(kept, ops.greater(outside, bound.most))
    function = keras.Model(values, ops.where(kept, values, bound.fill), name=_FUNCTIONS[bound.kind])
    return keras.layers.Activation(function, name=name, dtype=like.dtype)


def bound_kind(layer: Any) -> str | None:
    """BOUND or MONITOR, or None for any other layer."""
    if type(layer) is not keras.layers.Activation or not isinstance(layer.activation, keras.Model):
        return None
    return _KINDS.get(layer.activation.name)


def counted_axis(layer: Any) -> int | None:
    """The `axis` of a bound."""
    sums = [each for each in layer.activation.operations if type(each).__name__ == "Sum"]
    return int(keras.tree.flatten(sums[0].axis)[0]) if sums else None


@contextmanager
def unmonitored(layers: Iterable[Any]) -> Iterator[None]:
    with ExitStack() as undo:
        for layer in layers:
            if bound_kind(layer) == MONITOR:
                override(undo, layer, "activation", ops.copy)
        yield
