"""Finds a Keras model's sites by watching it run."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import keras

from ...formats import FORMATS
from ...sites import ACTIVATIONS, WEIGHTS, Site, numbered
from ..graph import Tensor
from ..samples import Batch
from .hooks import Place, watching
from .layers import call_model, declared_inputs, functional_of, is_builtin

_MOVES = {"ExpandDims", "Flatten", "GetItem", "Identity", "Permute", "Reshape", "Squeeze", "Transpose"}


def activation_sites(model: Any, layers: Mapping[str, Any], batches: Iterable[Batch]) -> dict[Place, Site]:
    """The outputs that any of the batches gives rise to."""
    by_id = {id(layer): (name, layer) for name, layer in layers.items()}
    inputs = [tensor.name for tensor in declared_inputs(model)]
    found: dict[Place, Site] = {}
    seen: dict[int, Tensor] = {}

    def visit(place: Place, tensor: Tensor, given: list[Tensor]) -> Tensor:
        if tensor.dtype.is_floating and tensor.dtype.name in FORMATS and tensor.shape[:1] == [len(batch)]:
            if place.layer == id(model):
                name, kind, distinct = inputs[place.output] if inputs else "input", "input", False
            else:
                name, layer = by_id[place.layer]
                kind = type(layer).__name__
                passed_on = id(tensor) in seen or any(tensor is each for each in given)
                distinct = not (passed_on or functional_of(layer) or (is_builtin(layer) and kind in _MOVES))
            shape = tuple(tensor.shape[1:])
            found.setdefault(place, Site(name, ACTIVATIONS, kind, shape, tensor.dtype.name, not distinct))
        seen[id(tensor)] = tensor
        return tensor

    with watching(model, layers.values(), visit):
        for batch in batches:
            seen.clear()
            call_model(model, batch)
    calls = Counter(layer for layer, _ in {place[:2] for place in found})
    return {
        place: site
        if place.layer == id(model) and inputs
        else replace(site, name=numbered(site.name, place.call, calls[place.layer], place.output))
        for place, site in found.items()
    }


def weight_sites(model: Any, layers: Mapping[str, Any]) -> dict[Site, Any]:
    """Each variable under its own path, or under its layer's where two share a path."""
    owners = {
        id(variable): (name, layer)
        for name, layer in [(model.name, model), *layers.items()]
        if isinstance(layer, keras.Layer)
        for variable in layer.weights
    }
    uses = Counter(variable.path for variable in model.weights)
    found = {}
    for variable in model.weights:
        if variable.dtype in FORMATS:
            owner, layer = owners[id(variable)]
            name = variable.path if uses[variable.path] == 1 else f"{owner}/{variable.name}"
            found[Site(name, WEIGHTS, type(layer).__name__, tuple(variable.shape), variable.dtype)] = variable
    return found
