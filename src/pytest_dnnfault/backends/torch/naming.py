"""Decides which outputs of a traced model are sites, and what they are called."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from torch import nn

from ...faults.formats import FORMATS
from ...faults.sites import ACTIVATIONS, Site, numbered
from ..quantized import Role, float_views
from .batching import Batching
from .bounds import bound_kind
from .footprints import RESHAPES
from .observer import INPUT, Place
from .quantization import QUANTIZERS
from .trace import Op, Trace, is_faultable
from .weights import path

# Where a layer of an exported program keeps the name of the class that it had.
EXPORTED_KIND = "_exported_kind"
_CLAMPS = ("relu", "relu6", "hardtanh", "clamp")
_MOVES = RESHAPES | {
    *("expand", "expand_as", "getitem", "joined", "permute", "reshape_as", "transpose", "view_as"),
}


@dataclass(frozen=True)
class Found:
    """A site in a trace: at `op`, with values that `origin` computed. Its callee may run several times."""

    site: Site
    place: Place
    batching: Batching
    op: int
    origin: int
    one_of_several: bool = False


def candidates(
    model: nn.Module, trace: Trace, batchings: Mapping[int, Batching], live: Collection[int], functions: bool
) -> Iterator[Found]:
    """The sites of modules, and of `functions`, still without names. Globs match each distinct tensor once."""
    modules = dict(model.named_modules())
    places = {
        place: number
        for place, number in trace.places.items()
        if number in batchings and trace.ops[number].dtype in FORMATS
    }
    claimed = _claimed_by_layers(modules, trace, places)
    layers = set(claimed.values())
    views = views_of_integers(trace)
    for place, number in places.items():
        op = trace.ops[number]
        if place.owner == INPUT:
            kind = "input"
            distinct = False
        elif place.function is None:
            kind = _kind_of(modules[place.owner])
            distinct = place in layers
            if not place.owner or (place.output and not distinct):
                continue
        elif functions and number not in claimed and not only_moves(op):
            kind = place.function
            distinct = True
        else:
            continue
        site = Site(
            name="",
            target=ACTIVATIONS,
            kind=kind,
            shape=batchings[number].sample_shape(op.shape),
            dtype=op.dtype,
            by_name_only=not distinct or number not in live or number in views,
        )
        yield Found(site, place, batchings[number], number, _origin(trace, number))


def _kind_of(module: nn.Module) -> str:
    return bound_kind(module) or str(vars(module).get(EXPORTED_KIND, type(module).__name__))


def views_of_integers(trace: Trace) -> set[int]:
    """The floats of a PT2E program that no device stores."""
    roles = {}
    for number, op in enumerate(trace.ops):
        if op.name in QUANTIZERS and not is_faultable(op.like):
            roles[number] = Role.QUANTIZE
        elif op.name.startswith("dequantize_per_"):
            roles[number] = Role.DEQUANTIZE
        elif only_moves(op) or op.name in _CLAMPS:
            roles[number] = Role.FOLDED
    return float_views(trace.links(), roles, [trace.output])


def layer_results(model: nn.Module, trace: Trace) -> set[int]:
    """The operations that make the outputs of layers."""
    return set(_claimed_by_layers(dict(model.named_modules()), trace, trace.places))


def _claimed_by_layers(
    modules: Mapping[str, nn.Module], trace: Trace, places: Mapping[Place, int]
) -> dict[int, Place]:
    """A layer stands for the function that made its output, unless it is a container of other layers."""
    claimed: dict[int, Place] = {}
    for place, number in places.items():
        # A parametrization is a module too, but it makes a weight.
        is_module = place.function is None and place.owner not in (INPUT, "")
        if is_module and _is_layer(modules[place.owner]) and "parametrizations" not in place.owner.split("."):
            origin = _origin(trace, number)
            if trace.ops[origin].owner == place.owner and not only_moves(trace.ops[origin]):
                claimed.setdefault(origin, place)
    return claimed


def _is_layer(module: nn.Module) -> bool:
    is_leaf = all(map(bound_kind, module.children()))
    return is_leaf or type(module).__module__.startswith(("torch.nn", "torch.ao"))


def only_moves(op: Op) -> bool:
    return op.is_view or op.name in _MOVES


def _origin(trace: Trace, number: int) -> int:
    """The operation that computed a tensor's values, before any rearranging."""
    op = trace.ops[number]
    if only_moves(op) and op.sources and math.prod(trace.ops[op.sources[0]].shape) == math.prod(op.shape):
        return _origin(trace, op.sources[0])
    return number


def named(model: nn.Module, found: Collection[Found]) -> list[Found]:
    """Names each site by its path. Calls are numbered among those that are sites."""
    parts = (*model.named_modules(), *model.named_parameters(), *model.named_buffers())
    taken = {name for name, _ in parts}
    calls: defaultdict[str, set[int]] = defaultdict(set)
    for each in found:
        calls[_stem(each.place, taken)].add(each.place.call)
    result = []
    for each in found:
        stem = _stem(each.place, taken)
        rank = sorted(calls[stem]).index(each.place.call)
        site = replace(each.site, name=numbered(stem, rank, len(calls[stem]), each.place.output))
        result.append(replace(each, site=site, one_of_several=calls[stem] != {0}))
    return result


def _stem(place: Place, taken: Collection[str]) -> str:
    if place.owner == INPUT:
        name = "input"
    elif place.function is None:
        return place.owner
    else:
        name = path(place.owner, place.function)
    return f"{name}()" if name in taken else name
