"""Decides which outputs of a traced model are sites, and what they are called."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from torch import nn

from ...formats import FORMATS
from ...sites import ACTIVATIONS, Site, numbered
from .batching import Batching
from .footprints import RESHAPES
from .observer import INPUT, Place
from .tracer import Op, Trace
from .weights import path

_MOVES = RESHAPES | {"expand", "expand_as", "getitem", "permute", "reshape_as", "transpose", "view_as"}


@dataclass(frozen=True)
class Found:
    site: Site
    place: Place
    batching: Batching
    op: int


def captured_sites(
    model: nn.Module, trace: Trace, batchings: Mapping[int, Batching], live: Collection[int]
) -> list[Found]:
    """Modules and functions, with each distinct tensor open to globs once."""
    return _named(model, list(_candidates(model, trace, batchings, live, functions=True)))


def uncaptured_sites(model: nn.Module, traces: Iterable[Trace]) -> list[Found]:
    """The modules that run for any single sample. Paths vary, so functions have no lasting identity."""
    found: dict[Place, Found] = {}
    for trace in traces:
        batchings = {
            number: Batching.of_one(op.shape) for number, op in enumerate(trace.ops) if op.from_inputs
        }
        for each in _candidates(model, trace, batchings, batchings, functions=False):
            if found.setdefault(each.place, each).site.shape != each.site.shape:
                raise ValueError(f"The output of {each.place.owner!r} has another shape for some samples.")
    return _named(model, list(found.values()))


def _candidates(
    model: nn.Module, trace: Trace, batchings: Mapping[int, Batching], live: Collection[int], functions: bool
) -> Iterator[Found]:
    modules = dict(model.named_modules())
    places = {p: n for p, n in trace.places.items() if n in batchings and trace.ops[n].dtype in FORMATS}
    # A layer stands for the function that made its output, unless it is a container of other layers.
    claimed: dict[int, Place] = {}
    for place, number in places.items():
        if place.function is None and place.owner not in (INPUT, "") and _is_layer(modules[place.owner]):
            origin = _origin(trace, number)
            if trace.ops[origin].owner == place.owner and not _only_moves(trace.ops[origin]):
                claimed.setdefault(origin, place)
    layers = set(claimed.values())
    for place, number in places.items():
        op = trace.ops[number]
        if place.owner == INPUT:
            kind, distinct = "input", False
        elif place.function is None:
            kind, distinct = type(modules[place.owner]).__name__, place in layers
            if not place.owner or (place.output and not distinct):
                continue
        elif not functions or number in claimed or _only_moves(op):
            continue
        else:
            kind, distinct = place.function, True
        shape = batchings[number].sample_shape(op.shape)
        site = Site("", ACTIVATIONS, kind, shape, op.dtype, not distinct or number not in live)
        yield Found(site, place, batchings[number], number)


def _is_layer(module: nn.Module) -> bool:
    return next(module.children(), None) is None or type(module).__module__.startswith(
        ("torch.nn", "torch.ao")
    )


def _only_moves(op: Op) -> bool:
    return op.is_view or op.name in _MOVES


def _origin(trace: Trace, number: int) -> int:
    """The operation that computed a tensor's values, before any rearranging."""
    op = trace.ops[number]
    if _only_moves(op) and op.sources and math.prod(trace.ops[op.sources[0]].shape) == math.prod(op.shape):
        return _origin(trace, op.sources[0])
    return number


def _named(model: nn.Module, found: list[Found]) -> list[Found]:
    taken = {name for name, _ in model.named_modules()} | {name for name, _ in model.named_parameters()}

    def stem(place: Place) -> str:
        if place.function is None and place.owner != INPUT:
            return place.owner
        name = "input" if place.owner == INPUT else path(place.owner, place.function or "")
        return f"{name}()" if name in taken else name

    calls = sorted({(stem(each.place), each.place.call) for each in found})
    totals = Counter(name for name, _ in calls)
    seen: Counter[str] = Counter()
    ranks = {}
    for name, call in calls:
        ranks[name, call] = seen[name]
        seen[name] += 1
    result = []
    for each in found:
        name = stem(each.place)
        full = numbered(name, ranks[name, each.place.call], totals[name], each.place.output)
        result.append(replace(each, site=replace(each.site, name=full)))
    return result
