"""Builds a copy of a Keras model with clamps, out of Keras's own operations."""

from collections.abc import Mapping
from typing import Any

import keras

from ...sites import Site
from .adapter import KerasAdapter
from .layers import functional_of
from .learning import clone

_CLAMPED = ("relu", "elu", "gelu", "silu", "tanh", "activation", "pooling")


def wants_clamp(adapter: KerasAdapter, site: Site) -> bool:
    layer = adapter.layer_of(site.name)
    activation = getattr(getattr(layer, "activation", None), "__name__", None)
    if activation is not None:
        return activation not in ("linear", "softmax", "log_softmax", "sigmoid")
    return site.name in (adapter.graph.site_nodes if adapter.graph else ()) and any(
        word in site.kind.lower() for word in _CLAMPED
    )


def clamped(adapter: KerasAdapter, limits: Mapping[str, tuple[float, float]]) -> Any:
    if adapter.graph is None or not set(limits) <= set(adapter.graph.site_nodes):
        raise ValueError("Only layers in the graph of a functional or sequential Keras model can be clamped.")
    by_path: dict[str, tuple[float, float]] = {}
    for name, (low, high) in limits.items():
        # A layer that is called several times has one range.
        earlier = by_path.get(path := name.partition("#")[0], (low, high))
        by_path[path] = min(low, earlier[0]), max(high, earlier[1])
    return _rebuilt(clone(adapter.model), "", by_path)


def _rebuilt(model: Any, prefix: str, limits: Mapping[str, tuple[float, float]]) -> Any:
    functional = functional_of(model)
    inputs = keras.tree.map_structure(
        lambda x: keras.Input(batch_shape=x.shape, dtype=x.dtype, name=x.name), functional._inputs_struct
    )
    nested: dict[int, Any] = {}
    used: dict[str, int] = {}

    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        path = prefix + layer.name
        if functional_of(layer) is not None:
            layer = nested[id(layer)] = nested.get(id(layer)) or _rebuilt(layer, f"{path}/", limits)
        output = layer(*args, **kwargs)
        if path not in limits:
            return output
        used[path] = used.get(path, -1) + 1
        suffix = used[path] or ""
        finite = keras.src.ops.numpy.NanToNum(name=f"{layer.name}_finite{suffix}")(output)
        return keras.src.ops.numpy.Clip(*limits[path], name=f"{layer.name}_clamp{suffix}")(finite)

    return keras.Model(inputs, functional._run_through_graph(inputs, call_fn=call), name=model.name)
