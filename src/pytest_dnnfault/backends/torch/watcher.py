"""Records a PyTorch script's model and loss calls.

A step of training empties the processor's caches, so each tensor operation here costs several microseconds. The path
that every step takes is kept short for that reason.
"""

import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.loss import _Loss

from ...columns import Array
from ...data.conversion import to_numpy
from ...data.samples import Batch
from ..learning import LayerCall, find_head
from ..outputs import pick_output
from ..recorded import (
    TOO_LARGE,
    Draw,
    Entry,
    Inputs,
    Labels,
    LossCall,
    Meaning,
    Missing,
    Pass,
    Results,
    are_equal,
)
from ..recording import Recording
from .arguments import identity_of, tensor_arguments
from .calling import call_model
from .learning import HEADS, float_state
from .loader_draws import watch_loaders
from .loading import open_model
from .slots import Slots
from .state import inference, preserved
from .taps import Tap, tapped

_CLASS_LOSSES = ("cross_entropy", "nll_loss")
# What losses take from a model with one output, by the name of the function or the class.
_TAKES = {
    **dict.fromkeys(("binary_cross_entropy", "BCELoss"), Meaning.PROBABILITY),
    **dict.fromkeys(("binary_cross_entropy_with_logits", "BCEWithLogitsLoss"), Meaning.LOGIT),
    **dict.fromkeys(("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"), Meaning.QUANTITY),
    **dict.fromkeys(("MSELoss", "L1Loss", "SmoothL1Loss", "HuberLoss"), Meaning.QUANTITY),
}
# PyTorch's functions of these names run a model only to make a graph of it.
_TRACERS = ("export", "trace", "trace_module", "symbolic_trace")
_NOT_BY_SAMPLE = Missing("an input of the model does not have one row for each sample")


class _Call(NamedTuple):
    """An entry's payload: tensors or arrays. `head_output` is kept only for a model with one output."""

    features: Any
    scores: Any
    head_output: Any


