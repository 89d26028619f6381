"""Builds a copy of a Keras model with bounds."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import keras

from ...faults.sites import ACTIVATIONS, Site
from ..bounds import Bound, Bounded, Note, Place
from .adapter import KerasAdapter
from .bounds import bound_kind, bound_layer
from .cloning import clone
from .layers import functional_of, inner_layers, is_builtin, named_layers, steps_of

# A layer's id, and the position of one of its outputs. All calls of a layer have one bound.
_Output = tuple[int, int]

maxima_drop_nan = True


def is_layer(adapter: KerasAdapter, site: Site) -> bool:
    return id(adapter.layer_of(site.name)) in _in_graph(adapter.model)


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


def _output_of(adapter: KerasAdapter, site: str) -> _Output:
    place = adapter.place_of(site)
    return place.layer, place.output


def calibrating(adapter: KerasAdapter, notes: Mapping[Place, Note]) -> AbstractContextManager[object]:
    by_output: dict[_Output, list[Note]] = {}
    for place, note in notes.items():
        by_output.setdefault(_output_of(adapter, place.site), []).append(note)

    def show(output: _Output) -> Note:
        return lambda values: _show_to_all(by_output[output], values)

    outputs = {
        site.name: _output_of(adapter, site.name) for site in adapter.sites if site.target == ACTIVATIONS
    }
    return adapter.tampered({name: show(output) for name, output in outputs.items() if output in by_output})


def _show_to_all(notes: list[Note], values: Any) -> None:
    for note in notes:
        note(values)


def bounded(adapter: KerasAdapter, bounds: Mapping[Place, Bound]) -> Iterator[Bounded]:
    twin = clone(adapter.model)
    pairs = zip(named_layers(adapter.model).values(), named_layers(twin).values(), strict=True)
    twins = {id(layer): id(other) for layer, other in pairs}
    by_output = {}
    for place, bound in bounds.items():
        layer, position = _output_of(adapter, place.site)
        by_output[twins[layer], position] = bound
    model = _Builder(by_output, twin).rebuilt(twin)
    yield Bounded(model, [path for path, layer in named_layers(model).items() if bound_kind(layer)])


class _Builder:
    """Calls a model's layers anew, with bounds between them."""

    def __init__(self, bounds: Mapping[_Output, Bound], model: Any) -> None:
        self._bounds = bounds
        self._models: dict[int, Any] = {}
        self._names = {layer.name for layer in named_layers(model).values()}
        self._replaced: set[int] = set()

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
        args, kwargs = step.arguments.fill_in(tensors)
        first = self._bounds.get((id(layer), 0))
        if first is not None and first.only_zeroes and _is_relu(layer):
            name = self._unused(layer.name) if id(layer) in self._replaced else layer.name
            self._replaced.add(id(layer))
            return [bound_layer(replace(first, low=0.0), name, step.outputs[0])(*args, **kwargs)]

        call = layer if functional_of(layer) is None else self.rebuilt(layer)
        outputs: list[Any] = keras.tree.flatten(call(*args, **kwargs))
        for position, tensor in enumerate(outputs):
            if bound := self._bounds.get((id(layer), position)):
                outputs[position] = bound_layer(bound, self._unused(f"{layer.name}_bound"), tensor)(tensor)
        return outputs

    def _unused(self, stem: str) -> str:
        name = stem
        number = 0
        while name in self._names:
            number += 1
            name = f"{stem}{number}"
        self._names.add(name)
        return name


def _is_relu(layer: Any) -> bool:
    if not is_builtin(layer):
        return False
    if type(layer) is keras.layers.ReLU:
        return layer.max_value is None and not layer.negative_slope and not layer.threshold
    return type(layer) is keras.layers.Activation and layer.activation is keras.activations.relu
