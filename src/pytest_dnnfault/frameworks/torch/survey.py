"""From traces of a model to all that the engine needs to know of it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import nn

from ..graph import Graph
from ..interface import Uncovered
from .batching import Batching
from .capture import capture
from .coverage import uncovered_activations, uncovered_weights
from .naming import Found, candidates, named
from .observer import Place
from .trace import Trace
from .weights import Weights


@dataclass(frozen=True)
class Survey:
    """Some operation reads the `read_weights`, and the `used_weights` among them reach the scores."""

    graph: Graph | None
    activations: Sequence[Found]
    read_weights: set[str]
    used_weights: set[str]
    uncovered: Sequence[Uncovered]


def survey_graph(model: nn.Module, weights: Weights, of_two: Trace, of_three: Trace) -> Survey:
    """From batches of two and three samples. Raises CaptureError where they form no graph."""
    captured = capture(of_two, of_three, weights.names)
    live = of_two.live()
    found = named(model, list(candidates(model, of_two, captured.batchings, live, functions=True)))
    # The graph cannot tell what a fault in one of these weights does.
    untraced = of_two.steering_weights | of_three.steering_weights | weights.overlapping()
    graph = captured.graph(of_two, {each.site.name: each.op for each in found}, frozenset(untraced))
    uncovered = [
        *uncovered_weights(model, weights, of_two, live),
        *uncovered_activations(of_two, live, _struck(found), batch_size=2),
    ]
    return Survey(
        graph=graph,
        activations=found,
        read_weights=untraced.union(*(op.weights for op in of_two.ops)),
        used_weights=untraced.union(*(of_two.ops[number].weights for number in live)),
        uncovered=_distinct(uncovered),
    )


def survey_paths(model: nn.Module, weights: Weights, singles: Iterable[Trace]) -> Survey:
    """From every sample alone. Paths vary, so functions have no lasting identity, and only modules are sites."""
    found: dict[Place, Found] = {}
    read: set[str] = set()
    uncovered: dict[Uncovered, None] = {}
    for trace in singles:
        # Values that went through Python may reach the scores by any way.
        live = range(len(trace.ops))
        batchings = {n: Batching.of_one(op.shape) for n, op in enumerate(trace.ops) if op.origins.inputs}
        own = list(candidates(model, trace, batchings, live, functions=False))
        for each in own:
            if found.setdefault(each.place, each).site.shape != each.site.shape:
                raise ValueError(f"The output of {each.place.owner!r} has another shape for some samples.")
        read.update(trace.steering_weights, *(op.weights for op in trace.ops))
        uncovered.update(dict.fromkeys(uncovered_weights(model, weights, trace, live)))
        uncovered.update(dict.fromkeys(uncovered_activations(trace, live, _struck(own), batch_size=1)))
    return Survey(None, named(model, found.values()), read, read, _distinct(uncovered))


def _struck(found: Iterable[Found]) -> set[int]:
    return {each.origin for each in found if not each.site.by_name_only}


def _distinct(uncovered: Iterable[Uncovered]) -> list[Uncovered]:
    """Each name once, at its largest size."""
    largest: dict[tuple[str, str], Uncovered] = {}
    for each in uncovered:
        earlier = largest.setdefault((each.name, each.target), each)
        if each.bits > earlier.bits:
            largest[each.name, each.target] = each
    return [each for each in largest.values() if each.bits]
