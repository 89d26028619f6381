"""Anchors the batch norms of a Keras model, and notes what they are given."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from ..attributes import override
from ..graph import Tensor
from ..norms import Anchor, Moments


class Anchoring:
    """Is traced into a function once. The anchors and the moments are in variables, which each run reads and sets."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers = layers
        channels = [layer.moving_mean.shape[0] for layer in layers]
        self._anchors = [tf.Variable(tf.zeros((2, count))) for count in channels]
        self._sums = [tf.Variable(Moments.of_nothing(count).sums) for count in channels]

    def start(self, anchors: Sequence[Anchor | None]) -> None:
        """Before the traced function runs on some batches."""
        for variable, sums, anchor in zip(self._anchors, self._sums, anchors, strict=True):
            rows = [[1], [0]] if anchor is None else [anchor.scale, anchor.shift]
            variable.assign(np.broadcast_to(rows, variable.shape).astype(np.float32))
            sums.assign(tf.zeros_like(sums))

    @property
    def moments(self) -> list[Moments]:
        """Since `start`."""
        return [Moments(sums.numpy()) for sums in self._sums]

    @contextmanager
    def traced(self, also_in_inference: Sequence[bool] = ()) -> Iterator[None]:
        """Around the model's call, as it is traced. The layers still move their stored statistics."""
        with ExitStack() as undo:
            for number, layer in enumerate(self._layers):
                override(undo, layer, "_moments", partial(self._moments, number, layer._moments))
            for layer, is_anchored in zip(self._layers, also_in_inference, strict=False):
                if is_anchored:
                    override(undo, layer, "call", partial(_as_in_training, layer.call))
            yield

    def _moments(self, number: int, of_batch: Any, inputs: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance with which the layer's own formula gives the anchored values."""
        mean, variance = of_batch(inputs, mask)
        wide = tf.cast(mean, tf.float64)
        square = tf.cast(variance, tf.float64) + wide * wide
        self._sums[number].assign_add(tf.stack([tf.ones_like(wide), wide, square]))
        scale, shift = tf.unstack(tf.cast(self._anchors[number], mean.dtype))
        epsilon = self._layers[number].epsilon
        deviation = tf.sqrt(variance + epsilon) / scale
        return mean - shift * deviation, deviation**2 - epsilon


def _as_in_training(call: Any, *args: Any, **kwargs: Any) -> Any:
    return call(*args, **kwargs | {"training": True})
