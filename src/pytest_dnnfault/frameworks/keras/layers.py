"""The structure of a Keras model: its layers by path, and how it is called."""

from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from ...errors import listing
from ..graph import Tensor
from ..outputs import pick_scores
from ..samples import Batch


def is_builtin(layer: Any) -> bool:
    return type(layer).__module__.startswith("keras.src.") and not isinstance(layer, keras.layers.Lambda)


def functional_of(layer: Any) -> Any:
    """The graph of layers that a model runs, or None where its own code decides."""
    if type(layer).call is keras.Sequential.call:
        return layer._functional
    return layer if type(layer).call is keras.src.models.Functional.call else None


def children(layer: Any) -> list[Any]:
    if (functional := functional_of(layer)) is not None:
        return [each for each in functional.operations if not isinstance(each, keras.layers.InputLayer)]
    if isinstance(layer, keras.Model) or (isinstance(layer, keras.Layer) and not is_builtin(layer)):
        return list(layer._flatten_layers(include_self=False, recursive=False))
    return []


def named_layers(model: Any) -> dict[str, Any]:
    """Every layer once, under its first path."""

    def walk(layer: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        for child in children(layer):
            yield prefix + child.name, child
            yield from walk(child, f"{prefix}{child.name}/")

    found: dict[str, Any] = {}
    seen = set()
    for name, layer in walk(model, ""):
        if id(layer) not in seen:
            seen.add(id(layer))
            while name in found:
                name += "'"
            found[name] = layer
    return found


def declared_inputs(model: Any) -> list[Any]:
    functional = functional_of(model)
    return [] if functional is None else list(functional.inputs)


def model_inputs(model: Any, batch: Batch) -> Any:
    """The inputs in the structure, types and ranks that the model declares."""
    declared = declared_inputs(model)
    if not declared:
        own = [
            tf.cast(a, model.input_dtype) if a.dtype.kind == "f" or a.dtype == "uint8" else tf.constant(a)
            for a in batch.arrays
        ]
        return dict(zip(batch.keys, own, strict=True)) if batch.keys else own[0] if len(own) == 1 else own
    structure = functional_of(model)._inputs_struct
    names = sorted(structure) if isinstance(structure, dict) else [tensor.name for tensor in declared]
    arrays = batch.arrays
    if len(arrays) != len(declared) or (batch.keys and set(batch.keys) != set(names)):
        raise ValueError(
            f"The model takes {listing(names)}, but got {listing(batch.keys or range(len(arrays)))}."
        )
    if batch.keys:
        arrays = tuple(arrays[batch.keys.index(name)] for name in names)
    tensors = [
        tf.cast(array[..., None] if array.ndim == len(spec.shape) - 1 else array, spec.dtype)
        for array, spec in zip(arrays, declared, strict=True)
    ]
    return keras.tree.pack_sequence_as(structure, tensors)


def call_model(model: Any, batch: Batch) -> Tensor:
    """The class scores of a batch."""
    return pick_scores(model(model_inputs(model, batch), training=False))
