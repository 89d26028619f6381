"""Records a PyTorch script's model and loss calls.

A step of training empties the processor's caches, so each tensor operation here costs several microseconds. The path
that every step takes is kept short for that reason. It also keeps none of the step's own tensors, but copies them:
small ones that live on split the free memory, and every later step then pays for new pages.
"""

import inspect
import sys
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.loss import _Loss
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ...columns import Array
from ...data.conversion import to_numpy
from ...data.samples import Batch
from ..learning import LayerCall, find_head
from ..outputs import pick_output
from ..recording import (
    TOO_LARGE,
    Draw,
    Empty,
    Entry,
    Inputs,
    Labels,
    LossCall,
    Meaning,
    Missing,
    Pass,
    Recording,
    Results,
    are_equal,
)
from .calling import call_model
from .learning import HEADS, float_state
from .loading import open_model
from .state import inference, preserved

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
_SLOT_BYTES_AT_ONCE = 2**23
_MOST_KINDS_OF_SLOT = 16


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
        self._slots = _Slots(recording.empty)
        # The scores of the latest call, if it has one for each sample.
        self._only_output: Any = None
        _watch_loaders(recording)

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
        output, ran = self._unrecorded(_tapped, candidates, partial(call, *args, **kwargs))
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
        recording.add(location, training, Entry(payload, size, inputs), identity)
        if recording.training is not epoch:
            self._slots.clear()
        return output

    def _payload(self, head: "_Tap", scores: Tensor) -> _Call:
        return _Call(self._slots.kept(head.features), self._slots.kept(scores), head.only_output)

    def _choose_head(self, model: nn.Module, ran: list["_Tap"], scores: Tensor, size: int) -> "_Tap":
        calls = [LayerCall(tap, to_numpy(tap.output)) for tap in ran]
        head: _Tap = find_head(calls, to_numpy(scores).reshape(size, -1)).layer
        self._heads[model] = [head.layer]
        return head

    def _kept_inputs(
        self, location: int, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Inputs, Hashable]:
        """A copy, or why there is none, and the call's identity."""
        identity = None
        try:
            identity = _identity(args[0] if args else next(iter(kwargs.values()), None))
            tensors, keys = _tensor_arguments(model, args, kwargs)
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
                scores, ran = _tapped(self._heads[model], partial(call_model, model, entry.inputs))
                payloads.append(self._payload(ran[-1], scores))
        return payloads

    def weights(self) -> dict[str, Array]:
        state = float_state(open_model(self._recording.model))
        return {name: to_numpy(tensor) for name, tensor in state.items()}


class _Tap:
    """Stands in for a layer's `forward`, which costs less than a hook. It joins `ran` when the layer runs."""

    def __init__(self, layer: nn.Module, ran: list["_Tap"]) -> None:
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


