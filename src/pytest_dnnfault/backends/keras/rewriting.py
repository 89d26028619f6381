"""Builds a copy of a Keras model with clamps, out of Keras's own layers and operations."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import keras
from keras.src.ops.numpy import Clip, NanToNum

from ...faults.sites import Site
from ..clamps import Clamped, Range, widest
from ..protocol import Tamper
from .adapter import KerasAdapter
from .cloning import clone
from .layers import functional_of, inner_layers, named_layers, steps_of

_CLAMPED_KINDS = ("relu", "elu", "gelu", "silu", "tanh", "activation", "pooling")
_UNCLAMPED_ACTIVATIONS = ("linear", "softmax", "log_softmax", "sigmoid")


def wants_clamp(adapter: KerasAdapter, site: Site) -> bool:
    """Whether the site is an activation function or a pool, in a place where a clamp can follow it."""
    layer = adapter.layer_of(site.name)
    if id(layer) not in _in_graph(adapter.model):
        return False
    activation = getattr(layer, "activation", None)
    if activation is not None:
        return getattr(activation, "__name__", "") not in _UNCLAMPED_ACTIVATIONS
    return any(word in site.kind.lower() for word in _CLAMPED_KINDS)


def _in_graph(model: Any) -> set[int]:
    """The ids of the layers that are called by graphs, and not by the user's code."""
    if functional_of(model) is None:
        raise ValueError("Only a functional or sequential Keras model can be hardened, not a subclassed one.")
    found = set()
    for layer in inner_layers(model):
        found.add(id(layer))
        if functional_of(layer) is not None:
            found |= _in_graph(layer)
    return found


def calibrating(adapter: KerasAdapter, notes: Mapping[str, Tamper]) -> AbstractContextManager[object]:
    """Show each function the values that a clamp at its site would get."""
    return adapter.tampered(notes)


def clamped(adapter: KerasAdapter, limits: Mapping[str, Range]) -> Iterator[Clamped]:
    """The copy, as a functional model."""
    in_graph = _in_graph(adapter.model)
    twin = clone(adapter.model)
    pairs = zip(named_layers(adapter.model).values(), named_layers(twin).values(), strict=True)
    twins = {id(layer): id(other) for layer, other in pairs}
    ranges: dict[tuple[int, int], list[Range]] = {}
    for name, limit in limits.items():
        place = adapter.place_of(name)
        if place.layer not in in_graph:
            raise ValueError(f"{name!r} cannot be clamped: it is an input, or lies inside a custom layer.")
        ranges.setdefault((twins[place.layer], place.output), []).append(limit)
    builder = _Builder({output: widest(each) for output, each in ranges.items()}, twin)
    model = builder.rebuilt(twin)
    paths = {id(layer): path for path, layer in named_layers(model).items()}
    yield Clamped(model, [paths[id(clamp)] for clamp in builder.clamps if id(clamp) in paths])


class _Builder:
    """Calls a model's layers anew, with clamps between them. `limits` are by layer id and output."""

    def __init__(self, limits: Mapping[tuple[int, int], Range], model: Any) -> None:
        self._limits = limits
        self._models: dict[int, Any] = {}
        self._names = {layer.name for layer in named_layers(model).values()}
        self.clamps: list[Any] = []

    def rebuilt(self, model: Any) -> Any:
        if id(model) in self._models:
            return self._models[id(model)]
        functional = functional_of(model)
        tensors = {
            id(each): keras.Input(batch_shape=each.shape, dtype=each.dtype, name=each.name)
            for each in functional.inputs
        }
        for step in steps_of(functional):
            if not step.is_input:
                tensors.update(zip(map(id, step.outputs), self._outputs(step, tensors), strict=True))
        inputs = keras.tree.map_structure(lambda each: tensors[id(each)], functional._inputs_struct)
        outputs = keras.tree.map_structure(lambda each: tensors[id(each)], functional._outputs_struct)
        self._models[id(model)] = keras.Model(inputs, outputs, name=model.name)
        return self._models[id(model)]

    def _outputs(self, step: Any, tensors: dict[int, Any]) -> list[Any]:
        layer = step.operation
        call = layer if functional_of(layer) is None else self.rebuilt(layer)
        args, kwargs = step.arguments.fill_in(tensors)
        outputs: list[Any] = keras.tree.flatten(call(*args, **kwargs))
        for position, tensor in enumerate(outputs):
            limit = self._limits.get((id(layer), position))
            if limit is not None:
                finite = self._layer(NanToNum(), f"{layer.name}_finite", tensor)
                clamp = self._layer(Clip(*limit), f"{layer.name}_clamp", tensor)
                outputs[position] = clamp(finite(tensor))
                self.clamps.append(clamp)
        return outputs

    def _layer(self, operation: Any, stem: str, tensor: Any) -> Any:
        """An Activation layer passes its input's mask on, which the bare operation would drop."""
        name = stem
        number = 0
        while name in self._names:
            number += 1
            name = f"{stem}{number}"
        self._names.add(name)
        return keras.layers.Activation(operation, name=name, dtype=tensor.dtype)
