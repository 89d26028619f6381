"""Builds a copy of a PyTorch model with clamps, out of PyTorch's own classes."""

import copy
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx, nn

from ...sites import Site
from .adapter import TorchAdapter
from .observer import INPUT, Place, function_name

_CLAMPED = (
    *("relu", "gelu", "silu", "elu", "swish", "mish", "tanh", "softplus"),
    *("pool", "activation"),
)


def wants_clamp(adapter: TorchAdapter, site: Site) -> bool:
    return site.format.mantissa_bits > 0 and any(word in site.kind.lower() for word in _CLAMPED)


def clamped(adapter: TorchAdapter, limits: Mapping[str, tuple[float, float]]) -> nn.Module:
    """A layer is wrapped in a Sequential with its clamp. A function needs its module traced by torch.fx."""
    root = nn.Sequential(copy.deepcopy(adapter.model))
    by_place = {adapter.place_of(name): limit for name, limit in limits.items()}
    if any(place.owner == INPUT or place.output for place in by_place):
        raise ValueError("Only layers and functions with one output can be clamped, and not the input.")
    # Inner modules come first, so that the paths of the others still hold.
    for owner in sorted({place.owner for place in by_place}, key=len, reverse=True):
        path = f"0.{owner}" if owner else "0"
        own = {place: limit for place, limit in by_place.items() if place.owner == owner}
        module = root.get_submodule(path)
        if any(place.function for place in own):
            module = _with_clamped_functions(module, own)
        if calls := [limit for place, limit in own.items() if place.function is None]:
            module = _followed_by_clamp(module, _widest(calls))
        root.set_submodule(path, module)
    return root[0].eval()


def _widest(limits: list[tuple[float, float]]) -> tuple[float, float]:
    """A layer that is called several times has one clamp."""
    return min(low for low, _ in limits), max(high for _, high in limits)


def _add_clamp(graph: fx.Graph, node: fx.Node, limit: tuple[float, float]) -> fx.Node:
    """The second step works in place, on the first one's fresh tensor."""
    finite = graph.call_function(torch.nan_to_num, (node,))
    return graph.call_function(torch.clamp_, (finite, *limit))


def _clamp_module(limit: tuple[float, float]) -> nn.Module:
    graph = fx.Graph()
    graph.output(_add_clamp(graph, graph.placeholder("x"), limit))
    return fx.GraphModule(nn.Module(), graph, "Clamp")


def _followed_by_clamp(module: nn.Module, limit: tuple[float, float]) -> nn.Module:
    wrapper = nn.Sequential()
    wrapper.add_module("layer", module)
    wrapper.add_module("clamp", _clamp_module(limit))
    return wrapper


class _OneLevel(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True


def _with_clamped_functions(module: nn.Module, limits: Mapping[Place, tuple[float, float]]) -> nn.Module:
    try:
        graph = _OneLevel().trace(module.eval())
    except Exception as error:
        raise ValueError(
            f"torch.fx cannot trace {type(module).__name__} to clamp its functions ({error}). "
            "Give sites= that are layers."
        ) from error
    calls: dict[str, list[Any]] = {}
    for node in graph.nodes:
        if node.op in ("call_function", "call_method"):
            name = node.target.strip("_") if isinstance(node.target, str) else function_name(node.target)
            calls.setdefault(name, []).append(node)
    clamps: dict[str, nn.Module] = {}
    numbers: Counter[str] = Counter()
    for name, nodes in calls.items():
        for position, node in enumerate(nodes):
            # A module that is called several times repeats its functions in the same order.
            own = [v for p, v in limits.items() if p.function == name and p.call % len(nodes) == position]
            if own:
                clamps[target := f"{name}_clamp{numbers[name]}"] = _clamp_module(_widest(own))
                numbers[name] += 1
                module.add_module(target, clamps[target])
                with graph.inserting_after(node):
                    clamp = graph.call_module(target, (node,))
                node.replace_all_uses_with(clamp, lambda user, clamp=clamp: user is not clamp)
    # The tracer's class would otherwise be saved with the model.
    graph._tracer_cls = None
    return fx.GraphModule(module, graph, type(module).__name__)
