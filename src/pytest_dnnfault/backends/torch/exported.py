"""Turns an exported program back into a tree of modules that takes batches of any size."""

import warnings
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from ..outputs import pick_output
from .observer import tensors_in

_aten = torch.ops.aten
_RESHAPES = (_aten.view.default, _aten.reshape.default, _aten._unsafe_view.default)
# As a share of the largest output. Loose enough for half precision, while mixed-up samples differ by far more.
_ROUNDING = 1e-2


class _Expander:
    """Expands a tensor, such as a class token, to the size of the batch that is running."""

    def __init__(self) -> None:
        self.size = 0

    def note_batch(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.size = len(tensors_in((args, kwargs))[0])

    def expand(self, tensor: torch.Tensor, shape: list[int]) -> torch.Tensor:
        return tensor.expand(self.size, *shape[1:])


def module_of(program: ExportedProgram) -> nn.Module:
    """Sites keep the module paths of the original model."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = torch.export.unflatten(program)
    module.check_input_constraints = False
    names = set(program.graph_signature.user_inputs)
    example = next(node.meta["val"] for node in program.graph.nodes if node.name in names)
    batch = example.shape[0]
    # A program with a dynamic batch has a symbol here, and needs no change.
    if isinstance(batch, int):
        expander = _Expander()
        module.register_forward_pre_hook(expander.note_batch, with_kwargs=True)
        for child in module.modules():
            graph = getattr(child, "graph", None)
            if isinstance(graph, fx.Graph):
                _free_batch(graph, batch, expander)
        _check(module, program)
    return module


def _free_batch(graph: fx.Graph, batch: int, expander: _Expander) -> None:
    """Remove the example's batch size from the shapes that the program spells out."""
    for node in graph.nodes:
        if node.target in _RESHAPES:
            shape = node.meta["val"].shape
            if shape and shape[0] % batch == 0:
                node.update_arg(1, [-1, *shape[1:]])
        elif node.target is _aten.expand.default and node.args[1][0] == batch:
            node.target = expander.expand


def _check(module: nn.Module, program: ExportedProgram) -> None:
    """A batch with one more sample must give the program's own outputs."""

    def extended(tensor: torch.Tensor) -> torch.Tensor:
        return torch.cat([tensor, tensor[:1]])

    args, kwargs = program.example_inputs
    try:
        with torch.no_grad():
            expected = extended(pick_output(program.module()(*args, **kwargs)))
            args, kwargs = pytree.tree_map_only(torch.Tensor, extended, (args, kwargs))
            found = pick_output(module(*args, **kwargs))
            tolerance = _ROUNDING * float(expected.abs().max())
            torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
    except (AssertionError, RuntimeError) as error:
        raise ValueError(
            "This exported program works for one batch size only. Export it in eval mode, with "
            "dynamic_shapes={0: torch.export.Dim.DYNAMIC} for each input."
        ) from error
