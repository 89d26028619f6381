"""Finds what a PyTorch model stores and uses, but no fault can strike."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from ...faults.sites import ACTIVATIONS, WEIGHTS
from ..dependence import downstream
from ..protocol import Uncovered
from .deprecated_int8 import scale_count, unpacked
from .naming import only_moves, views_of_integers
from .observer import INPUT, tensors_in
from .state import held_tensors
from .trace import Trace
from .weights import Weights, path

_SCALE_AND_ZERO_POINT_BITS = 64


def uncovered_weights(
    model: nn.Module, weights: Weights, trace: Trace, live: Collection[int]
) -> Iterator[Uncovered]:
    """Weights of other types, the scales of packed layers, and arrays that are no parameter or buffer."""
    attributes = {id(tensor): name for name, tensor in held_tensors(model)}
    for op in (trace.ops[number] for number in sorted(live) if number >= 0):
        if op.name == "packed":
            yield _packed_rest(op.owner, op.function)
        for leaf in op.leaves:
            if isinstance(leaf, torch.ScriptObject):
                yield Uncovered(f"the packed weights of {op.title}", WEIGHTS, _all_bits(leaf.__getstate__()))
            if not isinstance(leaf, torch.Tensor | np.ndarray):
                continue
            if id(leaf) in weights.names:
                for name, tensor in weights.of_other_types(leaf):
                    yield Uncovered(name, WEIGHTS, _bits(tensor))
            # A single number is as much part of the code as a literal is.
            elif math.prod(leaf.shape) > 1:
                name = attributes.get(id(leaf), f"the constant of {op.title}")
                yield Uncovered(name, WEIGHTS, _bits(leaf))


def uncovered_activations(
    trace: Trace, live: Collection[int], layers: Collection[int], struck: Collection[int], batch_size: int
) -> Iterator[Uncovered]:
    """Activations that no site stands for.

    They include what layers compute without the inputs, as a text tower does from stored prompts.

    Args:
        trace: A forward pass.
        live: The operations that reach the output.
        layers: Those that make the output of a layer.
        struck: Those that sites stand for.
        batch_size: The samples in the pass.
    """
    from_inputs = [number for number, op in enumerate(trace.ops) if op.origins.activations]
    activations = downstream(trace.links(), [*from_inputs, *layers])
    for number in sorted(activations.intersection(live).difference(struck, views_of_integers(trace))):
        op = trace.ops[number]
        if op.name != INPUT and not only_moves(op):
            bits = 8 * op.like.element_size() * math.prod(op.shape)
            if op.origins.inputs:
                bits //= batch_size
            yield Uncovered(op.title, ACTIVATIONS, bits)


def _bits(array: torch.Tensor | np.ndarray) -> int:
    return 8 * array.itemsize * math.prod(array.shape)


def _all_bits(tree: object) -> int:
    return sum(map(_bits, tensors_in(tree)))


def _packed_rest(owner: str, module: Any) -> Uncovered:
    """What a packed layer stores beyond its sites."""
    stored = unpacked(module)
    if not isinstance(stored, tuple):
        return Uncovered(f"the packed weights of {owner}", WEIGHTS, _all_bits(stored))
    weight, _ = stored
    # One pair is the output's.
    pairs = 1 + scale_count(weight)
    return Uncovered(path(owner, "scales"), WEIGHTS, _SCALE_AND_ZERO_POINT_BITS * pairs)
