"""Reads the arguments of a script's call of its model."""

import inspect
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor, nn

from .loading import open_model


def tensor_arguments(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Sequence[Tensor], tuple[str, ...] | None]:
    """Of a call, and their names if they need any. Any other argument has to have its default value."""
    if not kwargs and all(isinstance(each, Tensor) for each in args):
        return args, None
    parameters = inspect.signature(open_model(model).forward).parameters
    names = [name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    if len(args) > len(names):
        raise TypeError("forward has no names for them")
    tensors = {}
    for name, value in [*zip(names, args, strict=False), *kwargs.items()]:
        if isinstance(value, Tensor):
            tensors[name] = value
        elif name not in parameters or not _is_default(value, parameters[name].default):
            raise TypeError(f"{name!r} is of type {type(value).__name__}, not a tensor")
    by_position = tensors.keys().isdisjoint(kwargs) and list(tensors) == names[: len(tensors)]
    return list(tensors.values()), None if by_position else tuple(tensors)


def _is_default(value: object, default: object) -> bool:
    return value is default or (isinstance(value, int | float | str) and value == default)


def identity_of(inputs: object) -> Hashable:
    """Equal for two views of the same part of one tensor, which PyTorch has not written to in between."""
    if not isinstance(inputs, Tensor):
        return None
    base = inputs._base
    version = None if inputs.is_inference() else inputs._version
    # A live object has one plain weak reference, so the references are identical and no tensors get compared.
    return weakref.ref(inputs if base is None else base), inputs.storage_offset(), inputs.shape, version
