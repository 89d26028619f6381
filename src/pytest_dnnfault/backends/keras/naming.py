"""Finds a Keras model's sites by watching it run, and the stored bits that are no site."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from ...faults.formats import FORMATS
from ...faults.sites import ACTIVATIONS, WEIGHTS, Site, numbered
from ..graph import Tensor
from ..protocol import Uncovered
from .arrays import to_numpy
from .bounds import bound_kind
from .hooks import Place
from .layers import declared_inputs, functional_of, inner_layers, is_builtin, unused_name
from .lineage import MOVES, READ, Lineage, is_handle

_MOVING_LAYERS = {
    "ExpandDims",
    "Flatten",
    "GetItem",
    "Identity",
    "Permute",
    "Reshape",
    "Squeeze",
    "Transpose",
}
# Shorter integer constants are shapes, axes and paddings.
_FEWEST_INTEGERS = 17


class SiteFinder:
    """Gathers what runs of a model show. `add` takes the runs one at a time, so that none is kept."""

    def __init__(self, model: Any, layers: Mapping[str, Any]) -> None:
        self._model = model
        self._layers = {id(layer): layer for layer in layers.values()}
        self._names = {id(model): model.name} | {id(layer): name for name, layer in layers.items()}
        self._outputs: dict[Place, Site] = {}
        self._unbatched: set[Place] = set()
        self._used_handles: set[int] = set()
        self._live_handles: set[int] = set()
        self._unstruck: Counter[tuple[str, str]] = Counter()

    def add(self, lineage: Lineage) -> None:
        """Take note of a run. One on a single sample goes first: it shows which axes are the batch."""
        count = len(lineage.trace.inputs[0])
        seen: set[int] = set()
        for place, tensor in lineage.trace.places.items():
            if tensor.shape[:1] != [count] or not isinstance(tensor, tf.Tensor):
                self._unbatched.add(place)
            elif tensor.dtype.is_floating and tensor.dtype.name in FORMATS:
                repeats = id(tensor) in seen or place in lineage.trace.passed_on
                self._add_output(place, tensor, hidden=repeats or not lineage.reaches_output(tensor))
            seen.add(id(tensor))
        used = lineage.handles()
        self._used_handles |= used
        handles = (weight.value.handle for weight in self._model.weights)
        self._live_handles |= {
            id(each) for each in handles if id(each) in used and lineage.reaches_output(each)
        }
        # The union keeps the larger count.
        self._unstruck |= self._unstruck_outputs(lineage, count) + self._unstruck_constants(lineage)

    def _add_output(self, place: Place, tensor: Tensor, hidden: bool) -> None:
        if place.layer == id(self._model):
            declared = declared_inputs(self._model)
            name = declared[place.output].name if declared else "input"
            kind = "input"
            hidden = True
        else:
            layer = self._layers[place.layer]
            name = self._names[place.layer]
            kind = bound_kind(layer) or type(layer).__name__
            hidden = hidden or _only_moves(layer)
        site = Site(name, ACTIVATIONS, kind, tuple(tensor.shape[1:]), tensor.dtype.name, by_name_only=hidden)
        self._outputs.setdefault(place, site)

    def activation_sites(self) -> dict[Place, Site]:
        """The outputs that had one row per sample in every run."""
        found = {place: site for place, site in self._outputs.items() if place not in self._unbatched}
        distinct_calls = {(place.layer, place.call) for place in self._outputs}
        calls = Counter(layer for layer, _ in distinct_calls)
        for place, site in found.items():
            if site.kind != "input" or not declared_inputs(self._model):
                name = numbered(site.name, place.call, calls[place.layer], place.output)
                found[place] = replace(site, name=name)
        return found

    def weight_sites(self) -> dict[Site, Any]:
        """Each variable under its own path, or under its layer's where two share a path."""
        owners = {
            id(variable): layer
            for layer in [self._model, *self._layers.values()]
            if isinstance(layer, keras.Layer)
            for variable in layer.weights
        }
        uses = Counter(variable.path for variable in self._model.weights)
        taken: set[str] = set()
        found = {}
        for variable in self._model.weights:
            owner = owners[id(variable)]
            handle = id(variable.value.handle)
            if variable.dtype not in FORMATS:
                continue
            name = variable.path
            if uses[name] > 1:
                name = f"{self._names[id(owner)]}/{variable.name}"
            name = unused_name(name, taken)
            taken.add(name)
            site = Site(name, WEIGHTS, type(owner).__name__, tuple(variable.shape), variable.dtype)
            found[replace(site, by_name_only=handle not in self._live_handles)] = variable
        return found

    def was_read(self, variable: Any) -> bool:
        """If not, the model may compute with a copy of it, and a fault in it would pass for harmless."""
        return id(variable.value.handle) in self._used_handles

    def uncovered(self) -> list[Uncovered]:
        """What reaches the output and is no site."""
        found = [Uncovered(name, target, bits) for (name, target), bits in self._unstruck.items()]
        for variable in self._model.weights:
            if variable.dtype not in FORMATS and id(variable.value.handle) in self._live_handles:
                found.append(Uncovered(variable.path, WEIGHTS, _bits(variable.value)))
        return found

    def _unstruck_outputs(self, lineage: Lineage, count: int) -> Counter[tuple[str, str]]:
        """Bits for each sample. A simple layer of Keras's counts as one operation, as on a device."""
        outputs = {id(tensor) for tensor in lineage.trace.places.values()}
        sites = {
            id(lineage.origin(tensor))
            for place, tensor in lineage.trace.places.items()
            if place in self._outputs and place not in self._unbatched
        }
        composite = {key for key, layer in self._layers.items() if _is_composite(layer)}
        composite.add(id(self._model))
        bits: Counter[tuple[str, str]] = Counter()
        for operation in lineage.live:
            if operation.kind in MOVES or operation.kind == "Unpack" or operation.layer is None:
                continue
            for tensor in operation.outputs:
                if id(tensor) in sites or is_handle(tensor) or not lineage.depends_on_inputs(tensor):
                    continue
                inside = id(operation.layer) in composite and tensor.dtype.is_floating
                if inside or id(tensor) in outputs:
                    bits[self._names[id(operation.layer)], ACTIVATIONS] += _bits(tensor) // count
        return bits

    def _unstruck_constants(self, lineage: Lineage) -> Counter[tuple[str, str]]:
        """Arrays that a layer holds, and variables that Keras does not know as weights."""
        weights = {id(weight.value.handle) for weight in self._model.weights}
        held = {id(tensor): (operation, tensor) for operation, tensor in lineage.constants()}
        for operation in lineage.live:
            if operation.kind == READ and id(operation.inputs[0]) not in weights:
                held[id(operation.inputs[0])] = (operation, operation.outputs[0])
        bits: Counter[tuple[str, str]] = Counter()
        for operation, tensor in held.values():
            if operation.layer is not None and _is_sizeable(tensor):
                bits[self._names[id(operation.layer)], WEIGHTS] += _bits(tensor)
        return bits


def _is_composite(layer: Any) -> bool:
    return not is_builtin(layer) or (bool(inner_layers(layer)) and not bound_kind(layer))


def _only_moves(layer: Any) -> bool:
    return functional_of(layer) is not None or (is_builtin(layer) and type(layer).__name__ in _MOVING_LAYERS)


def _bits(tensor: Tensor) -> int:
    return int(8 * tensor.dtype.size * math.prod(tensor.shape))


def _is_sizeable(tensor: Tensor) -> bool:
    """One number, even if it is repeated, is part of the code."""
    values = to_numpy(tensor)
    if not tensor.dtype.is_floating and values.size < _FEWEST_INTEGERS:
        return False
    return values.size > 1 and bool((values != values.flat[0]).any())
