"""Records a PyTorch script's model and loss calls. It keeps tensors as they are, to add little to a step."""

import inspect
import sys
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ...columns import Array
from ...data.conversion import to_numpy
from ...data.samples import Batch
from ..learning import LayerCall, find_head
from ..outputs import pick_output
from ..recording import TOO_LARGE, Draw, Entry, Inputs, LossCall, Meaning, Missing, Pass, Recording, Results
from .learning import HEADS, float_state
from .loading import open_model

_CLASS_LOSSES = ("cross_entropy", "nll_loss")
# What losses take from a model with one output, by the name of the function or the class.
_TAKES = {
    **dict.fromkeys(("binary_cross_entropy", "BCELoss"), Meaning.PROBABILITY),
    **dict.fromkeys(("binary_cross_entropy_with_logits", "BCEWithLogitsLoss"), Meaning.LOGIT),
    **dict.fromkeys(("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"), Meaning.QUANTITY),
    **dict.fromkeys(("MSELoss", "L1Loss", "SmoothL1Loss", "HuberLoss"), Meaning.QUANTITY),
}
# PyTorch numbers its own hooks from 0.
_HOOK = -1
_NOT_BY_SAMPLE = Missing("an input of the model does not have one row for each sample")


class _Call(NamedTuple):
    """An entry's payload, with one row for each sample. `head_output` is kept only for a model with one output."""

    features: torch.Tensor
    scores: torch.Tensor
    head_output: torch.Tensor | None


