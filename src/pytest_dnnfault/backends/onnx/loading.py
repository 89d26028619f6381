"""Reads an ONNX file as plain data."""

import graphlib
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError, Message
from onnx.inliner import inline_selected_functions

from .bounds import DOMAIN
from .operators import operands_of


def read_model(source: Any) -> onnx.ModelProto:
    """A copy of its own, with all data in it, its functions written out, and its nodes in running order."""
    if isinstance(source, str | PathLike):
        model = _from_file(Path(source))
    else:
        model = onnx.ModelProto()
        model.CopyFrom(source)
    # ONNX Runtime would look for these wherever their entries point.
    for tensor in tensors_in(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError(
                f"The tensor {tensor.name!r} lies in another file, and was not loaded. Give the model's path."
            )
    if model.graph.sparse_initializer:
        raise ValueError("The model has sparse initializers, which faults cannot strike. Store them dense.")
    # A bound stays one operation.
    if inlined := [(each.domain, each.name) for each in model.functions if each.domain != DOMAIN]:
        model = inline_selected_functions(model, inlined)
    _sort(model.graph)
    return model


def _from_file(path: Path) -> onnx.ModelProto:
    if not path.is_file():
        raise FileNotFoundError(f"There is no model file at {path}.")
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise ValueError(f"{path} is damaged, or is no ONNX file: {error}") from error
    if not model.graph.output:
        raise ValueError(f"{path} is damaged, or is no ONNX file: it holds no graph with an output.")
    try:
        # It refuses a location outside the folder, and links.
        onnx.load_external_data_for_model(model, str(path.parent))
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        raise ValueError(
            f"The external data of {path} cannot be read. It must be whole, and in plain files within the "
            f"model's folder. {error}"
        ) from error
    return model


def tensors_in(message: Message) -> Iterator[onnx.TensorProto]:
    """At any depth."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for part in [value] if isinstance(value, Message) else value:
                yield from tensors_in(part)


def _sort(graph: onnx.GraphProto) -> None:
    """The format asks for this order, but ONNX Runtime does not, and so some tools do not keep it."""
    nodes: Sequence[onnx.NodeProto] = list(graph.node)
    maker = {name: number for number, node in enumerate(nodes) for name in node.output if name}
    needs = {
        number: [maker[name] for name in operands_of(node) if name in maker]
        for number, node in enumerate(nodes)
    }
    if all(earlier < number for number, needed in needs.items() for earlier in needed):
        return
    try:
        order = list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        raise ValueError("The ONNX model is damaged: its graph has a cycle.") from error
    graph.node.extend([nodes[number] for number in order])
    del graph.node[: len(nodes)]
