"""Finds what a PyTorch model stores and uses, but no fault can strike."""

import math
from collections.abc import Collection, Iterator

import numpy as np
import torch
from torch import nn

from ...formats import FORMATS
from ...sites import ACTIVATIONS, WEIGHTS
from ..interface import Uncovered
from .arrays import dtype_name
from .naming import only_moves
from .observer import INPUT
from .state import held_tensors
from .trace import Trace
from .weights import Weights, path


def uncovered_weights(
    model: nn.Module, weights: Weights, trace: Trace, live: Collection[int]
) -> Iterator[Uncovered]:
    """Weights of other types, the scales of packed layers, and arrays that are no parameter or buffer."""
    attributes = {id(tensor): name for name, tensor in held_tensors(model)}
    for op in (trace.ops[number] for number in sorted(live) if number >= 0):
        if isinstance(op.function, nn.Module):
            yield Uncovered(path(op.owner, "scales"), WEIGHTS, _scale_bits(op.function))
        for leaf in op.leaves:
            if not isinstance(leaf, torch.Tensor | np.ndarray):
                continue
            if id(leaf) in weights.names:
                assert isinstance(leaf, torch.Tensor)
                if dtype_name(leaf) not in FORMATS:
                    yield Uncovered(weights.names[id(leaf)], WEIGHTS, _bits(leaf))
            # A single number is as much part of the code as a literal is.
            elif math.prod(leaf.shape) > 1:
                name = attributes.get(id(leaf), f"the constant of {op.title}")
                yield Uncovered(name, WEIGHTS, _bits(leaf))


def uncovered_activations(
    trace: Trace, live: Collection[int], struck: Collection[int], batch_size: int
) -> Iterator[Uncovered]:
    """Results that follow from activations, where the `struck` operations are those that sites stand for."""
    for number in sorted(set(live) - set(struck) - {-1}):
        op = trace.ops[number]
        if op.origins.activations and op.name != INPUT and not only_moves(op):
            bits = 8 * op.like.element_size() * math.prod(op.shape) // batch_size
            yield Uncovered(op.title, ACTIVATIONS, bits)


def _bits(array: torch.Tensor | np.ndarray) -> int:
    return 8 * array.itemsize * math.prod(array.shape)


def _scale_bits(module: nn.Module) -> int:
    """A scale and a zero point of 32 bits each, for the output and for the weight or each of its channels."""
    weight = module._weight_bias()[0]  # type: ignore[operator]
    per_channel = weight.is_quantized and weight.qscheme() != torch.per_tensor_affine
    return 64 * (1 + (len(weight) if per_channel else 1))
