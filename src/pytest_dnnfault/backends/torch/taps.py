"""Reads what layers take and give during one call."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


class Tap:
    """Stands in for a layer's `forward`, which costs less than a hook. It joins `ran` when the layer runs."""

    def __init__(self, layer: nn.Module, ran: list["Tap"]) -> None:
        self.layer = layer
        self._ran = ran
        self._forward = layer.forward
        self._is_instances_own = "forward" in vars(layer)
        vars(layer)["forward"] = self._run

    def _run(self, features: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        self.features = features
        output: Tensor = self._forward(features, *args, **kwargs)
        self.output = output
        # A sigmoid may work in place.
        self.only_output = output.detach().clone() if output.shape[-1] == 1 else None
        self._ran.append(self)
        return output

    def remove(self) -> None:
        if self._is_instances_own:
            vars(self.layer)["forward"] = self._forward
        else:
            del vars(self.layer)["forward"]
        # A cycle would keep the step's tensors until the next collection.
        del self._ran


def tapped(layers: list[nn.Module], call: Callable[[], Any]) -> tuple[Any, list[Tap]]:
    """The call's result, and the taps of the layers that ran.

    They last for this call only, so that a script which saves or copies its model gets none.
    """
    ran: list[Tap] = []
    taps = [Tap(layer, ran) for layer in layers]
    try:
        return call(), ran
    finally:
        for tap in taps:
            tap.remove()