class TorchWatcher:
    names = frozenset({"forward", "backward", *_TRACERS, *_CLASS_LOSSES, *_TAKES})

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        # By model: the layers that may be its head, and after its first call the one that is.
        self._heads: weakref.WeakKeyDictionary[nn.Module, list[nn.Module]] = weakref.WeakKeyDictionary()
        self._slots = Slots(recording.empty)
        # The scores of the latest call, if it has one for each sample.
        self._only_output: Any = None
        watch_loaders(recording)

    def watched(self, location: int, function: Any) -> Callable[..., Any] | None:
        if isinstance(function, _Loss):
            return partial(self._loss, function, _TAKES.get(type(function).__name__))
        if isinstance(function, nn.Module):
            return self._watched_module(location, function, function)
        name = getattr(function, "__name__", None)
        owner = getattr(function, "__self__", None)
        if name == "backward" and isinstance(owner, Tensor):
            self._recording.loss = owner
        elif name == "forward" and isinstance(owner, nn.Module):
            return self._watched_module(location, owner, function)
        elif name in _TRACERS and str(getattr(function, "__module__", "")).startswith("torch."):
            return partial(self._unrecorded, function)
        elif isinstance(name, str) and name in self.names and function is getattr(nn.functional, name, None):
            stand_in = self._loss if name in _CLASS_LOSSES else self._one_output_loss
            return partial(stand_in, function, _TAKES.get(name))
        return None

    def _watched_module(self, location: int, module: nn.Module, function: Any) -> Callable[..., Any] | None:
        """One without a head is no model. It may be a loss, whose own calls then show the labels."""
        if _in_a_forward():
            return None
        candidates = self._heads.get(module)
        if candidates is None:
            layers: list[nn.Module] = [layer for layer in module.modules() if isinstance(layer, HEADS)]
            if not layers:
                return None
            # A convolution is the head only of a model that has no linear layer.
            candidates = [each for each in layers if isinstance(each, nn.Linear)] or layers
            self._heads[module] = candidates
        return partial(self._model, location, module, candidates, function)

    def _unrecorded(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._recording.paused = True
        try:
            return function(*args, **kwargs)
        finally:
            self._recording.paused = False

    def _loss(self, function: Any, takes: Meaning | None, /, *args: Any, **kwargs: Any) -> Any:
        recording = self._recording
        if recording.is_skipping:
            return function(*args, **kwargs)
        target = args[1] if len(args) > 1 else kwargs.get("target")
        entry = recording.latest_entry
        if (
            entry
            and entry.labels is None
            and isinstance(target, Tensor)
            and target.shape[:1] == (entry.size,)
        ):
            entry.labels = Labels(self._slots.kept(target))
        else:
            recording.offer_labels(target)
        if takes is not None and self._only_output is not None:
            given = args[0] if args else kwargs["input"]
            recording.offer_loss(LossCall(takes, given.detach(), self._only_output))
        loss = function(*args, **kwargs)
        if recording.training is None:
            recording.loss = loss.detach()
        return loss

    def _one_output_loss(self, function: Any, takes: Meaning | None, /, *args: Any, **kwargs: Any) -> Any:
        """On a model with several scores it is an auxiliary loss, whose targets are no labels."""
        if self._only_output is None:
            return function(*args, **kwargs)
        return self._loss(function, takes, *args, **kwargs)

    def _model(
        self,
        location: int,
        model: nn.Module,
        candidates: list[nn.Module],
        call: Any,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        recording = self._recording
        if model.training and torch.is_grad_enabled() and recording.skips(location, model):
            return self._unrecorded(call, *args, **kwargs)
        # Before the call, in which the model may change them.
        inputs, identity = self._kept_inputs(location, model, args, kwargs)
        output, ran = self._unrecorded(tapped, candidates, partial(call, *args, **kwargs))
        if not ran:
            return output
        scores = output if isinstance(output, Tensor) else pick_output(output)
        if not isinstance(scores, Tensor):
            return output
        # `squeeze()` leaves one output for one sample without an axis.
        size = scores.shape[0] if scores.ndim else 1
        head = ran[-1] if len(candidates) == 1 else self._choose_head(model, ran, scores, size)
        if isinstance(inputs, Batch) and any(array.shape[:1] != (size,) for array in inputs.arrays):
            inputs = _NOT_BY_SAMPLE
        payload = self._payload(head, scores)
        self._only_output = payload.scores if scores.numel() == size else None
        recording.model = model
        epoch = recording.training
        training = model.training and scores.requires_grad
        entry = Entry(payload, size, inputs)
        recording.add(location, training, entry, identity)
        self._copy_columns(entry.draws)
        if recording.training is not epoch:
            self._slots.clear()
        return output

    def _copy_columns(self, draws: dict[Hashable, Draw]) -> None:
        """Only now, so that the batches of a skipped epoch cost no copy."""
        for source, draw in list(draws.items()):
            if draw.columns:
                draws[source] = Draw(draw.rows, [self._slots.kept(each) for each in draw.columns])

    def _payload(self, head: Tap, scores: Tensor) -> _Call:
        return _Call(self._slots.kept(head.features), self._slots.kept(scores), head.only_output)

    def _choose_head(self, model: nn.Module, ran: list[Tap], scores: Tensor, size: int) -> Tap:
        calls = [LayerCall(tap, to_numpy(tap.output)) for tap in ran]
        head: Tap = find_head(calls, to_numpy(scores).reshape(size, -1)).layer
        self._heads[model] = [head.layer]
        return head

    def _kept_inputs(
        self, location: int, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Inputs, Hashable]:
        """A copy, or why there is none, and the call's identity."""
        identity = None
        try:
            identity = identity_of(args[0] if args else next(iter(kwargs.values()), None))
            tensors, keys = tensor_arguments(model, args, kwargs)
            if not self._recording.has_room(location, sum([tensor.nbytes for tensor in tensors])):
                return TOO_LARGE, identity
            earlier = self._recording.earlier_inputs(identity)
            if earlier is not None and are_equal(earlier, Batch(tuple(map(to_numpy, tensors)), keys)):
                return earlier, identity
            return Batch(tuple(map(self._slots.copy, tensors)), keys), identity
        except (RuntimeError, TypeError, ValueError) as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            return Missing(f"the model's inputs cannot be read as arrays ({cause})"), identity

    def results(self, recorded: Pass) -> Results:
        entries = recorded.entries.values()
        payloads = (
            self._run_again(recorded) if recorded.followed_by_skipped else [each.payload for each in entries]
        )
        features, scores, outputs = zip(*payloads, strict=True)
        sizes = [entry.size for entry in entries]
        return Results(
            features=_rows(features, sizes),
            scores=_rows(scores, sizes),
            labels=[entry.labels for entry in entries],
            inputs=[entry.inputs for entry in entries],
            head_outputs=None if any(each is None for each in outputs) else _rows(outputs, sizes),
        )

    def _run_again(self, recorded: Pass) -> list[_Call]:
        """What the model, as it is now, makes of the inputs of an earlier epoch."""
        model = recorded.model
        payloads = []
        with preserved(model, writes_tensors=True), inference(model):
            for entry in recorded.entries.values():
                assert isinstance(entry.inputs, Batch)
                scores, ran = tapped(self._heads[model], partial(call_model, model, entry.inputs))
                payloads.append(self._payload(ran[-1], scores))
        return payloads

    def weights(self) -> dict[str, Array]:
        state = float_state(open_model(self._recording.model))
        return {name: to_numpy(tensor) for name, tensor in state.items()}


def _in_a_forward() -> bool:
    """Whether a module is running. A library may have called it, to trace, export or summarise the model."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (name := frame.f_code.co_name) != "<module>":
        if name == "forward" and isinstance(frame.f_locals.get("self"), nn.Module):
            return True
        frame = frame.f_back
    return False


def _rows(batches: Sequence[Any], sizes: Sequence[int]) -> Array:
    return np.concatenate(
        [to_numpy(batch).reshape(size, -1) for batch, size in zip(batches, sizes, strict=True)]
    )