class _Slots:
    """Copies tensors into arrays. These are made many at a time, so that a copy takes one operation."""

    def __init__(self, empty: Empty) -> None:
        self._empty = empty
        # By shape and type: unused arrays, each with a tensor on its memory, and how many were last made at once.
        self._free: dict[Hashable, list[tuple[Array, Tensor]]] = {}
        self._made: dict[Hashable, int] = {}

    def kept(self, tensor: Tensor) -> Any:
        """A copy of either kind. On an accelerator it stays there, so that the script does not have to wait for it."""
        if tensor.is_cpu:
            try:
                return self.copy(tensor)
            except (RuntimeError, TypeError):
                # As for a sparse tensor, or under `torch.vmap`.
                pass
        return tensor.detach().clone()

    def copy(self, tensor: Tensor) -> Array:
        kind = tensor.shape, tensor.dtype
        array, slot = (self._free.get(kind) or self._make(kind, tensor)).pop()
        slot.copy_(tensor.detach() if tensor.requires_grad else tensor)
        return array

    def clear(self) -> None:
        """Unused slots hold on to the whole block of memory that they lie in."""
        self._free.clear()
        self._made.clear()

    def _make(self, kind: Hashable, like: Tensor) -> list[tuple[Array, Tensor]]:
        """Twice as many as the last time, so that a shape which never comes again wastes little."""
        if len(self._free) > _MOST_KINDS_OF_SLOT:
            self.clear()
        count = max(1, min(2 * self._made.get(kind, 0), _SLOT_BYTES_AT_ONCE // max(1, like.nbytes)))
        dtype = to_numpy(torch.empty(0, dtype=like.dtype, device="cpu")).dtype
        block = self._empty((count, *like.shape), dtype)
        # Outside inference mode, a tensor that was made in it cannot be written to.
        with torch.inference_mode(False):
            slots = torch.from_numpy(block).unbind()
        self._made[kind] = count
        self._free[kind] = [(block[number, ...], slots[number]) for number in reversed(range(count))]
        return self._free[kind]


def _tapped(layers: list[nn.Module], call: Callable[[], Any]) -> tuple[Any, list[_Tap]]:
    """The call's result, and the taps of the layers that ran.

    They last for this call only, so that a script which saves or copies its model gets none.
    """
    ran: list[_Tap] = []
    taps = [_Tap(layer, ran) for layer in layers]
    try:
        return call(), ran
    finally:
        for tap in taps:
            tap.remove()


def _in_a_forward() -> bool:
    """Whether a module is running. A library may have called it, to trace, export or summarise the model."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (name := frame.f_code.co_name) != "<module>":
        if name == "forward" and isinstance(frame.f_locals.get("self"), nn.Module):
            return True
        frame = frame.f_back
    return False


def _tensor_arguments(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Sequence[Tensor], tuple[str, ...] | None]:
    """Of a call, and their names if they need any. Any other argument has to have its default value."""
    if not kwargs and all(isinstance(each, Tensor) for each in args):
        return args, None
    parameters = inspect.signature(open_model(model).forward).parameters
    names = [name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    if len(args) > len(names):
        raise TypeError("forward has no names for them")
    tensors = {}
    for name, value in [*zip(names, args, strict=False), *kwargs.items()]:
        if isinstance(value, Tensor):
            tensors[name] = value
        elif name not in parameters or not _is_default(value, parameters[name].default):
            raise TypeError(f"{name!r} is of type {type(value).__name__}, not a tensor")
    by_position = tensors.keys().isdisjoint(kwargs) and list(tensors) == names[: len(tensors)]
    return list(tensors.values()), None if by_position else tuple(tensors)


def _is_default(value: object, default: object) -> bool:
    return value is default or (isinstance(value, int | float | str) and value == default)


def _identity(inputs: object) -> Hashable:
    """Equal for two views of the same part of one tensor, which PyTorch has not written to in between."""
    if not isinstance(inputs, Tensor):
        return None
    base = inputs._base
    version = None if inputs.is_inference() else inputs._version
    # A live object has one plain weak reference, so the references are identical and no tensors get compared.
    return weakref.ref(inputs if base is None else base), inputs.storage_offset(), inputs.shape, version


def _rows(batches: Sequence[Any], sizes: Sequence[int]) -> Array:
    return np.concatenate(
        [to_numpy(batch).reshape(size, -1) for batch, size in zip(batches, sizes, strict=True)]
    )


def _watch_loaders(recording: Recording) -> None:
    """Note the positions of each batch that any DataLoader gives, however the script has wrapped it."""
    next_index: Any = _BaseDataLoaderIter._next_index
    next_batch = _BaseDataLoaderIter.__next__

    def noting_index(iterator: Any) -> Any:
        rows = next_index(iterator)
        # Workers are given positions ahead of time, and may outlast an epoch that was broken off.
        if getattr(iterator, "_noted_epoch", None) is not iterator._sampler_iter:
            iterator._noted_epoch = iterator._sampler_iter
            iterator._noted_rows = deque()
            # Its own, since a loader may run in another thread.
            iterator._noted_slots = _Slots(np.empty)
        iterator._noted_rows.append(rows)
        return rows

    def noting_batch(iterator: Any) -> Any:
        batch = next_batch(iterator)
        if pending := getattr(iterator, "_noted_rows", None):
            columns = [iterator._noted_slots.kept(each) for each in _label_columns(batch)]
            recording.draws["loader", id(iterator._dataset)] = Draw(pending.popleft(), columns)
        return batch

    for name, stand_in in (("_next_index", noting_index), ("__next__", noting_batch)):
        recording.cleanup.callback(setattr, _BaseDataLoaderIter, name, getattr(_BaseDataLoaderIter, name))
        setattr(_BaseDataLoaderIter, name, stand_in)


def _label_columns(batch: Any) -> list[Tensor]:
    """Class numbers have one axis. One-hot rows have two, as inputs may, but come last."""
    if not isinstance(batch, (list, tuple)):
        batch = list(batch.values()) if isinstance(batch, Mapping) else []
    tensors = [each for each in batch if isinstance(each, Tensor)]
    return [each for each in tensors if each.ndim == 1 or (each is tensors[-1] and each.ndim == 2)]
