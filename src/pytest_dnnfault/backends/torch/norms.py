"""Anchors the batch norms of a PyTorch model, and notes what they are given."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ...data.conversion import to_numpy
from ..norms import Anchor, Moments


class Anchoring(TorchFunctionMode):
    """While it is active, these layers leave their stored statistics alone.

    It takes the place of the function and not of the layer, since subclasses add steps of their own.
    A layer in inference mode is anchored too, if it has an anchor.
    """

    def __init__(self, layers: Sequence[Any], anchors: Sequence[Anchor | None]) -> None:
        super().__init__()
        self.moments = [Moments.of_nothing(layer.num_features) for layer in layers]
        self._numbers = {id(layer.running_mean): number for number, layer in enumerate(layers)}
        self._anchors = anchors

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        number = self._numbers.get(id(args[1])) if func is nn.functional.batch_norm else None
        if number is None or not (options["training"] or self._anchors[number]):
            return func(*args, **options)
        return self._normalised(number, args[0], args[1], options)

    def _normalised(
        self, number: int, inputs: torch.Tensor, stored: torch.Tensor, options: Mapping[str, Any]
    ) -> torch.Tensor:
        weight = torch.ones_like(stored) if options["weight"] is None else options["weight"]
        bias = torch.zeros_like(stored) if options["bias"] is None else options["bias"]
        if anchor := self._anchors[number]:
            bias = bias + weight * stored.new_tensor(anchor.shift)
            weight = weight * stored.new_tensor(anchor.scale)
        # With a momentum of 1, these two are given the batch's own statistics.
        mean = torch.zeros_like(stored)
        unbiased = torch.zeros_like(stored)
        outputs = nn.functional.batch_norm(
            inputs, mean, unbiased, weight, bias, training=True, momentum=1.0, eps=options["eps"]
        )
        count = inputs.numel() // len(stored)
        variance = to_numpy(unbiased).astype(float) * (count - 1) / count
        self.moments[number] += Moments.of_batch(to_numpy(mean), variance)
        return outputs
