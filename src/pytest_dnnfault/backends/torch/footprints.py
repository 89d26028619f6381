"""The footprints of PyTorch's operations. An operation that is not known here runs on whole tensors."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from ..graph import Footprint, Linear, Mean, Permute, Pointwise, Pool, Reshape, Window
from .replay import Sized, arguments, evaluate
from .trace import Op, Ref

RESHAPES = {
    *("alias", "clone", "contiguous", "detach", "flatten", "reshape", "squeeze", "unflatten"),
    *("unsafe_view", "unsqueeze", "view"),
}
_ELEMENTWISE = {
    *("abs", "add", "celu", "clamp", "clamp_max", "clamp_min", "clip", "div", "elu", "erf", "exp", "fmax"),
    *("fmin", "gelu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "log", "maximum", "minimum"),
    *("mish", "mul", "nan_to_num", "neg", "pow", "radd", "rdiv", "relu", "relu6", "rmul", "rsqrt", "rsub"),
    *("selu", "sigmoid", "silu", "softplus", "sqrt", "square", "sub", "tanh", "threshold", "truediv"),
}
_SPATIAL = re.compile(r"(conv|max_pool|avg_pool|adaptive_avg_pool)([123])d")


class Footprints:
    """`nodes` are the operations that hold one value per sample; `names` maps ids to weights' names."""

    def __init__(self, ops: Sequence[Op], nodes: Collection[int], names: dict[int, str]) -> None:
        self._ops, self._nodes, self._names = ops, nodes, names

    def of(self, op: Op) -> Footprint:
        """The footprint of an operation whose inputs and output all have the batch first."""
        inputs = [self._ops[source] for source in op.sources if source in self._nodes]
        if not inputs or any(source.like.dtype != op.like.dtype for source in inputs):
            return None
        if op.name in RESHAPES:
            return Reshape() if len(op.sources) == 1 and not op.weights else None
        if op.name == "packed" or op.like.is_quantized or any(isinstance(x, Sized) for x in op.leaves):
            return None
        if op.name in _ELEMENTWISE:
            return self._elementwise(op)
        first = op.leaves[0]
        if not isinstance(first, Ref) or first.op not in self._nodes:
            return None
        if op.name in ("cat", "concat", "concatenate"):
            constant = len(inputs) < len(op.sources) or any(isinstance(x, torch.Tensor) for x in op.leaves)
            return None if constant else _along(op, _bind(op, "tensors", "dim").get("dim", 0))
        if len(inputs) > 1:
            return None
        shape = inputs[0].shape
        if (match := _SPATIAL.fullmatch(op.name)) and len(shape) == int(match[2]) + 2 and op.output == 0:
            if match[1] == "conv":
                return self._convolution(op, shape)
            return _pool(op, match[1], shape)
        if op.name == "linear":
            given = _bind(op, "input", "weight", "bias")
            return self._linear(given, -1, None) if len(self._shape(given["weight"])) == 2 else None
        return _simple(op, shape)

    def _shape(self, leaf: Any) -> tuple[int, ...]:
        return self._ops[leaf.op].shape if isinstance(leaf, Ref) else tuple(leaf.shape)

    def _elementwise(self, op: Op) -> Footprint:
        """Constants may vary along one axis, which is then the channel axis."""
        varying = set()
        for leaf in op.leaves:
            if isinstance(leaf, torch.Tensor) or (isinstance(leaf, Ref) and leaf.op not in self._nodes):
                shape = self._shape(leaf)
                varying |= {axis - len(shape) for axis, size in enumerate(shape) if size > 1}
        if len(varying) > 1 or -len(op.shape) in varying:
            return None
        return Pointwise(varying.pop() if varying else None)

    def _convolution(self, op: Op, shape: Sequence[int]) -> Footprint:
        given = _bind(op, "input", "weight", "bias", "stride", "padding", "dilation", "groups")
        outputs, _, *size = self._shape(given["weight"])
        groups, rank = given.get("groups", 1), len(size)
        if groups != 1 and not groups == outputs == shape[1]:
            return None
        dilation, padding = _each(given.get("dilation", 1), rank), given.get("padding", 0)
        if isinstance(padding, str):
            same = padding == "same"
            padding = [step * (taps - 1) // 2 * same for step, taps in zip(dilation, size, strict=True)]
        window = Window(tuple(size), _each(given.get("stride", 1), rank), dilation, _each(padding, rank))
        return self._linear(given, 0, window, depthwise=groups > 1)

    def _linear(
        self, given: dict[str, Any], axis: int, window: Window | None, depthwise: bool = False
    ) -> Linear:
        weight = given["weight"]

        def kernel() -> torch.Tensor:
            return evaluate(self._ops, weight.op, {}, 1) if isinstance(weight, Ref) else weight.detach()

        kernel_name, bias_name = self._names.get(id(weight)), self._names.get(id(given.get("bias")))
        return Linear(axis, window, kernel, (1, 0), kernel_name, bias_name, depthwise)


def _simple(op: Op, shape: Sequence[int]) -> Footprint:
    """Operations with one input and no window."""
    rank = len(shape)
    match op.name:
        case "batch_norm":
            given = _bind(op, "input", "a", "b", "c", "d", "training")
            return None if given.get("training") else Pointwise(0)
        case "prelu":
            return Pointwise(0)
        case "layer_norm" | "rms_norm":
            return (
                Pointwise(-1)
                if len(_bind(op, "input", "normalized_shape")["normalized_shape"]) == 1
                else None
            )
        case "softmax" | "log_softmax":
            return _along(op, _bind(op, "input", "dim").get("dim"))
        case "mean":
            axes = _bind(op, "input", "dim").get("dim")
            kept = set(range(rank)) - {axis % rank for axis in _each(axes, 1)} if axes is not None else set()
            return Mean(max(kept) - 1) if len(kept) == 2 and 0 in kept else None
        case "permute" | "transpose":
            axes = [leaf % rank for leaf in op.leaves if isinstance(leaf, int)]
            if op.name == "transpose":
                swapped = dict(zip(axes, reversed(axes), strict=True))
                axes = [swapped.get(axis, axis) for axis in range(rank)]
            return Permute(tuple(axis - 1 for axis in axes[1:])) if len(axes) == rank else None
        case "pad":
            given = _bind(op, "input", "pad", "mode")
            before = list(given["pad"][::2])
            if given.get("mode", "constant") == "constant" and len(before) <= rank - 2:
                before += [0] * (rank - 2 - len(before))
                return Pool(0, Window.padding(before[::-1]), lambda taps: taps[:, 0])
    return None


def _pool(op: Op, kind: str, shape: Sequence[int]) -> Footprint:
    rank = len(shape) - 2
    if kind == "adaptive_avg_pool":
        if op.shape == tuple(shape):
            return Reshape()
        return Mean(0) if math.prod(op.shape[2:]) == 1 else None
    reduce: Callable[[torch.Tensor], torch.Tensor]
    if kind == "max_pool":
        given = _bind(op, "input", "kernel_size", "stride", "padding", "dilation")
        reduce = lambda taps: taps.amax(1)  # noqa: E731
    else:
        given = _bind(
            op, "input", "kernel_size", "stride", "padding", "ceil_mode", "counted", "divisor_override"
        )
        reduce = lambda taps: taps.mean(1)  # noqa: E731
        if (
            any(_each(given.get("padding", 0), rank))
            or given.get("ceil_mode")
            or given.get("divisor_override")
        ):
            return None
    size = _each(given["kernel_size"], rank)
    stride, dilation = _each(given.get("stride") or size, rank), _each(given.get("dilation", 1), rank)
    return Pool(0, Window(size, stride, dilation, _each(given.get("padding", 0), rank)), reduce)


def _along(op: Op, axis: int | None) -> Footprint:
    return None if axis is None or axis % len(op.shape) == 0 else Pointwise(axis % len(op.shape) - 1)


def _bind(op: Op, *names: str) -> dict[str, Any]:
    args, kwargs = arguments(op)
    bound = {**dict(zip(names, args, strict=False)), **kwargs}
    return {"dim": bound["axis"], **bound} if "axis" in bound else bound


def _each(value: int | Sequence[int], rank: int) -> tuple[int, ...]:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * rank if len(values) == 1 else values
