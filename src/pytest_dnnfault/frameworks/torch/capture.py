"""Builds the neutral graph from two traces of a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import xxhash
from torch import nn

from ..graph import CaptureError, Graph, Node, first_input
from .arrays import requantized, storage, to_numpy
from .batching import Batching
from .footprints import Footprints
from .observer import INPUT
from .replay import evaluate, generalised
from .tracer import Op, Trace, is_faultable

_OWN_OPERATORS = ("aten", "quantized", "prims")


@dataclass(frozen=True)
class Capture:
    """`batchings` has the operations that became nodes, and `live` those that the scores depend on."""

    nodes: list[Node]
    node_of: dict[int, int]
    batchings: dict[int, Batching]
    live: set[int]
    structure: Callable[[], str | None]

    def graph(self, trace: Trace, site_ops: dict[str, int]) -> Graph:
        site_nodes = {name: self.node_of[op] for name, op in site_ops.items()}
        inputs = sum(op.name == INPUT for op in trace.ops)
        output = self.node_of[trace.output]
        return Graph(self.nodes, inputs, output, site_nodes, trace.branches_on_inputs, self.structure)


def capture(of_two: Trace, of_three: Trace, names: dict[int, str]) -> Capture:
    """`names` maps the ids of weights to their names."""
    if obstacle := of_two.obstacle or of_three.obstacle:
        raise CaptureError(obstacle)
    if len(of_two.ops) != len(of_three.ops):
        raise CaptureError("its operations depend on the batch size")
    live = _ancestors(of_two.ops, of_two.output)
    ops: list[Op] = []
    batchings: dict[int, Batching] = {}
    unusable: set[int] = set()
    weights: list[frozenset[str]] = []
    for number, (two, three) in enumerate(zip(of_two.ops, of_three.ops, strict=True)):
        batching = Batching.between(two.shape, three.shape)
        ops.append(generalised(two, three))
        # Operations that do not depend on the inputs run inside the nodes that read them.
        weights.append(two.weights.union(*(weights[s] for s in two.sources if s not in batchings)))
        if two.from_inputs and (batching is None or 0 in two.shape or unusable.intersection(two.sources)):
            if number in live:
                raise CaptureError(f"{two.name}() in {two.owner or 'forward'} mixes the samples of a batch")
            unusable.add(number)
        elif batching and (
            two.from_inputs
            or any(source in batchings for source in two.sources)
            or (two.weights and is_faultable(two.like) and not two.is_view)
        ):
            batchings[number] = batching

    node_of = {op: node for node, op in enumerate(batchings)}
    footprints = Footprints(ops, batchings, names)
    nodes = []
    for number, batching in batchings.items():
        op = ops[number]
        sources = [source for source in op.sources if source in batchings]
        ordinary = all(batchings[each] == Batching() for each in (number, *sources))
        alias = op.function is None
        nodes.append(
            Node(
                first_input if alias else partial(_call, ops, number, sources, batchings),
                tuple(node_of[source] for source in sources),
                batching.sample_shape(op.shape),
                op.dtype,
                footprints.of(op) if ordinary or alias else None,
                weights[number],
            )
        )
    return Capture(nodes, node_of, batchings, live, partial(_structure, ops, names))


def _call(
    ops: Sequence[Op],
    number: int,
    sources: Sequence[int],
    batchings: dict[int, Batching],
    inputs: Sequence[torch.Tensor],
    count: int,
) -> torch.Tensor:
    known = {
        source: requantized(batchings[source].restored(tensor), ops[source].like)
        for source, tensor in zip(sources, inputs, strict=True)
    }
    return batchings[number].first(storage(evaluate(ops, number, known, count)))


def _ancestors(ops: Sequence[Op], output: int) -> set[int]:
    found = {output}
    for number in reversed(range(len(ops))):
        if number in found:
            found.update(ops[number].sources)
    return found


def _structure(ops: Sequence[Op], names: dict[int, str]) -> str | None:
    """Every call with its arguments. Unlike source code, this includes what globals and closures held."""

    def describe(leaf: object) -> str:
        if not isinstance(leaf, torch.Tensor):
            return repr(leaf)
        return (
            names.get(id(leaf))
            or f"{leaf.dtype}{leaf.shape}{xxhash.xxh3_128_hexdigest(to_numpy(leaf).tobytes())}"
        )

    lines = []
    for op in ops:
        function = op.function
        if isinstance(function, nn.Module):
            identity = f"{type(function)} {function!r}"
        else:
            identity = f"{getattr(function, '__module__', '')} {getattr(function, '__name__', '')}"
        operator = getattr(function, "_qualified_op_name", None) or getattr(function, "_name", "aten")
        home = getattr(function, "__module__", None) or "torch"
        if not home.startswith("torch") or not str(operator).startswith(_OWN_OPERATORS):
            return None
        leaves = [describe(leaf) for leaf in op.leaves]
        lines.append(f"{op.owner} {op.name} {identity} {op.output} {op.like!r} {op.structure} {leaves}")
    return "\n".join(lines)
