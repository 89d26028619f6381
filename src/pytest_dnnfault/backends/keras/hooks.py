"""Watches the calls of a Keras model's layers, and lets a function replace their outputs."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from ...columns import Array
from ...faults.sites import Site
from ..attributes import override
from ..graph import Tensor
from ..protocol import Tamper
from .functions import untraced


class Place(NamedTuple):
    """One output of the nth call of a layer, by its id. The model's own id stands for its inputs."""

    layer: int
    call: int
    output: int


# The call number of a layer that the user calls directly, and not through the model.
DIRECT = -1

# Given a place, its tensor, and the tensors that the layer was called with.
Visitor = Callable[[Place, Tensor, list[Tensor]], Tensor]


class Hook:
    """Stands in for a layer's method."""

    def __init__(self, wrapper: Callable[..., Any], layer: Any, method: Callable[..., Any]) -> None:
        self._wrapper = wrapper
        self._layer = layer
        self.method = method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._layer, self.method, *args, **kwargs)


@contextmanager
def wrapping(layers: Iterable[Any], wrapper: Callable[..., Any]) -> Iterator[None]:
    """Let `wrapper(layer, method, *args, **kwargs)` stand in for the layers' calls."""
    with ExitStack() as undo:
        for layer in layers:
            name = "call"
            if getattr(layer, "quantization_mode", None) and not isinstance(layer, keras.Model):
                name = "quantized_call"
            override(undo, layer, name, Hook(wrapper, layer, getattr(layer, name)))
        yield


@contextmanager
def uncompiled(models: Iterable[Any]) -> Iterator[None]:
    """Set aside all traced graphs, which would miss a fault or outlive it."""
    with untraced(), ExitStack() as undo:
        for model in models:
            override(undo, model, "predict_function", None)
            override(undo, model, "test_function", None)
            override(undo, model, "_run_eagerly", True)
        yield


@contextmanager
def watching(model: Any, layers: Iterable[Any], visit: Visitor) -> Iterator[None]:
    """Pass the model's inputs and the layers' outputs through `visit`."""
    calls: Counter[int] = Counter()
    in_model = False

    def visited(layer: Any, result: Any, given: Any) -> Any:
        call = calls[id(layer)] if in_model else DIRECT
        calls[id(layer)] += 1
        inputs = keras.tree.flatten(given)
        own = keras.tree.flatten(result)
        new = list(own)
        for output, tensor in enumerate(own):
            if tf.is_tensor(tensor):
                new[output] = visit(Place(id(layer), call, output), tensor, inputs)
        if all(before is after for before, after in zip(own, new, strict=True)):
            return result
        return keras.tree.pack_sequence_as(result, new)

    def call_layer(layer: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        return visited(layer, method(*args, **kwargs), (args, kwargs))

    def call_model(_: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal in_model
        if not args:
            first = next(iter(model._call_signature.parameters))
            args = (kwargs.pop(first),)
        calls.clear()
        in_model = True
        try:
            inputs = keras.tree.map_structure(_as_tensor, args[0])
            return method(visited(model, inputs, ()), *args[1:], **kwargs)
        finally:
            in_model = False

    with uncompiled([model]), wrapping(layers, call_layer), wrapping([model], call_model):
        yield


def _as_tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return tf.constant(value)
    return value


@contextmanager
def tampering(
    model: Any, layers: Iterable[Any], tampers: Mapping[Place, tuple[Site, Tamper]]
) -> Iterator[None]:
    """Let each tamper edit the output at its place. `layers` are those that the places lie in."""
    active = dict(tampers)

    def visit(place: Place, tensor: Tensor, inputs: list[Tensor]) -> Tensor:
        if place.call == DIRECT:
            place = _only_call(place, active)
        if place not in active:
            return tensor
        site, tamper = active[place]

        def edited(values: Array) -> Array:
            values = np.array(values, order="C")
            # A graph that was traced meanwhile keeps this step, but not the fault.
            if place in active:
                tamper(_rows(site, values))
            return values

        stored = tf.cast(tensor, site.dtype)
        if tf.executing_eagerly():
            faulty = tf.constant(edited(stored.numpy()))
        else:
            faulty = tf.ensure_shape(tf.numpy_function(edited, [stored], stored.dtype), stored.shape)
        mask = getattr(tensor, "_keras_mask", None)
        if mask is not None:
            faulty._keras_mask = mask
        return faulty

    try:
        with watching(model, layers, visit):
            yield
    finally:
        active.clear()


def _only_call(place: Place, tampers: Mapping[Place, tuple[Site, Tamper]]) -> Place:
    """The place that a direct call of a layer stands for."""
    for other, (site, _) in tampers.items():
        if other.layer == place.layer and "#" in site.name:
            raise ValueError(
                f"{site.name!r} is one of several calls of its layer, so a call from outside the model "
                "cannot be matched to it. Call the whole model."
            )
    return place._replace(call=0)


def _rows(site: Site, values: Array) -> Array:
    """A view with one row per sample."""
    usual_rank = values.ndim == len(site.shape) + 1
    # Keras adds or drops a last axis of length one by itself.
    usual_size = values.ndim > 0 and math.prod(values.shape[1:]) == site.size
    if not (usual_rank or usual_size):
        raise ValueError(
            f"{site.name!r} has the shape {site.shape} for each sample, but this call gave {values.shape}. "
            "Give the input a batch axis, as in x[None]."
        )
    return values.reshape(len(values), -1)
