"""Tells which of a PyTorch model's weights its user has frozen."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from ..learning import FROZEN, TRACKED, TRAINED


def roles_of(model: nn.Module, tensors: Sequence[torch.Tensor]) -> list[str]:
    """A buffer has no flag of its own. It is frozen with its layer's parameters, or else with the latest before it.

    So are the statistics of a norm that alone is in inference mode, after a layer that is in training mode.
    """
    roles: dict[int, str] = {}
    learns = True
    latest = model
    for module in model.modules():
        is_held = isinstance(module, _NormBase) and not module.training and latest.training
        if parameters := list(module.parameters(recurse=False)):
            learns = any(each.requires_grad for each in parameters)
            latest = module
        roles |= {id(each): TRAINED if each.requires_grad else FROZEN for each in parameters}
        role = TRACKED if learns and not is_held else FROZEN
        roles |= {id(each): role for each in module.buffers(recurse=False)}
    return [roles[id(tensor)] for tensor in tensors]
