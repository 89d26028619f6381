"""Builds a copy of a PyTorch model with bounds.

A bound becomes a child of its layer, which a hook calls. So every layer keeps its class, its attributes and the
names of its weights, and no code has to be traced.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import fx, nn

from ...faults.sites import Site
from ..bounds import Bound, Bounded, Note, Place
from .adapter import TorchAdapter
from .arrays import to_numpy
from .bounds import bound_kind, bound_layer
from .cloning import clone
from .naming import EXPORTED_KIND
from .observer import INPUT

_RETURNING_TUPLES = (nn.MultiheadAttention, nn.RNNBase)

maxima_drop_nan = False


class _Way(Enum):
    """Best first. Code may look at its ReLUs, or go on with the tensor that it gave to an in-place layer.

    It may also read the padded positions of an `nn.TransformerEncoder`. Nested tensors leave those at zero, but a
    bound does not take such tensors.
    """

    IN_PLACE_OF_RELUS = auto()
    BESIDE_LAYERS = auto()
    WRITING_BACK = auto()
    ZEROING_PADDING = auto()


def is_layer(adapter: TorchAdapter, site: Site) -> bool:
    place = adapter.place_of(site.name)
    return place.function is None and place.owner != INPUT and not place.output


@contextmanager
def calibrating(adapter: TorchAdapter, notes: Mapping[Place, Note]) -> Iterator[None]:
    with ExitStack() as undo:
        for place, note in notes.items():
            layer = adapter.model.get_submodule(adapter.place_of(place.site).owner)
            register = layer.register_forward_pre_hook if place.before else layer.register_forward_hook
            undo.enter_context(register(partial(_show, note)))
        # A watched encoder makes no nested tensors, as the copy will not.
        undo.enter_context(adapter.watched())
        yield


def _show(note: Note, layer: nn.Module, args: tuple[Any, ...], *outputs: Any) -> None:
    """It serves as a hook of either kind. A bound cannot reach a keyword argument, or into other structures."""
    values: Any = (outputs or args or [None])[0]
    if outputs and isinstance(layer, _RETURNING_TUPLES):
        values = values[0]
    if isinstance(values, torch.Tensor) and values.is_floating_point() and values.numel():
        note(to_numpy(torch.stack(torch.aminmax(values))))


def bounded(adapter: TorchAdapter, bounds: Mapping[Place, Bound]) -> Iterator[Bounded]:
    # The calls of one layer have one bound, which was calibrated on them all.
    by_layer = {
        replace(place, site=adapter.place_of(place.site).owner): each for place, each in bounds.items()
    }
    for way in _Way:
        model = _rewritten(adapter.model, by_layer, way)
        yield Bounded(model, [path for path, each in model.named_modules() if bound_kind(each)])


def _rewritten(original: nn.Module, bounds: Mapping[Place, Bound], way: _Way) -> nn.Module:
    """The places are named by the paths of layers."""
    model = clone(original).eval()
    for place, bound in bounds.items():
        layer = model.get_submodule(place.site)
        if way is _Way.IN_PLACE_OF_RELUS and bound.only_zeroes and _is_relu(layer) and not place.before:
            _replace(model, layer, bound_layer(replace(bound, low=0.0)))
        else:
            _attach(layer, bound_layer(bound, in_place=way is _Way.WRITING_BACK), place.before)
    for encoder in model.modules():
        if isinstance(encoder, nn.TransformerEncoder) and getattr(encoder, "use_nested_tensor", False):
            encoder.use_nested_tensor = False
            if way is _Way.ZEROING_PADDING:
                encoder.register_forward_hook(_hook(_on_padding(encoder.norm is not None)), with_kwargs=True)
    if "__reduce_ex__" in vars(model):
        # An exported program is saved as that program, which has no bounds.
        model.__reduce_ex__ = partial(_as_recipe, original, bounds, way)  # type: ignore[method-assign]
    return model


def _as_recipe(original: nn.Module, bounds: Mapping[Place, Bound], way: _Way, protocol: int) -> Any:
    return _rewritten, (original, bounds, way)


def _is_relu(layer: nn.Module) -> bool:
    is_changed = layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer)
    return (type(layer) is nn.ReLU or vars(layer).get(EXPORTED_KIND) == "ReLU") and not is_changed


def _replace(model: nn.Module, layer: nn.Module, new: nn.Module) -> None:
    """A shared layer has several paths."""
    for path, each in list(model.named_modules(remove_duplicate=False)):
        if each is layer:
            model.set_submodule(path, new)


def _attach(layer: nn.Module, bound: nn.Module, before: bool) -> None:
    name = "input_bound" if before else "bound"
    while hasattr(layer, name):
        name += "_"
    layer.add_module(name, bound)
    if before:
        layer.register_forward_pre_hook(_hook(_on_first_argument(name)))
    elif isinstance(layer, _RETURNING_TUPLES):
        layer.register_forward_hook(_hook(_on_first_output(name)))
    elif not isinstance(layer, nn.Sequential):
        layer.register_forward_hook(_hook(_on_output(name)))


# These call `forward` directly, which spares a small model a twentieth of its time.


def _on_first_argument(name: str) -> Callable[..., Any]:
    return lambda layer, args: (getattr(layer, name).forward(args[0]),) + args[1:]  # noqa: RUF005


def _on_first_output(name: str) -> Callable[..., Any]:
    return lambda layer, args, output: (getattr(layer, name).forward(output[0]), output[1])


def _on_output(name: str) -> Callable[..., Any]:
    return lambda layer, args, output: getattr(layer, name).forward(output)


def _on_padding(has_norm: bool) -> Callable[..., Any]:
    def zeroed(encoder: Any, args: Any, kwargs: Any, output: Any) -> Any:
        padded = kwargs.get("src_key_padding_mask", args[-1]).ne(0).unsqueeze(-1)
        if has_norm:
            return torch.where(padded, encoder.norm(torch.zeros_like(output)), output)
        return output.masked_fill(padded, 0)

    return zeroed


def _hook(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function as generated code, which is saved with the model."""
    graph = fx.Tracer().trace(function)
    # The tracer's class would otherwise be saved too.
    graph._tracer_cls = None
    return fx.GraphModule(nn.Module(), graph, "BoundHook").forward
