"""The footprints of Keras's own layers. Any other layer, subclasses included, runs on whole tensors."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from ..graph import Footprint, Linear, Mean, Permute, Pointwise, Pool, Reshape, Tensor, Window
from .bounds import bound_kind, counted_axis
from .layers import is_builtin

_RESHAPES = re.compile(
    r"Reshape|Identity|ExpandDims|Squeeze|(Spatial|Gaussian|Alpha)?Dropout(\dD)?|GaussianNoise"
)
_ELEMENTWISE = {
    *("Add", "Average", "Clip", "Divide", "ELU", "Gelu", "HardSigmoid", "HardSilu", "LeakyReLU", "Maximum"),
    *("Minimum", "Multiply", "NanToNum", "ReLU", "Relu", "Relu6", "Sigmoid", "Silu", "Subtract", "Tanh"),
    "TrueDivide",
}
_ALONG_AXIS = {"BatchNormalization", "Concatenate", "LayerNormalization", "Normalization", "Softmax"}
_SPATIAL = re.compile(
    r"(Conv|DepthwiseConv|MaxPooling|AveragePooling|GlobalAveragePooling|ZeroPadding)[123]D"
)
_MIXING_ACTIVATIONS = ("softmax", "log_softmax", "sparsemax", "glu")


def activation_footprint(function: Any) -> Footprint:
    """None for a function that is not Keras's own."""
    if not getattr(function, "__module__", "").startswith("keras.src.activations"):
        return None
    return Pointwise(-1 if function.__name__ in _MIXING_ACTIVATIONS else None)


def footprint_of(
    layer: Any, constants: Sequence[Any], shape: Sequence[int], names: Mapping[int, str]
) -> Footprint:
    """`constants` are the call's arguments that are no symbolic tensors; `shape` is one sample's input."""
    kind = type(layer).__name__
    modified = getattr(layer, "quantization_mode", None) or getattr(layer, "lora_enabled", False)
    if modified or not is_builtin(layer):
        return None
    if any(not isinstance(each, int | float | None) for each in constants):
        return None
    channels_last = getattr(layer, "data_format", "channels_last") == "channels_last"
    if _RESHAPES.fullmatch(kind) or (kind == "Flatten" and channels_last):
        return Reshape()
    if kind == "Permute":
        return Permute(tuple(axis - 1 for axis in layer.dims))
    if bound_kind(layer):
        # Its function takes only the rank that it was made for.
        return Pointwise(counted_axis(layer) or -1)
    if kind == "Activation":
        return activation_footprint(layer.activation)
    if kind in _ELEMENTWISE:
        return Pointwise()
    if kind == "Rescaling":
        # Its scale may have one value per channel.
        return Pointwise(-1) if keras.config.image_data_format() == "channels_last" else None
    if kind in _ALONG_AXIS:
        return _along_axis(layer, rank=len(shape) + 1)
    if kind == "Dense":
        return _linear(layer, None, names)
    if (match := _SPATIAL.fullmatch(kind)) and channels_last:
        return _spatial(layer, match[1], shape[:-1], names)
    return None


def _along_axis(layer: Any, rank: int) -> Footprint:
    """Keras counts the batch as axis 0, and the graph leaves it out."""
    axes = {axis % rank for axis in keras.tree.flatten(layer.axis) if axis is not None}
    if len(axes) != 1 or 0 in axes:
        return None
    return Pointwise(axes.pop() - 1)


def _spatial(layer: Any, kind: str, shape: Sequence[int], names: Mapping[int, str]) -> Footprint:
    if kind == "GlobalAveragePooling":
        return Mean(-1)
    if kind == "ZeroPadding":
        before = keras.tree.flatten(layer.padding)[::2]
        return Pool(-1, Window.padding(before), lambda taps: taps[:, 0])
    if kind in ("Conv", "DepthwiseConv"):
        if getattr(layer, "groups", 1) != 1 or getattr(layer, "depth_multiplier", 1) != 1:
            return None
        window = _window(layer, layer.kernel_size, layer.dilation_rate, shape)
        return _linear(layer, window, names, depthwise=kind != "Conv")
    window = _window(layer, layer.pool_size, (1,) * len(shape), shape)
    if kind == "AveragePooling":
        # At a padded edge the mean is over fewer taps.
        if layer.padding != "valid":
            return None
        return Pool(-1, window, lambda taps: tf.reduce_mean(taps, 1))

    def largest(taps: Tensor) -> Tensor:
        # TensorFlow's pooling has its own way with NaN, which reduce_max does not share.
        tiles = tf.reshape(taps, (-1, *window.size, taps.shape[-1]))
        return tf.reshape(tf.nn.max_pool(tiles, window.size, 1, "VALID"), (-1, taps.shape[-1]))

    return Pool(-1, window, largest)


def _window(layer: Any, size: Sequence[int], dilation: Sequence[int], shape: Sequence[int]) -> Window:
    before = []
    for length, taps, step, stride in zip(shape, size, dilation, layer.strides, strict=True):
        span = (taps - 1) * step
        last_start = (length - 1) // stride * stride
        overhang = max(last_start + span + 1 - length, 0)
        before.append({"valid": 0, "causal": span, "same": overhang // 2}[layer.padding])
    return Window(tuple(size), tuple(layer.strides), tuple(dilation), tuple(before))


def _linear(layer: Any, window: Window | None, names: Mapping[int, str], depthwise: bool = False) -> Linear:
    return Linear(
        axis=-1,
        window=window,
        kernel=lambda: tf.convert_to_tensor(layer.kernel),
        kernel_axes=(-1, -2) if depthwise else (-2, -1),
        kernel_name=names.get(id(layer.kernel)),
        bias_name=names.get(id(layer.bias)),
        depthwise=depthwise,
    )
