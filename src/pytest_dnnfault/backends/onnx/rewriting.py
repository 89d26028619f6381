"""Builds a copy of an ONNX model with bounds."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...faults.sites import Site
from ..bounds import Bound, Bounded, Note, Place
from .adapter import OnnxAdapter
from .bounds import DOMAIN, function_of
from .model import OnnxModel

_FIRST_WITH_FUNCTIONS = 8

maxima_drop_nan = True


def is_layer(adapter: OnnxAdapter, site: Site) -> bool:
    return site.name in adapter.model.network.maker


def calibrating(adapter: OnnxAdapter, notes: Mapping[Place, Note]) -> AbstractContextManager[object]:
    return adapter.tampered({place.site: note for place, note in notes.items()})


def bounded(adapter: OnnxAdapter, bounds: Mapping[Place, Bound]) -> Iterator[Bounded]:
    builder = _Builder(adapter.model)
    types = {site.name: site.dtype for site in adapter.sites}
    names = [builder.add(place.site, types[place.site], bound) for place, bound in bounds.items()]
    yield Bounded(OnnxModel(builder.proto, libraries=adapter.model.libraries), names)


class _Builder:
    """It appends its nodes. Reading the model puts them in running order."""

    def __init__(self, model: OnnxModel) -> None:
        self.proto = model.to_proto()
        self.proto.ir_version = max(self.proto.ir_version, _FIRST_WITH_FUNCTIONS)
        self.proto.opset_import.append(helper.make_opsetid(DOMAIN, 1))
        self._opset = model.opsets.get("", 0)
        self._graph = self.proto.graph
        self._outputs = model.network.outputs
        self._names = {*model.network.maker, *model.network.stored, *model.network.inputs}
        self._makers = {name: node for node in self._graph.node for name in node.output}

    def add(self, tensor: str, dtype: str, bound: Bound) -> str:
        """Gives the name of the bound's result. An output of the model keeps its own."""
        maker = self._makers[tensor]
        given = tensor
        result = tensor
        if maker.op_type == "Relu" and bound.only_zeroes:
            maker.CopyFrom(self._node(replace(bound, low=0.0), dtype, maker.input[0], result))
            return result
        if tensor in self._outputs:
            given = self._unused(f"{tensor}_unbounded")
            maker.output[list(maker.output).index(tensor)] = given
        else:
            result = self._unused(f"{tensor}_bound")
            for reader in self._graph.node:
                reader.input[:] = [result if name == tensor else name for name in reader.input]
        self._graph.node.append(self._node(bound, dtype, given, result))
        return result

    def _node(self, bound: Bound, dtype: str, given: str, result: str) -> onnx.NodeProto:
        function = function_of(bound, self._opset)
        if function not in self.proto.functions:
            self.proto.functions.append(function)
        numbers = {name: np.array(getattr(bound, name), dtype) for name in ("low", "high", "fill")}
        numbers["most"] = np.array(bound.most, np.float32)
        constants = [self._constant(f"{result}_{name}", numbers[name]) for name in function.input[1:]]
        return helper.make_node(function.name, [given, *constants], [result], domain=DOMAIN)

    def _constant(self, stem: str, number: np.ndarray) -> str:
        name = self._unused(stem)
        self._graph.node.append(
            helper.make_node("Constant", [], [name], value=numpy_helper.from_array(number))
        )
        return name

    def _unused(self, name: str) -> str:
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name