class TorchWatcher:
    names = frozenset({"forward", "backward", *_CLASS_LOSSES, *_TAKES})

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        # By model: the layers that may be its head, and after its first call the one that is.
        self._heads: weakref.WeakKeyDictionary[nn.Module, list[nn.Module]] = weakref.WeakKeyDictionary()
        _watch_loaders(recording)

    def watched(self, location: int, function: Any) -> Callable[..., Any] | None:
        if isinstance(function, nn.modules.loss._Loss):
            return partial(self._loss, function, _TAKES.get(type(function).__name__))
        if isinstance(function, nn.Module):
            return self._watched_module(location, function, function)
        name = getattr(function, "__name__", None)
        owner = getattr(function, "__self__", None)
        if name == "forward" and isinstance(owner, nn.Module):
            return self._watched_module(location, owner, function)
        if isinstance(name, str) and name in self.names and function is getattr(nn.functional, name, None):
            return partial(
                self._loss if name in _CLASS_LOSSES else self._one_output_loss, function, _TAKES.get(name)
            )
        if name == "backward" and isinstance(owner, torch.Tensor):
            self._recording.loss = owner.detach()
        return None

    def _watched_module(self, location: int, module: nn.Module, function: Any) -> Callable[..., Any] | None:
        """One without a head is no model. It may be a loss, whose own calls then show the labels."""
        if _in_a_forward():
            return None
        if module not in self._heads:
            layers = [layer for layer in module.modules() if isinstance(layer, HEADS)]
            if not layers:
                return None
            # A convolution is the head only of a model that has no linear layer.
            self._heads[module] = [each for each in layers if isinstance(each, nn.Linear)] or list(layers)
        return partial(self._model, location, module, function)

    def _only_output(self) -> torch.Tensor | None:
        """The scores of the latest call, if it has one for each sample."""
        entry = self._recording.latest_entry
        if entry is None or not isinstance(entry.payload, _Call) or entry.payload.scores.shape[1] != 1:
            return None
        return entry.payload.scores

    def _loss(self, function: Any, takes: Meaning | None, /, *args: Any, **kwargs: Any) -> Any:
        recording = self._recording
        recording.offer_labels(args[1] if len(args) > 1 else kwargs.get("target"))
        if takes is not None and (scores := self._only_output()) is not None:
            given = args[0] if args else kwargs["input"]
            recording.offer_loss(LossCall(takes, given.detach(), scores))
        loss = function(*args, **kwargs)
        if recording.training is None:
            recording.loss = loss.detach()
        return loss

    def _one_output_loss(self, function: Any, takes: Meaning | None, /, *args: Any, **kwargs: Any) -> Any:
        """On a model with several scores it is an auxiliary loss, whose targets are no labels."""
        if self._only_output() is None:
            return function(*args, **kwargs)
        return self._loss(function, takes, *args, **kwargs)

    def _model(self, location: int, model: nn.Module, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        identity = _identity(args, kwargs)
        # Before the call, in which the model may change them.
        given = self._kept_inputs(location, model, args, kwargs, identity)
        candidates = self._heads[model]
        features: dict[nn.Module, torch.Tensor] = {}
        lone_outputs: dict[nn.Module, torch.Tensor] = {}
        calls: list[LayerCall] = []

        def keep(layer: nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
            features[layer] = inputs[0]
            if output.shape[-1] == 1:
                # A sigmoid may work in place.
                lone_outputs[layer] = output.detach().clone()
            if len(candidates) > 1:
                calls.append(LayerCall(layer, to_numpy(output)))

        # Hooks last for this call only, so that a script which saves or copies its model gets none.
        self._recording.paused = True
        try:
            for layer in candidates:
                layer._forward_hooks[_HOOK] = keep
            output = call(*args, **kwargs)
        finally:
            self._recording.paused = False
            for layer in candidates:
                layer._forward_hooks.pop(_HOOK, None)
        if not features:
            return output
        scores = pick_output(output)
        if not isinstance(scores, torch.Tensor):
            return output
        training = model.training and scores.requires_grad
        # `squeeze()` leaves one output for one sample without an axis.
        size = len(scores) if scores.ndim else 1
        scores = _copied_rows(scores, size)
        if calls:
            self._heads[model] = [find_head(calls, to_numpy(scores)).layer]
        head = self._heads[model][0]
        if isinstance(given, Batch) and any(array.shape[:1] != (size,) for array in given.arrays):
            given = _NOT_BY_SAMPLE
        payload = _Call(_copied_rows(features[head], size), scores, lone_outputs.get(head))
        self._recording.model = model
        self._recording.add(location, training, Entry(payload, size, given), identity)
        return output

    def _kept_inputs(
        self,
        location: int,
        model: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        identity: Hashable,
    ) -> Inputs:
        if not self._recording.wants_inputs(location):
            return TOO_LARGE
        try:
            inputs = _as_batch(model, args, kwargs)
        except (RuntimeError, TypeError, ValueError) as error:
            return Missing(f"the model's inputs cannot be read as arrays ({str(error).rstrip('.')})")
        return self._recording.kept(inputs, identity)

    def results(self, recorded: Pass) -> Results:
        entries = recorded.entries.values()
        features, scores, outputs = zip(*(entry.payload for entry in entries), strict=True)
        return Results(
            features=_rows(features),
            scores=_rows(scores),
            labels=[entry.labels for entry in entries],
            inputs=[entry.inputs for entry in entries],
            head_outputs=None if any(each is None for each in outputs) else _rows(outputs),
        )

    def weights(self) -> dict[str, Array]:
        state = float_state(open_model(self._recording.model))
        return {name: to_numpy(tensor) for name, tensor in state.items()}


def _in_a_forward() -> bool:
    """Whether a module is running. A library may have called it, to trace, export or summarise the model."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "<module>":
        if frame.f_code.co_name == "forward" and isinstance(frame.f_locals.get("self"), nn.Module):
            return True
        frame = frame.f_back
    return False


def _as_batch(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch:
    """The arguments of a call, without those that have their default values. It may share their memory."""
    if not kwargs and all(isinstance(each, torch.Tensor) for each in args):
        return Batch(tuple(map(to_numpy, args)))
    parameters = inspect.signature(open_model(model).forward).parameters
    names = [name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    if len(args) > len(names):
        raise TypeError("forward has no names for them")
    tensors = {}
    for name, value in [*zip(names, args, strict=False), *kwargs.items()]:
        if isinstance(value, torch.Tensor):
            tensors[name] = value
        elif name not in parameters or not _is_default(value, parameters[name].default):
            raise TypeError(f"{name!r} is of type {type(value).__name__}, not a tensor")
    by_position = tensors.keys().isdisjoint(kwargs) and list(tensors) == names[: len(tensors)]
    return Batch(tuple(map(to_numpy, tensors.values())), None if by_position else tuple(tensors))


def _is_default(value: object, default: object) -> bool:
    return value is default or (isinstance(value, int | float | str) and value == default)


def _copied_rows(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """The script may write to the tensor again."""
    copy = tensor.detach().clone()
    return copy if copy.ndim == 2 else copy.reshape(size, -1)


def _rows(tensors: tuple[torch.Tensor, ...]) -> Array:
    return np.concatenate([to_numpy(tensor) for tensor in tensors])


def _watch_loaders(recording: Recording) -> None:
    """Note the positions of each batch that any DataLoader gives, however the script has wrapped it."""
    next_index: Any = _BaseDataLoaderIter._next_index
    next_batch = _BaseDataLoaderIter.__next__

    def noting_index(iterator: Any) -> Any:
        rows = next_index(iterator)
        # Workers are given positions ahead of time, and may outlast an epoch that was broken off.
        if vars(iterator).get("_noted_epoch") is not iterator._sampler_iter:
            iterator._noted_epoch = iterator._sampler_iter
            iterator._noted_rows = deque()
        iterator._noted_rows.append(rows)
        return rows

    def noting_batch(iterator: Any) -> Any:
        batch = next_batch(iterator)
        pending = vars(iterator).get("_noted_rows")
        if pending:
            recording.draws["loader", id(iterator._dataset)] = Draw(pending.popleft(), _label_columns(batch))
        return batch

    for name, stand_in in (("_next_index", noting_index), ("__next__", noting_batch)):
        recording.cleanup.callback(setattr, _BaseDataLoaderIter, name, getattr(_BaseDataLoaderIter, name))
        setattr(_BaseDataLoaderIter, name, stand_in)


def _label_columns(batch: Any) -> list[torch.Tensor]:
    """Class numbers have one axis. One-hot rows have two, as inputs may, but come last."""
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    if not isinstance(batch, list | tuple):
        return []
    tensors = [each for each in batch if isinstance(each, torch.Tensor)]
    return [each for each in tensors if each.ndim == 1 or (each.ndim == 2 and each is tensors[-1])]


def _identity(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """Equal for two views of the same part of one tensor, which PyTorch has not written to in between."""
    inputs = args[0] if args else next(iter(kwargs.values()), None)
    if not isinstance(inputs, torch.Tensor) or inputs.is_nested or inputs.layout is not torch.strided:
        return None
    base = inputs if inputs._base is None else inputs._base
    version = None if inputs.is_inference() else inputs._version
    # A live object has one plain weak reference, so the references are identical and no tensors get compared.
    return weakref.ref(base), inputs.storage_offset(), inputs.shape, version
