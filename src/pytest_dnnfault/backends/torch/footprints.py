"""The footprints of PyTorch's operations. An operation that is not known here runs on whole tensors.

An operation's shapes have the batch first, while a footprint counts the axes of one sample: `dim=1` is its axis 0.
"""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..graph import Footprint, Linear, Mean, Permute, Pointwise, Pool, Reshape, Window
from .bounds import counted_axis
from .deprecated_int8 import is_quantized
from .quantization import QUANTIZERS, is_wrapper, may_round_inputs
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
_MEANS = ("mean", "avg_pool", "adaptive_avg_pool")
_SPATIAL = re.compile(r"(?P<kind>conv|max_pool|avg_pool|adaptive_avg_pool)(?P<rank>[123])d")
# Convolutions and pools take (batch, channels, *spatial axes).
_LEADING_AXES = 2
_CHANNELS = 0


class Footprints:
    """`nodes` are the operations that hold one value per sample; `names` maps ids to weights' names."""

    def __init__(self, ops: Sequence[Op], nodes: Collection[int], names: dict[int, str]) -> None:
        self._ops = ops
        self._nodes = nodes
        self._names = names
        # A mean of integers often lies exactly between two steps, where the order of its sum decides.
        self._rounds = any(op.name in QUANTIZERS for op in ops)

    def of(self, op: Op) -> Footprint:
        """The footprint of an operation whose inputs and output all have the batch first."""
        inputs = [self._ops[source] for source in op.sources if source in self._nodes]
        if op.name.endswith("quantize_per_tensor") and len(inputs) == len(op.sources) == 1:
            return None if is_quantized(op.like) else Pointwise()
        if any(map(may_round_inputs, op.leaves)) or (self._rounds and op.name.startswith(_MEANS)):
            return None
        if not inputs or any(source.like.dtype != op.like.dtype for source in inputs):
            return None
        if op.name in RESHAPES:
            if len(op.sources) > 1 or op.weights:
                return None
            return Reshape()
        if op.name == "packed" or is_quantized(op.like) or any(isinstance(x, Sized) for x in op.leaves):
            return None
        if op.name in _ELEMENTWISE:
            return self._elementwise(op)
        if op.name == "bound":
            return Pointwise(counted_axis(op.function))
        if op.name == "addmm":
            return self._addmm(op)
        first = op.leaves[0]
        if not isinstance(first, Ref) or first.op not in self._nodes:
            return None
        if op.name in ("cat", "concat", "concatenate"):
            constant = len(inputs) < len(op.sources) or any(isinstance(x, torch.Tensor) for x in op.leaves)
            if constant:
                return None
            return _along(op, _bind(op, "tensors", "dim").get("dim", 0))
        if len(inputs) > 1:
            return None
        shape = inputs[0].shape
        spatial = _SPATIAL.fullmatch(op.name)
        # A pool's second output holds indices.
        if spatial and len(shape) == _LEADING_AXES + int(spatial["rank"]) and op.output == 0:
            if spatial["kind"] == "conv":
                return self._convolution(op, shape)
            return _pool(op, spatial["kind"], shape)
        if op.name == "linear":
            given = _bind(op, "input", "weight", "bias")
            if len(self._shape(given["weight"])) != 2:
                return None
            return self._linear(given, axis=-1, window=None)
        return _simple(op, len(shape))

    def of_folded(self, op: Op) -> Footprint:
        """The same where a sample takes several entries of the first axis, as after `view(-1, width)`."""
        if op.name in RESHAPES or op.name in ("addmm", "linear"):
            return self.of(op)
        return None

    def _addmm(self, op: Op) -> Footprint:
        """GPT-2's dense layer, whose kernel has the input channels first."""
        given = _bind(op, "input", "mat1", "mat2")
        per_sample = [
            name for name, leaf in given.items() if isinstance(leaf, Ref) and leaf.op in self._nodes
        ]
        is_scaled = given.get("alpha", 1) != 1 or given.get("beta", 1) != 1
        if per_sample != ["mat1"] or is_scaled or self._shape(given["input"]) != op.shape[1:]:
            return None
        linear = self._linear({"weight": given["mat2"], "bias": given["input"]}, axis=-1, window=None)
        return replace(linear, kernel_axes=(0, 1))

    def _shape(self, leaf: Any) -> tuple[int, ...]:
        return self._ops[leaf.op].shape if isinstance(leaf, Ref) else tuple(leaf.shape)

    def _elementwise(self, op: Op) -> Footprint:
        """Constants may vary along one axis, which is then the channel axis."""
        # Counted from the end, as broadcasting does.
        varying = set()
        for leaf in op.leaves:
            if isinstance(leaf, torch.Tensor) or (isinstance(leaf, Ref) and leaf.op not in self._nodes):
                shape = self._shape(leaf)
                varying |= {axis - len(shape) for axis, size in enumerate(shape) if size > 1}
        batch_axis = -len(op.shape)
        if len(varying) > 1 or batch_axis in varying:
            return None
        return Pointwise(varying.pop() if varying else None)

    def _convolution(self, op: Op, shape: Sequence[int]) -> Footprint:
        given = _bind(op, "input", "weight", "bias", "stride", "padding", "dilation", "groups")
        outputs, _, *size = self._shape(given["weight"])
        rank = len(size)
        groups = given.get("groups", 1)
        one_for_each_channel = groups == outputs == shape[1]
        if groups != 1 and not one_for_each_channel:
            return None
        dilation = _each(given.get("dilation", 1), rank)
        padding = given.get("padding", 0)
        if isinstance(padding, str):
            padding = _named_padding(padding, size, dilation)
        stride = _each(given.get("stride", 1), rank)
        window = Window(tuple(size), stride, dilation, before=_each(padding, rank))
        return self._linear(given, _CHANNELS, window, depthwise=groups > 1)

    def _linear(
        self, given: dict[str, Any], axis: int, window: Window | None, depthwise: bool = False
    ) -> Linear:
        weight = given["weight"]

        def kernel() -> torch.Tensor:
            if isinstance(weight, Ref):
                # It is computed from stored weights, as under weight norm.
                return evaluate(self._ops, weight.op, known={}, count=1)
            stored: torch.Tensor = weight.dequantize() if is_wrapper(weight) else weight.detach()
            return stored

        return Linear(
            axis=axis,
            window=window,
            kernel=kernel,
            kernel_axes=(1, 0),
            kernel_name=None if is_wrapper(weight) else self._names.get(id(weight)),
            bias_name=self._names.get(id(given.get("bias"))),
            depthwise=depthwise,
        )


