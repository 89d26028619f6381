"""Watches the calls of a Keras model's layers, and lets a function replace their outputs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ...sites import Site
from ..graph import Tensor
from ..interface import Tamper


class Place(NamedTuple):
    """One output of the nth call of a layer, by its id. The model's own id stands for its inputs."""

    layer: int
    call: int
    output: int


# Given a place, its tensor, and the tensors that the layer was called with.
Visitor = Callable[[Place, Tensor, list[Tensor]], Tensor]


@contextmanager
def watching(model: Any, layers: Iterable[Any], visit: Visitor) -> Iterator[None]:
    calls: Counter[int] = Counter()

    def visited(layer: Any, result: Any, given: Any) -> Any:
        call, inputs = calls[id(layer)], keras.tree.flatten(given)
        calls[id(layer)] += 1
        own = keras.tree.flatten(result)
        new = [
            visit(Place(id(layer), call, n), x, inputs) if tf.is_tensor(x) else x for n, x in enumerate(own)
        ]
        unchanged = all(a is b for a, b in zip(own, new, strict=True))
        return result if unchanged else keras.tree.pack_sequence_as(result, new)

    def wrapped(layer: Any, method: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            if layer is not model:
                return visited(layer, method(*args, **kwargs), (args, kwargs))
            calls.clear()
            inputs = keras.tree.map_structure(
                lambda x: tf.constant(x) if isinstance(x, np.ndarray) else x, args[0]
            )
            return method(visited(model, inputs, ()), *args[1:], **kwargs)

        return run

    with ExitStack() as undo:
        for layer in [model, *layers]:
            name = (
                "quantized_call"
                if layer is not model and getattr(layer, "quantization_mode", None)
                else "call"
            )
            _override(undo, layer, name, wrapped(layer, getattr(layer, name)))
        # predict() and evaluate() keep traced graphs, which would miss the hooks or outlive them.
        for name, value in (("predict_function", None), ("test_function", None), ("_run_eagerly", True)):
            _override(undo, model, name, value)
        yield


def _override(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute for a while, past Keras's tracking."""
    attributes = vars(owner)
    if name in attributes:
        undo.callback(attributes.__setitem__, name, attributes[name])
    else:
        undo.callback(attributes.pop, name, None)
    attributes[name] = value


@contextmanager
def tampering(
    model: Any, layers: Iterable[Any], tampers: Mapping[Place, tuple[Site, Tamper]]
) -> Iterator[None]:
    active = dict(tampers)

    def visit(place: Place, tensor: Tensor, inputs: list[Tensor]) -> Tensor:
        if place not in active:
            return tensor

        def edited(values: NDArray[Any]) -> NDArray[Any]:
            values = np.array(values, order="C")
            # A tf.function that was traced meanwhile keeps this step, but not the fault.
            if place in active:
                active[place][1](values.reshape(len(values), -1))
            return values

        stored = tf.cast(tensor, active[place][0].dtype)
        if tf.executing_eagerly():
            faulty = tf.constant(edited(stored.numpy()))
        else:
            faulty = tf.ensure_shape(tf.numpy_function(edited, [stored], stored.dtype), stored.shape)
        if (mask := getattr(tensor, "_keras_mask", None)) is not None:
            faulty._keras_mask = mask
        return faulty

    watched = {place.layer for place in tampers}
    try:
        with watching(model, [layer for layer in layers if id(layer) in watched], visit):
            yield
    finally:
        active.clear()
