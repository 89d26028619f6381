"""Turns an exported program back into a tree of modules that takes batches of any size."""

import warnings

import torch
from torch import fx, nn
from torch.export import ExportedProgram

_aten = torch.ops.aten
_SHAPED = (_aten.view.default, _aten.reshape.default, _aten._unsafe_view.default)


def module_of(program: ExportedProgram) -> nn.Module:
    """Sites keep the module paths of the original model."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        module = torch.export.unflatten(program)
    module.check_input_constraints = False
    names = set(program.graph_signature.user_inputs)
    example = next(node.meta["val"] for node in program.graph.nodes if node.name in names)
    if isinstance(batch := example.shape[0], int):
        for child in module.modules():
            if isinstance(graph := getattr(child, "graph", None), fx.Graph):
                _free_batch(graph, batch)
                if (compiled := getattr(child, "graph_module", None)) is not None:
                    compiled.recompile()
    return module


def _free_batch(graph: fx.Graph, batch: int) -> None:
    """Remove the example's batch size from reshapes, in which it is a multiple of the first axis."""
    for node in list(graph.nodes):
        if node.target in _SHAPED and node.args[1] and -1 not in node.args[1][:1]:
            shape = list(node.meta["val"].shape)
            if shape[0] % batch == 0:
                node.update_arg(1, [-1, *shape[1:]])
