"""Copies a PyTorch model."""

import copy
from types import FunctionType
from typing import Any

import torch
from torch import nn

from ..closures import rebound


def clone(model: nn.Module) -> nn.Module:
    """A deep copy whose hooks and other functions refer to the copy's own layers."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        for value in vars(module).values():
            # Pruning and weight norm keep a computed weight, which refuses to be copied.
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    twin = copy.deepcopy(model, memo)
    parts = {id(each) for each in [*model.modules(), *model.parameters(), *model.buffers()]}

    def copy_of(value: Any) -> Any:
        if isinstance(value, FunctionType):
            return rebound(value, lambda each: id(each) in parts, copy_of)
        return copy.deepcopy(value, memo)

    for module in twin.modules():
        tables: list[dict[Any, Any]] = [vars(module), module._forward_pre_hooks, module._forward_hooks]
        for table in tables:
            for key, value in list(table.items()):
                if isinstance(value, FunctionType):
                    table[key] = copy_of(value)
    return twin
