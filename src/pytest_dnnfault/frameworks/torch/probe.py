"""Records a PyTorch script's model and loss calls. It keeps tensors as they are, to add little to a step."""

import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from ..learning import Array
from ..outputs import pick_scores
from ..recording import Entry, Pass, Recording
from .data import to_numpy
from .learning import HEADS, float_state
from .loading import open_model

_LOSSES = {nn.functional.cross_entropy, nn.functional.nll_loss}
_HOOK = -1


class TorchProbe:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._heads: dict[nn.Module, list[Any]] = {}
        self._inside = False

    def watched(self, site: int, function: Any) -> Callable[..., Any] | None:
        if self._inside:
            return None
        if isinstance(function, nn.Module):
            if isinstance(function, nn.modules.loss._Loss):
                return partial(self._loss, function)
            return partial(self._model, site, function)
        name = getattr(function, "__name__", None)
        if name in ("cross_entropy", "nll_loss") and function in _LOSSES:
            return partial(self._loss, function)
        if name == "backward" and isinstance(loss := getattr(function, "__self__", None), torch.Tensor):
            self._recording.loss = loss.detach()
        return None

    def _loss(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        self._recording.offer_labels(args[1] if len(args) > 1 else kwargs.get("target"))
        loss = function(*args, **kwargs)
        if self._recording.training is None:
            self._recording.loss = loss.detach()
        return loss

    def _model(self, site: int, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if model not in self._heads:
            layers = [layer for layer in model.modules() if isinstance(layer, HEADS)]
            # A convolution is the head only of a model that has no linear layer.
            self._heads[model] = [each for each in layers if isinstance(each, nn.Linear)] or layers
        heads = self._heads[model]
        seen: list[Any] = []

        def keep(layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
            seen[:] = layer, inputs[0]

        # Hooks last for this call only, so that a script which saves or copies its model gets none.
        self._inside = True
        try:
            for layer in heads:
                layer._forward_pre_hooks[_HOOK] = keep
            output = model(*args, **kwargs)
        finally:
            self._inside = False
            for layer in heads:
                layer._forward_pre_hooks.pop(_HOOK, None)
        if not seen:
            return output
        self._heads[model] = seen[:1]
        scores = pick_scores(output)
        if isinstance(scores, torch.Tensor):
            entry = Entry((seen[1].detach(), scores.detach()), scores.shape[0])
            self._recording.model = model
            self._recording.add(site, model.training and scores.requires_grad, entry, _identity(args))
        return output

    def results(self, recorded: Pass) -> tuple[Array, Array, list[Any]]:
        entries = list(recorded.entries.values())
        features, scores = (
            np.concatenate([to_numpy(entry.payload[n].flatten(1)) for entry in entries]) for n in (0, 1)
        )
        return features, scores, [entry.labels for entry in entries]

    def weights(self) -> dict[str, Array]:
        return {
            name: to_numpy(tensor) for name, tensor in float_state(open_model(self._recording.model)).items()
        }


class _Same:
    """Equal for the same live tensor, without keeping it alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._reference, self._id = weakref.ref(tensor), id(tensor)

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._reference() is other._reference() is not None


def _identity(args: tuple[Any, ...]) -> Hashable:
    if not args or not isinstance(inputs := args[0], torch.Tensor):
        return None
    return _Same(inputs if inputs._base is None else inputs._base), inputs.storage_offset(), inputs.shape


probe = TorchProbe
