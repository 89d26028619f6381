"""The footprints of ONNX's operators. One that is not known here runs on whole tensors.

An operator's axes count the batch, while a footprint counts the axes of one sample: `axis=1` is its axis 0.
"""

from collections.abc import Mapping, Sequence

from ..graph import Footprint, Linear, Mean, Permute, Pointwise, Pool, Reshape, Window
from .arrays import NumPyArrays
from .bounds import bound_kind, counted_axis
from .constants import Constants
from .integer_kernels import on_windows
from .inventory import Form
from .model import OnnxModel
from .network import Operation
from .operators import ELEMENTWISE, FINELY_ROUNDED, RESHAPES

_CHANNELS = 0
# Convolutions and pools take (batch, channels, *spatial axes).
_LEADING_AXES = 2
# Before this version, a softmax took all axes from its own on.
_SOFTMAX_ON_ONE_AXIS = 13
_ON_IMAGES = {
    *("AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "GlobalAveragePool", "GlobalMaxPool"),
    *("InstanceNormalization", "MaxPool", "QLinearAveragePool", "QLinearConv", "QLinearGlobalAveragePool"),
}
_PRODUCTS = {"MatMul", "Gemm", "QLinearMatMul", "QGemm", "MatMulInteger"}


class Footprints:
    def __init__(
        self, model: OnnxModel, forms: Mapping[str, Form], constants: Constants, arrays: NumPyArrays
    ) -> None:
        self._network = model.network
        self._opset = model.opsets.get("", 0)
        self._forms = forms
        self._constants = constants
        self._arrays = arrays
        # A mean of integers often lies exactly between two steps, where the order of its sum decides.
        self._rounds = any(each.kind in FINELY_ROUNDED for each in self._network.operations)

    def takes_batches(self, operation: Operation) -> bool:
        """Whether the operator gives each entry of its first axis what that would get alone."""
        if not self._has_batch_first(operation):
            return False
        if self._reads_only_its_first(operation):
            if operation.kind in _ON_IMAGES:
                return True
            if operation.kind in _PRODUCTS:
                return self._is_dense(operation)
        return self.of(operation) is not None

    def of(self, operation: Operation) -> Footprint:
        if operation.kind in RESHAPES and self._reads_only_its_first(operation) and len(operation.makes) == 1:
            return Reshape()
        if not self._has_batch_first(operation):
            return None
        if bound_kind(operation.node):
            return Pointwise(counted_axis(operation.node))
        if operation.kind in ELEMENTWISE:
            return self._elementwise(operation)
        if operation.kind == "Concat" and self._network.varying.issuperset(operation.reads):
            return self._along(operation, operation.attributes["axis"])
        if not self._reads_only_its_first(operation):
            return None
        return self._of_one_input(operation)

    def _has_batch_first(self, operation: Operation) -> bool:
        """And has one output, with as many axes as all its varying inputs, or with the channels alone."""
        names = [name for name in (*operation.reads, *operation.makes) if name in self._network.varying]
        shapes = [self._forms[name].shape for name in names]
        return len(operation.makes) == 1 and all(len(shape) > 1 and shape[0] == 1 for shape in shapes)

    def _reads_only_its_first(self, operation: Operation) -> bool:
        varying = [slot for slot, name in enumerate(operation.node.input) if name in self._network.varying]
        return varying == [0]

    def _rank(self, operation: Operation) -> int:
        return len(self._forms[operation.makes[0]].shape)

    def _of_one_input(self, operation: Operation) -> Footprint:
        given = operation.attributes
        match operation.kind:
            case "Conv":
                return self._convolution(operation)
            case "QLinearConv":
                return self._integer_convolution(operation)
            case "MatMul" | "Gemm":
                return self._dense(operation)
            case "QLinearMatMul" | "QGemm" | "MatMulInteger" if self._is_dense(operation):
                return Pointwise(-1)
            case "BatchNormalization" if not given.get("training_mode") and given.get("spatial", 1):
                return Pointwise(_CHANNELS)
            case "LayerNormalization" | "RMSNormalization":
                is_last = given.get("axis", -1) in (-1, self._rank(operation) - 1)
                is_flat = all(self._constants[name].ndim == 1 for name in operation.reads[1:])
                return Pointwise(-1) if is_last and is_flat else None
            case "Softmax" | "LogSoftmax":
                return self._softmax(operation)
            case "QuantizeLinear" | "DequantizeLinear" if not given.get("block_size"):
                if self._constants[operation.reads[1]].size == 1:
                    return Pointwise()
                return self._along(operation, given.get("axis", 1))
            case "Transpose" if given.get("perm", [1])[0] == 0:
                return Permute(tuple(axis - 1 for axis in given["perm"][1:]))
            case "MaxPool" | "AveragePool":
                return self._pool(operation)
            case "GlobalAveragePool" if not self._rounds:
                return Mean(_CHANNELS)
            case "ReduceMean":
                return self._mean(operation)
        return None

    def _along(self, operation: Operation, axis: int) -> Footprint:
        """For an operator that mixes values along one axis, unless that is the batch."""
        axis %= self._rank(operation)
        return Pointwise(axis - 1) if axis else None

    def _softmax(self, operation: Operation) -> Footprint:
        if self._opset >= _SOFTMAX_ON_ONE_AXIS:
            return self._along(operation, operation.attributes.get("axis", -1))
        rank = self._rank(operation)
        return Pointwise(-1) if operation.attributes.get("axis", 1) % rank == rank - 1 else None

    def _elementwise(self, operation: Operation) -> Footprint:
        """Constants may vary along one axis, which is then the channel axis."""
        rank = self._rank(operation)
        # Counted from the end, as broadcasting does.
        axes = set()
        constant_rank = 0
        for name in operation.reads:
            if name not in self._network.varying:
                shape = self._constants[name].shape
                axes |= {axis - len(shape) for axis, size in enumerate(shape) if size > 1}
                constant_rank = max(constant_rank, len(shape))
            elif len(self._forms[name].shape) != rank:
                return None
        if len(axes) > 1:
            return None
        if axes:
            return Pointwise(axes.pop())
        # Without an axis, rows come with two axes. A constant with more would move the batch.
        return Pointwise() if constant_rank <= 2 else Pointwise(_CHANNELS)

    def _is_dense(self, operation: Operation) -> bool:
        """Whether a product has one stored matrix, and the batch on the left."""
        slot = 3 if operation.kind in ("QLinearMatMul", "QGemm") else 1
        matrix = self._constants[operation.input_at(slot)]
        return bool(matrix.ndim == 2) and not operation.attributes.get("transA")

    def _dense(self, operation: Operation) -> Footprint:
        if not self._is_dense(operation):
            return None
        given = operation.attributes
        if given.get("alpha", 1) != 1 or given.get("beta", 1) != 1:
            return Pointwise(-1)
        return self._linear(operation, -1, None, (1, 0) if given.get("transB") else (0, 1))

    def _convolution(self, operation: Operation) -> Footprint:
        outputs, inputs, *size = self._constants[operation.input_at(1)].shape
        groups = operation.attributes.get("group", 1)
        is_depthwise = groups > 1 and groups == outputs and inputs == 1
        if groups > 1 and not is_depthwise:
            return None
        return self._linear(operation, _CHANNELS, self._window(operation, size), (1, 0), is_depthwise)

    def _linear(
        self,
        operation: Operation,
        axis: int,
        window: Window | None,
        kernel_axes: tuple[int, int],
        depthwise: bool = False,
    ) -> Linear:
        kernel = operation.input_at(1)
        bias = operation.input_at(2)
        stored = self._network.stored
        channels = self._forms[operation.makes[0]].sample_shape[axis]
        return Linear(
            axis=axis,
            window=window,
            kernel=lambda: self._constants[kernel],
            kernel_axes=kernel_axes,
            kernel_name=kernel if kernel in stored else None,
            bias_name=bias if bias in stored and stored[bias].size == channels else None,
            depthwise=depthwise,
        )

    def _integer_convolution(self, operation: Operation) -> Footprint:
        """Sums of integers are exact in any order, so computing only some windows gives the very same."""
        operands = [self._constants[name] for name in operation.node.input[1:] if name]
        _, zero_point, kernel, *_ = operands
        window = self._window(operation, kernel.shape[_LEADING_AXES:])
        reduce = on_windows(self._arrays.runtime, operands, operation.attributes.get("group", 1))
        return Pool(_CHANNELS, window, reduce, fill=zero_point, has_kernel=True)

    def _window(self, operation: Operation, size: Sequence[int]) -> Window:
        given = operation.attributes
        rank = len(size)
        stride = tuple(given.get("strides", [1] * rank))
        dilation = tuple(given.get("dilations", [1] * rank))
        before = list(given.get("pads", [0] * rank))[:rank]
        padding = given.get("auto_pad", b"")
        if padding.startswith(b"SAME"):
            inputs = self._forms[operation.reads[0]].shape[_LEADING_AXES:]
            outputs = self._forms[operation.makes[0]].shape[_LEADING_AXES:]
            for axis in range(rank):
                reach = (outputs[axis] - 1) * stride[axis] + (size[axis] - 1) * dilation[axis] + 1
                total = max(reach - inputs[axis], 0)
                before[axis] = total // 2 if padding == b"SAME_UPPER" else total - total // 2
        return Window(tuple(size), stride, dilation, tuple(before))

    def _pool(self, operation: Operation) -> Footprint:
        given = operation.attributes
        window = self._window(operation, given["kernel_shape"])
        if operation.kind == "MaxPool":
            return Pool(_CHANNELS, window, lambda taps: taps.max(1), takes_nan=False)
        # With any of these, an output is not the plain mean of a whole window.
        is_padded = any(given.get("pads", ())) or given.get("auto_pad", b"").startswith(b"SAME")
        if is_padded or given.get("ceil_mode") or self._rounds:
            return None
        return Pool(_CHANNELS, window, lambda taps: taps.mean(1))

    def _mean(self, operation: Operation) -> Footprint:
        """Over the channels alone, or over all else."""
        shape = self._forms[operation.reads[0]].shape
        axes = operation.attributes.get("axes", ())
        if operation.input_at(1):
            axes = self._constants[operation.input_at(1)].tolist()
        reduced = {axis % len(shape) for axis in axes}
        if not reduced or 0 in reduced:
            return None
        if reduced == {len(shape) - 1} and self._rank(operation) == len(shape):
            return Pointwise(-1)
        kept = set(range(1, len(shape))) - reduced
        if len(kept) == 1 and not self._rounds:
            return Mean(kept.pop() - 1)
        return None
