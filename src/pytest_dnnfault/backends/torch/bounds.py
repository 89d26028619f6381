"""A bound as a layer of PyTorch's own classes, so that a hardened model loads without this package."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import fx, nn

from ..attributes import override
from ..bounds import BOUND, MONITOR, Bound

# Of a torch.fx module, only the code survives both copying and saving. So its argument's name tells what it is.
_ARGUMENTS = {BOUND: "value_to_bound", MONITOR: "value_to_monitor"}
_KINDS = {argument: kind for kind, argument in _ARGUMENTS.items()}


def bound_layer(bound: Bound, *, in_place: bool = False) -> nn.Module:
    """With `in_place`, it also writes its result to its argument."""
    graph = fx.Graph()
    given = fx.Proxy(graph.placeholder(_ARGUMENTS[bound.kind]))
    result = _bounded(given, bound)
    if in_place:
        result = given.copy_(result)
    graph.output(result.node)
    return fx.GraphModule(nn.Module(), graph, bound.kind).eval()


def _bounded(values: Any, bound: Bound) -> Any:
    filled = _filled(values, bound)
    if bound.axis is None:
        return filled
    # In place, a comparison gives floats, which are many times quicker to add up.
    outside = filled.clone().ne_(values).sum(bound.axis, keepdim=True)
    return torch.where(outside > bound.most, values, filled)


def _filled(values: Any, bound: Bound) -> Any:
    """On a CPU, a comparison and a `where` take twenty times as long as these passes over one new tensor."""
    if bound.fill == 0:
        # This kernel keeps what lies between two limits, and zeroes the rest. It may let NaN through.
        kept = torch.ops.aten.hardtanh_backward.default(values, values, bound.low, bound.high)
        return kept.nan_to_num_(0.0)
    negated = torch.threshold(values, bound.low, math.nan).neg_()
    marked = torch.threshold_(negated, -bound.high, math.nan).neg_()
    return marked if bound.kind == MONITOR else marked.nan_to_num_(bound.fill)


def bound_kind(module: object) -> str | None:
    """BOUND or MONITOR, or None for any other layer."""
    if not isinstance(module, fx.GraphModule):
        return None
    return _KINDS.get(str(next(iter(module.graph.nodes)).target))


def counted_axis(module: fx.GraphModule) -> Any:
    """The `axis` of a bound."""
    sums = module.graph.find_nodes(op="call_method", target="sum")
    return sums[0].args[1] if sums else None


@contextmanager
def unmonitored(model: nn.Module) -> Iterator[None]:
    with ExitStack() as undo:
        for module in model.modules():
            if bound_kind(module) == MONITOR:
                override(undo, module, "forward", torch.clone)
        yield
