"""An ONNX graph as a list of operations, which run one by one on tensors that go by their names."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from ...columns import Array
from ..bounds import MONITOR
from ..dependence import Link, downstream, upstream
from .bounds import bound_kind
from .operators import (
    BLIND,
    KNOWN_DOMAINS,
    SIZING_SLOTS,
    attributes_of,
    nested,
    operands_of,
    subgraphs_of,
)
from .runtime import Kernel, Runtime, Value

# Sees each tensor as it is made, before anything reads it, and gives the one to go on with.
Visitor = Callable[[str, Value], Value]


@dataclass(frozen=True)
class Operation:
    """`kernel` takes the tensors that it `reads`, and gives those that it `makes`."""

    node: onnx.NodeProto
    reads: Sequence[str]
    makes: Sequence[str]
    kernel: Kernel

    @property
    def kind(self) -> str:
        return bound_kind(self.node) or str(self.node.op_type)

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return attributes_of(self.node)

    @property
    def title(self) -> str:
        """How messages name it."""
        return f"the {self.kind} that makes {self.makes[0]!r}"

    def input_at(self, slot: int) -> str:
        """Empty for one that is left out."""
        return str(self.node.input[slot]) if slot < len(self.node.input) else ""

    @property
    def sizing_inputs(self) -> list[str]:
        """Those whose values may decide the sizes of its outputs."""
        inner = list(nested(self.node))[1:]
        is_opaque = self.node.domain not in KNOWN_DOMAINS or (subgraphs_of(self.node) and self.kind != "If")
        if is_opaque or any(each.op_type in ("NonZero", "NonMaxSuppression", "Loop") for each in inner):
            return list(self.reads)
        return list(filter(None, map(self.input_at, SIZING_SLOTS.get(self.kind, ()))))


class Network:
    """What a model computes.

    Attributes:
        stored: The initializers and constants, which faults are written into.
        packed: Those of types that NumPy lacks, such as int4. They are built into their readers' sessions.
        literals: The names of the constants with one number, which are code rather than weights.
    """

    def __init__(self, model: onnx.ModelProto, runtime: Runtime) -> None:
        graph = model.graph
        self._monitors = True
        tensors = {each.name: each for each in graph.initializer}
        constants = {node.output[0]: node.attribute[0].t for node in graph.node if _holds_a_tensor(node)}
        self.stored: dict[str, Array] = {}
        self.packed: dict[str, onnx.TensorProto] = {}
        for name, tensor in (tensors | constants).items():
            values = numpy_helper.to_array(tensor)
            if values.dtype.kind in "biufO" and values.dtype.isbuiltin != 2:
                self.stored[name] = np.array(values)
            else:
                self.packed[name] = numpy_helper.from_array(values, name)
        self.literals = {
            name for name in constants.keys() & self.stored.keys() if self.stored[name].size == 1
        }
        self.inputs = [each.name for each in graph.input if each.name not in tensors]
        self.outputs = [each.name for each in graph.output]
        self.operations = [self._operation(node, runtime) for node in graph.node if not _holds_a_tensor(node)]
        self.maker = {name: each for each in self.operations for name in each.makes}
        self.readers: defaultdict[str, list[Operation]] = defaultdict(list)
        for each in self.operations:
            for name in each.reads:
                self.readers[name].append(each)

    def _operation(self, node: onnx.NodeProto, runtime: Runtime) -> Operation:
        operands = operands_of(node)
        built_in = {name: self.packed[name] for name in operands if name in self.packed}
        reads = [name for name in operands if name not in built_in]
        kernel = runtime.kernel(node, built_in)
        if bound_kind(node) == MONITOR:
            kernel = partial(self._monitored, kernel)
        return Operation(node, reads, list(filter(None, node.output)), kernel)

    def _monitored(self, kernel: Kernel, values: Value, *limits: Value) -> list[Value]:
        return kernel(values, *limits) if self._monitors else [values.copy()]

    @contextmanager
    def unmonitored(self) -> Iterator[None]:
        self._monitors = False
        try:
            yield
        finally:
            self._monitors = True

    def links(self) -> list[Link[str]]:
        """How values flow. None flows through an operation that only reads a shape."""
        return [Link(() if each.kind in BLIND else each.reads, each.makes) for each in self.operations]

    @cached_property
    def varying(self) -> set[str]:
        """The tensors whose values follow from those of the inputs."""
        return downstream(self.links(), self.inputs)

    def needed_for(self, names: Iterable[str], known: Collection[str] = ()) -> list[Operation]:
        """The operations that make these tensors, when the `known` ones are given."""
        return self.among(self.operations, names, known)

    def among(
        self, operations: Sequence[Operation], names: Iterable[str], known: Collection[str] = ()
    ) -> list[Operation]:
        """Those of the operations that these tensors need."""
        links = [Link(each.reads, [name for name in each.makes if name not in known]) for each in operations]
        return [operations[number] for number in sorted(upstream(links, names).links)]

    def sized_by_values(self, operations: Iterable[Operation]) -> Operation | None:
        """The first of these whose path or sizes may depend on the inputs' values."""
        return next((each for each in operations if self.varying.intersection(each.sizing_inputs)), None)

    def after_sizing(self) -> set[str]:
        """The tensors whose shapes, or whose values by way of shapes, may depend on the inputs' values."""
        sized = [each for each in self.operations if self.sized_by_values([each])]
        links = [Link(each.reads, each.makes) for each in self.operations]
        return downstream(links, (name for each in sized for name in each.makes))

    def run(
        self,
        operations: Sequence[Operation],
        given: Mapping[str, Value],
        wanted: Collection[str],
        visit: Visitor = lambda name, value: value,
    ) -> dict[str, Value]:
        """The `wanted` tensors. Any other is dropped after its last reader."""
        values = self.stored | {name: visit(name, value) for name, value in given.items()}
        last_reader = {name: each for each in operations for name in each.reads}
        for each in operations:
            results = each.kernel(*(values[name] for name in each.reads))
            for name, result in zip(each.makes, results, strict=True):
                values[name] = visit(name, result)
            for name in each.reads:
                if last_reader[name] is each and name not in wanted:
                    del values[name]
        return {name: values[name] for name in wanted}


def _holds_a_tensor(node: onnx.NodeProto) -> bool:
    return bool(node.op_type == "Constant" and node.attribute and node.attribute[0].name == "value")
