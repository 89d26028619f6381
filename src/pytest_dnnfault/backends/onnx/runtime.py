"""Has ONNX Runtime compute whole graphs, and single nodes.

It only runs graphs, so a node becomes a graph of its own, whose inputs have types and no shapes. Weights are
inputs too. So all 3x3 convolutions of a model share one session, and a fault in a weight needs no new one.
"""

import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from ...columns import Array
from .operators import WITH_KERNELS, operands_of, subgraphs_of

# An array, or the list of arrays that ONNX calls a sequence.
Value = Any
# Takes the operands of a node in order, and gives its outputs.
Kernel = Callable[..., list[Value]]

# What a kernel raises when it does not take the values that it gets.
REFUSALS = (errors.RuntimeException, errors.InvalidArgument, errors.Fail)

# Each session has threads of its own, and a model has tens of sessions.
_MOST_THREADS = 8
_ONLY_FATAL_LOGS = 4
_OWN_OPSETS = {"": 17, "com.microsoft": 1}
_OWN_IR_VERSION = 9


class Runtime:
    """Serves nodes of one set of operator versions. `libraries` and `functions` hold further operators."""

    def __init__(
        self,
        opsets: Mapping[str, int] = _OWN_OPSETS,
        ir_version: int = _OWN_IR_VERSION,
        libraries: Sequence[str] = (),
        functions: Sequence[onnx.FunctionProto] = (),
    ) -> None:
        self._opsets = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
        # Before version 4, every initializer had to be an input too.
        self._ir_version = max(ir_version, 4)
        self._libraries = libraries
        self._functions = functions
        self._sessions: dict[Hashable, Any] = {}

    def session(self, model: onnx.ModelProto, *, threaded: bool = True) -> Any:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = min(os.cpu_count() or 1, _MOST_THREADS) if threaded else 1
        # Otherwise the threads of one session keep the cores busy while the next one runs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # An arena would keep the memory of each session's largest batch.
        options.enable_cpu_mem_arena = False
        options.enable_mem_pattern = False
        # Errors are raised, and need no log.
        options.log_severity_level = _ONLY_FATAL_LOGS
        for library in self._libraries:
            options.register_custom_ops_library(library)
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def kernel(self, node: onnx.NodeProto, built_in: Mapping[str, onnx.TensorProto] | None = None) -> Kernel:
        """The function takes the node's operands, apart from those that are `built_in` to its session."""
        built_in = built_in or {}
        if not built_in and not subgraphs_of(node):
            node = _anonymous(node)
        names = [name for name in operands_of(node) if name not in built_in]
        outputs = list(filter(None, node.output))
        # Only a node without tensors of its own can share its session.
        sessions = {} if built_in else self._sessions
        description = node.SerializeToString()

        def run(*operands: Value) -> list[Value]:
            key = (description, *map(_type_of, operands))
            if key not in sessions:
                inputs = list(map(_declared, names, operands))
                results = [onnx.ValueInfoProto(name=name) for name in outputs]
                graph = helper.make_graph([node], "node", inputs, results, list(built_in.values()))
                model = helper.make_model(
                    graph, opset_imports=self._opsets, ir_version=self._ir_version, functions=self._functions
                )
                sessions[key] = self.session(model, threaded=node.op_type in WITH_KERNELS)
            results_now: list[Value] = sessions[key].run(outputs, dict(zip(names, operands, strict=True)))
            return results_now

        return run

    def operator(self, name: str, operands: int, **attributes: Any) -> Callable[..., Array]:
        """For one of ONNX's own with one output."""
        kernel = self.kernel(
            helper.make_node(name, list(map(str, range(operands))), ["result"], **attributes)
        )
        return lambda *values: kernel(*values)[0]


def _anonymous(node: onnx.NodeProto) -> onnx.NodeProto:
    """The same operation, with its tensors numbered."""
    operands = {name: f"operand{number}" for number, name in enumerate(operands_of(node))}
    inputs = [operands.get(name, "") for name in node.input]
    outputs = [name and f"result{number}" for number, name in enumerate(node.output)]
    return onnx.NodeProto(
        op_type=node.op_type, domain=node.domain, input=inputs, output=outputs, attribute=node.attribute
    )


def _type_of(value: Value) -> Hashable:
    if isinstance(value, list):
        return "sequence", value[0].dtype if value else np.dtype(np.float32)
    dtype: np.dtype[Any] = value.dtype
    return dtype


def _declared(name: str, value: Value) -> onnx.ValueInfoProto:
    kind = _type_of(value)
    if isinstance(kind, tuple):
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(kind[1]), None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)