def _named_padding(name: str, size: Sequence[int], dilation: Sequence[int]) -> list[int]:
    """What "same" or "valid" puts in front of each axis."""
    if name == "valid":
        return [0] * len(size)
    return [step * (taps - 1) // 2 for step, taps in zip(dilation, size, strict=True)]


def _simple(op: Op, rank: int) -> Footprint:
    """Operations with one input, which has `rank` axes, and no kernel."""
    match op.name:
        case "batch_norm":
            # Its forms order the statistics and the weights differently, but all have `training` sixth.
            given = _bind(op, "input", "a", "b", "c", "d", "training")
            if not given.get("training"):
                return Pointwise(_CHANNELS)
        case "prelu":
            return Pointwise(_CHANNELS)
        case "layer_norm" | "rms_norm":
            given = _bind(op, "input", "normalized_shape")
            if len(given["normalized_shape"]) == 1:
                return Pointwise(-1)
        case "softmax" | "log_softmax":
            return _along(op, _bind(op, "input", "dim").get("dim"))
        case "mean":
            return _mean(op, rank)
        case "permute" | "transpose":
            return _permutation(op, rank)
        case "pad":
            return _padding(op, rank)
    return None


def _mean(op: Op, rank: int) -> Footprint:
    """Only a mean that keeps the batch and one more axis, which holds the channels."""
    axes = _bind(op, "input", "dim").get("dim")
    if axes is None:
        return None
    kept = set(range(rank)) - {axis % rank for axis in _each(axes, 1)}
    if len(kept) != 2 or 0 not in kept:
        return None
    return Mean(max(kept) - 1)


def _permutation(op: Op, rank: int) -> Footprint:
    axes = [leaf % rank for leaf in op.leaves if isinstance(leaf, int)]
    if op.name == "transpose":
        swapped = dict(zip(axes, reversed(axes), strict=True))
        axes = [swapped.get(axis, axis) for axis in range(rank)]
    if len(axes) != rank:
        return None
    return Permute(tuple(axis - 1 for axis in axes[1:]))


def _padding(op: Op, rank: int) -> Footprint:
    """Constant padding of the spatial axes is a pool with one tap."""
    given = _bind(op, "input", "pad", "mode")
    # PyTorch gives (before, after) for the last axis, then for the one in front of it, and so on.
    before = list(given["pad"][::2])[::-1]
    unpadded = rank - _LEADING_AXES - len(before)
    if given.get("mode", "constant") != "constant" or unpadded < 0:
        return None
    return Pool(_CHANNELS, Window.padding([0] * unpadded + before), lambda taps: taps[:, 0])


def _pool(op: Op, kind: str, shape: Sequence[int]) -> Footprint:
    rank = len(shape) - _LEADING_AXES
    if kind == "adaptive_avg_pool":
        if op.shape == tuple(shape):
            return Reshape()
        if math.prod(op.shape[_LEADING_AXES:]) == 1:
            return Mean(_CHANNELS)
        return None
    if kind == "max_pool":
        given = _bind(op, "input", "kernel_size", "stride", "padding", "dilation")
        return Pool(_CHANNELS, _pool_window(given, rank), lambda taps: taps.amax(1))
    given = _bind(op, "input", "kernel_size", "stride", "padding", "ceil_mode", "counted", "divisor_override")
    window = _pool_window(given, rank)
    # With any of these, an output is not the plain mean of a whole window.
    if any(window.before) or given.get("ceil_mode") or given.get("divisor_override"):
        return None
    return Pool(_CHANNELS, window, lambda taps: taps.mean(1))


def _pool_window(given: dict[str, Any], rank: int) -> Window:
    size = _each(given["kernel_size"], rank)
    return Window(
        size=size,
        stride=_each(given.get("stride") or size, rank),
        dilation=_each(given.get("dilation", 1), rank),
        before=_each(given.get("padding", 0), rank),
    )


def _along(op: Op, axis: int | None) -> Footprint:
    """For an operation that mixes values along one axis, unless that is the batch."""
    if axis is None:
        return None
    axis %= len(op.shape)
    if axis == 0:
        return None
    return Pointwise(axis - 1)


def _bind(op: Op, *names: str) -> dict[str, Any]:
    """The given arguments by name, where `names` are those of the positional ones."""
    args, kwargs = arguments(op)
    bound = dict(zip(names, args, strict=False)) | kwargs
    # PyTorch also takes NumPy's word for `dim`.
    if "axis" in bound:
        bound.setdefault("dim", bound["axis"])
    return bound


def _each(value: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """One number for each axis, where a single one stands for all."""
    if isinstance(value, int):
        return (value,) * rank
    if len(value) == 1:
        return tuple(value) * rank
    return tuple(value)
