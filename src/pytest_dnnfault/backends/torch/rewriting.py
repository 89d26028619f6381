"""Builds a copy of a PyTorch model with clamps, out of PyTorch's own classes."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import fx, nn

from ...faults.sites import Site
from ..clamps import Clamped, Range, widest
from ..protocol import Tamper
from .adapter import TorchAdapter
from .arrays import to_numpy
from .cloning import clone
from .observer import INPUT, Place, function_name

_CLAMPED_KINDS = ("relu", "gelu", "silu", "elu", "swish", "mish", "tanh", "softplus", "pool", "activation")
_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)


def wants_clamp(adapter: TorchAdapter, site: Site) -> bool:
    """Whether the site is an activation function or a pool that gives floats."""
    return site.format.mantissa_bits > 0 and any(word in site.kind.lower() for word in _CLAMPED_KINDS)


@contextmanager
def calibrating(adapter: TorchAdapter, notes: Mapping[str, Tamper]) -> Iterator[None]:
    """Show each function the values that a clamp at its site would get: a layer's hooks come first."""
    with ExitStack() as undo:
        for name, note in notes.items():
            place = adapter.place_of(name)
            if place.function is None and place.owner != INPUT:
                module = adapter.model.get_submodule(place.owner)
                if module._forward_hooks:
                    undo.enter_context(module.register_forward_hook(partial(_show_output, note)))
        undo.enter_context(adapter.tampered(notes))
        yield


def _show_output(note: Tamper, module: nn.Module, inputs: Any, output: Any) -> None:
    if isinstance(output, torch.Tensor):
        note(to_numpy(output))


def clamped(adapter: TorchAdapter, limits: Mapping[str, Range]) -> Iterator[Clamped]:
    """Copies to try in turn.

    The first can still be trained. The second clamps in place, for a model that goes on with the tensor
    that it gave to an in-place operation, and not with the one returned.
    """
    by_place = {adapter.place_of(name): limit for name, limit in limits.items()}
    if any(place.owner == INPUT or place.output for place in by_place):
        raise ValueError("Only layers and functions with one output can be clamped, and not the input.")
    for in_place in (False, True):
        yield _Builder(in_place).build(clone(adapter.model), by_place)


class _OneLevel(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True


class _Builder:
    """A layer is wrapped in a Sequential with its clamp. A function needs its module traced by torch.fx."""

    def __init__(self, in_place: bool) -> None:
        self._in_place = in_place
        self._clamps: list[nn.Module] = []

    def build(self, model: nn.Module, limits: Mapping[Place, Range]) -> Clamped:
        # With a parent, the model itself can be replaced like any of its modules.
        root = nn.Sequential(model)
        # Inner modules come first, so that the paths of the others still hold.
        for owner in sorted({place.owner for place in limits}, key=len, reverse=True):
            own = {place: limit for place, limit in limits.items() if place.owner == owner}
            original = root[0].get_submodule(owner)
            module = original
            if any(place.function for place in own):
                module = self._with_clamped_functions(module, own)
            calls = [limit for place, limit in own.items() if place.function is None]
            if calls:
                module = _wrapped(module)
                module.add_module("clamp", self._clamp(widest(calls)))
            # A shared layer has several paths.
            for path, each in list(root.named_modules(remove_duplicate=False)):
                if each is original:
                    root.set_submodule(path, module)
        paths = [path for path, each in root[0].named_modules() if each in self._clamps]
        return Clamped(root[0].eval(), paths)

    def _clamp(self, limit: Range) -> nn.Module:
        """The second step always works in place, on the first one's result."""
        graph = fx.Graph()
        first_step = torch.nan_to_num_ if self._in_place else torch.nan_to_num
        finite = graph.call_function(first_step, (graph.placeholder("x"),))
        graph.output(graph.call_function(torch.clamp_, (finite, *limit)))
        self._clamps.append(fx.GraphModule(nn.Module(), graph, "Clamp"))
        return self._clamps[-1]

    def _with_clamped_functions(self, module: nn.Module, limits: Mapping[Place, Range]) -> nn.Module:
        graph = _traced(module)
        for name, nodes in _function_calls(graph).items():
            count = 0
            for position, node in enumerate(nodes):
                # A module that is called several times repeats its functions in the same order.
                own = [
                    limit
                    for place, limit in limits.items()
                    if place.function == name and place.call % len(nodes) == position
                ]
                if own:
                    while hasattr(module, f"{name}_clamp{count}"):
                        count += 1
                    target = f"{name}_clamp{count}"
                    module.add_module(target, self._clamp(widest(own)))
                    with graph.inserting_after(node):
                        clamp = graph.call_module(target, (node,))
                    node.replace_all_uses_with(clamp, lambda user, clamp=clamp: user is not clamp)
        # The tracer's class would otherwise be saved with the model.
        graph._tracer_cls = None
        return _with_hooks_of(module, fx.GraphModule(module, graph, type(module).__name__))


def _wrapped(module: nn.Module) -> nn.Module:
    wrapper = nn.Sequential()
    wrapper.add_module("layer", module)
    return wrapper


def _with_hooks_of(module: nn.Module, traced: nn.Module) -> nn.Module:
    """A traced module would lose its hooks when it is saved, so a wrapper holds them."""
    if not (module._forward_hooks or module._forward_pre_hooks):
        return traced
    wrapper = _wrapped(traced)
    for table in _HOOK_TABLES:
        setattr(wrapper, table, getattr(module, table))
    return wrapper


def _traced(module: nn.Module) -> fx.Graph:
    """torch.fx reads `forward` from the class, so one that was set on the instance gets a class to be in."""
    kind = type(module)
    forward = vars(module).get("forward")
    try:
        if isinstance(forward, MethodType):
            module.__class__ = type(kind.__name__, (kind,), {"forward": forward.__func__})
        elif forward is not None:
            module.__class__ = type(kind.__name__, (kind,), {"forward": lambda self, x: forward(x)})
        return _OneLevel().trace(module.eval())
    except Exception as error:
        raise ValueError(
            f"torch.fx cannot trace {kind.__name__} to clamp its functions ({error}). "
            "Give sites= that are layers."
        ) from error
    finally:
        module.__class__ = kind


def _function_calls(graph: fx.Graph) -> dict[str, list[Any]]:
    calls: dict[str, list[Any]] = {}
    for node in graph.nodes:
        if node.op == "call_function":
            calls.setdefault(function_name(node.target), []).append(node)
        elif node.op == "call_method":
            calls.setdefault(node.target.strip("_"), []).append(node)
    return calls
