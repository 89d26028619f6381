"""Runs recorded operations again, on a batch of any size."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from ..graph import CaptureError
from .observer import tensors_in
from .trace import Op, Ref

# A tensor has a method of each of these names that returns what the in-place form writes.
_WITH_PLAIN_FORM = ("add", "sub", "mul", "div", "relu", "sigmoid", "tanh", "clamp")


@dataclass(frozen=True)
class Sized:
    """A whole number that grows with the batch. The 8 of `x.view(8, -1)` for two samples, 12 for three, is 4 each."""

    per_sample: int
    offset: int


def generalised(of_two: Op, of_three: Op) -> Op:
    """One operation from its records in batches of two and three."""
    if (of_two.name, len(of_two.leaves)) != (of_three.name, len(of_three.leaves)):
        raise CaptureError("its operations depend on the batch size")
    leaves = [_generalised(two, three) for two, three in zip(of_two.leaves, of_three.leaves, strict=True)]
    return _out_of_place(replace(of_two, leaves=leaves))


def _generalised(two: Any, three: Any) -> Any:
    if type(two) is int and type(three) is int and two != three:
        per_sample = three - two
        return Sized(per_sample, offset=two - 2 * per_sample)
    if isinstance(two, slice) and isinstance(three, slice):
        start = _generalised(two.start, three.start)
        stop = _generalised(two.stop, three.stop)
        return slice(start, stop, _generalised(two.step, three.step))
    if isinstance(two, torch.Size) and isinstance(three, torch.Size):
        return tuple(map(_generalised, two, three))
    if not _same_constant(two, three):
        raise CaptureError("it computes with values from outside PyTorch, or from the batch size")
    return two


def _same_constant(two: Any, three: Any) -> bool:
    if isinstance(two, torch.Tensor) and isinstance(three, torch.Tensor):
        return two is three or (two.shape == three.shape and torch.equal(two, three))
    if isinstance(two, np.ndarray) and isinstance(three, np.ndarray):
        return np.array_equal(two, three)
    # Packed weights cannot be compared.
    if two is three or isinstance(two, torch.ScriptObject):
        return True
    return type(two) is type(three) and bool(two == three)


def _out_of_place(op: Op) -> Op:
    """Swap in an equal call that needs neither a copy of its input nor one memory layout."""
    if op.name in ("view", "unsafe_view") and not any(isinstance(leaf, torch.dtype) for leaf in op.leaves):
        return replace(op, function=torch.Tensor.reshape)
    if op.written == (0,):
        args, kwargs = arguments(op)
        if kwargs.get("inplace"):
            leaves, structure = pytree.tree_flatten((args, {**kwargs, "inplace": False}))
            return replace(op, leaves=leaves, structure=structure, written=())
        if op.name in _WITH_PLAIN_FORM and "out" not in kwargs:
            return replace(op, function=getattr(torch.Tensor, op.name), written=())
    return op


def arguments(op: Op, leaves: Sequence[Any] | None = None) -> tuple[Sequence[Any], dict[str, Any]]:
    """The call's positional and keyword arguments, made of its own leaves or of others in their place."""
    args, kwargs = pytree.tree_unflatten(op.leaves if leaves is None else leaves, op.structure)
    return args, kwargs


def evaluate(ops: Sequence[Op], number: int, known: Mapping[int, torch.Tensor], count: int) -> torch.Tensor:
    """The result of an operation. What it needs beyond `known` does not depend on the inputs."""
    values = dict(known)

    def resolve(leaf: Any) -> Any:
        if isinstance(leaf, Ref):
            if leaf.op not in values:
                values[leaf.op] = _call(ops[leaf.op], [resolve(each) for each in ops[leaf.op].leaves])
            return values[leaf.op]
        if isinstance(leaf, Sized):
            return leaf.per_sample * count + leaf.offset
        if isinstance(leaf, slice):
            return slice(resolve(leaf.start), resolve(leaf.stop), resolve(leaf.step))
        if isinstance(leaf, tuple):
            return tuple(map(resolve, leaf))
        return leaf

    try:
        result: torch.Tensor = resolve(Ref(number))
        return result
    finally:
        # The closure refers to itself, which would keep large tensors until the next collection.
        values.clear()


def _call(op: Op, leaves: list[Any]) -> torch.Tensor:
    if op.function is None:
        aliased: torch.Tensor = leaves[0]
        return aliased
    # Other operations, and later trials, read the same tensors.
    for slot in op.written:
        leaves[slot] = leaves[slot].clone()
    args, kwargs = arguments(op, leaves)
    function = op.function.forward if isinstance(op.function, nn.Module) else op.function
    with _autocast_as_traced(op):
        result = function(*args, **kwargs)
    # An assignment returns nothing, and its result is the tensor that it wrote to.
    outputs = tensors_in(result) or [leaves[op.written[0]]]
    return outputs[op.output]


def _autocast_as_traced(op: Op) -> AbstractContextManager[object]:
    device = op.like.device.type
    if op.autocast is None and not torch.is_autocast_enabled(device):
        return nullcontext()
    return torch.autocast(device, op.autocast, enabled=op.autocast is not None, cache_enabled=False)
