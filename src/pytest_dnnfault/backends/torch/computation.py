"""Digests a trace: every call with the values of its arguments, whatever global or attribute they came from."""

from types import EllipsisType, NoneType
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn

from ..protocol import Computation
from .arrays import to_numpy
from .deprecated_int8 import scales_of
from .joining import joined
from .trace import Op, Ref, Trace

# The code behind these changes only with PyTorch's version.
_OWN_OPERATORS = ("aten::", "prims::", "quantized::", "quantized_decomposed::")
# The text of each of these is exact and whole.
_LITERALS = (
    *(bool, int, float, complex, str, NoneType, EllipsisType, range, Ref, np.generic, np.dtype),
    *(torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format),
)


def computation_of(trace: Trace, weight_names: dict[int, str]) -> Computation:
    """`weight_names` maps the ids of weights, whose values are digested elsewhere, to their names."""
    digester = _Digester(weight_names)
    for op in trace.ops:
        digester.add_op(op)
    digester.add(trace.output)
    digester.add(trace.obstacle)
    complete = digester.complete and trace.obstacle is None
    return Computation(digester.state.hexdigest(), complete, trace.steered or bool(trace.steering_weights))


class _Digester:
    def __init__(self, weight_names: dict[int, str]) -> None:
        self.state = xxhash.xxh3_128()
        self.complete = True
        self._weight_names = weight_names

    def add_op(self, op: Op) -> None:
        self.add([op.owner, op.name, op.output, op.shape, op.like, op.autocast, op.leaves])
        # Which leaves are positional, and the keywords of the others.
        self.add(str(op.structure))
        if op.name == "bound":
            self.add(op.function.code)
        elif op.name == "packed":
            self._add_packed(op.function)
        elif op.function is not None:
            self._add_function(op.function)

    def add(self, value: Any) -> None:
        if isinstance(value, _LITERALS) or type(value).__name__ == "qscheme":
            self.state.update(f"{value!r};".encode())
        elif isinstance(value, torch.Tensor):
            self._add_tensor(value)
        elif isinstance(value, np.ndarray) and value.dtype != object:
            self.add([value.dtype, *value.shape])
            self.state.update(value.tobytes())
        elif isinstance(value, slice):
            self.add(["slice", value.start, value.stop, value.step])
        elif isinstance(value, tuple | list):
            self.add(len(value))
            for each in value:
                self.add(each)
        else:
            self.complete = False

    def _add_tensor(self, tensor: torch.Tensor) -> None:
        if id(tensor) in self._weight_names:
            self.add(self._weight_names[id(tensor)])
            return
        self.add([tensor.dtype, tensor.device])
        if scales := scales_of(tensor):
            self.add(scales)
        if tensor.numel():
            self.add(to_numpy(tensor.to_dense() if tensor.layout != torch.strided else tensor))

    def _add_function(self, function: Any) -> None:
        operator = getattr(function, "_qualified_op_name", None) or getattr(function, "_name", None)
        # The methods and properties of tensors name no module.
        home = getattr(function, "__module__", None) or "torch"
        if operator is not None:
            self.complete &= operator.startswith(_OWN_OPERATORS)
        elif function is not joined:
            self.complete &= home.partition(".")[0] == "torch"
        self.add([home, operator, getattr(function, "__name__", None)])

    def _add_packed(self, module: nn.Module) -> None:
        """A quantized layer runs as one call, on its own attributes and state."""
        self.complete &= type(module).__module__.startswith("torch.") and "forward" not in vars(module)
        self.add([type(module).__module__, type(module).__name__])
        self.add([(name, value) for name, value in vars(module).items() if not name.startswith("_")])
        self.add(list(module.state_dict().items()))
