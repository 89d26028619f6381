"""Trains and inspects a PyTorch model."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.export import UnflattenedModule
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from ...columns import Array
from ...data.conversion import to_numpy
from ...data.samples import Batch
from ..learning import (
    FROZEN,
    SMALLEST_PROBABILITY,
    TRAINED,
    DenseHead,
    Filler,
    LayerCall,
    Lesson,
    Training,
    are_probabilities,
    class_scores,
    find_head,
)
from ..norms import Anchor, Moments, Norm
from .calling import call_model
from .cloning import clone as clone
from .decomposed import QuantizedProgram
from .joining import tensor_of
from .layouts import channels_last, movable_kernels
from .norms import Anchoring
from .roles import roles_of
from .state import inference, preserved

HEADS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def scores(model: nn.Module, batch: Batch) -> Array:
    """The model's own answer in inference mode, with one row per sample. It leaves the model as it was."""
    with preserved(model, writes_tensors=True), inference(model):
        return to_numpy(call_model(model, batch)).reshape(len(batch), -1).copy()


def float_state(model: nn.Module) -> dict[str, torch.Tensor]:
    """The floating-point parameters and buffers themselves, by name."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return {name: tensor for name, tensor in tensors if tensor.is_floating_point()}


@contextmanager
def noting_calls(model: nn.Module) -> Iterator[list[LayerCall]]:
    """The calls, in the block, of the layers that can be a head."""
    calls: list[LayerCall] = []

    def note(layer: nn.Module, inputs: Any, output: torch.Tensor) -> None:
        calls.append(LayerCall(layer, to_numpy(output).copy()))

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, HEADS):
                hooks.enter_context(layer.register_forward_hook(note))
        yield calls


class TorchLearner:
    """The `Learner` of a PyTorch model."""

    def __init__(self, model: nn.Module, probe: Batch, last_step: str | None = None) -> None:
        if isinstance(model, UnflattenedModule | QuantizedProgram):
            raise ValueError(
                "An exported program is fixed in inference mode, and cannot be trained. Repair the module that it "
                "was exported from, and export the result."
            )
        self.model = model
        self.last_step = last_step
        with noting_calls(model) as calls:
            own = scores(model, probe)
        head = find_head(calls, own, partial(self._rerun, probe))
        self._head = head.layer
        self._dense_head = isinstance(head.layer, nn.Linear) and head.output.shape == own.shape
        softmaxed = are_probabilities(own) and own.tobytes() != head.output.tobytes()
        self._gives_probabilities = last_step == "sigmoid" if last_step else softmaxed
        self._roles = roles_of(model, self._tensors())
        self._kernels = movable_kernels(model, partial(scores, model, probe[[0, 0]]))
        model.eval()

    def _tensors(self) -> list[torch.Tensor]:
        return list(float_state(self.model).values())

    def _rerun(self, probe: Batch, layer: nn.Module, filler: Filler) -> Array:
        with layer.register_forward_hook(lambda _, inputs, output: output.new_tensor(filler(output.shape))):
            return class_scores(scores(self.model, probe), self.last_step)

    def weights(self) -> list[Array]:
        return [to_numpy(tensor).copy() for tensor in self._tensors()]

    def roles(self) -> list[str]:
        return self._roles

    def adopt(self, roles: Sequence[str]) -> None:
        self._roles = list(roles)
        for tensor, role in zip(self._tensors(), roles, strict=True):
            tensor.requires_grad_(role == TRAINED)

    def norms(self) -> list[Norm]:
        positions = {id(tensor): position for position, tensor in enumerate(self._tensors())}
        return [
            Norm(positions[id(layer.running_mean)], positions[id(layer.running_var)], layer.eps)
            for layer in self._norms(_BatchNorm, frozen=False)
        ]

    def _norms(self, kind: type, *, frozen: bool) -> list[Any]:
        roles = dict(zip(map(id, self._tensors()), self._roles, strict=True))
        layers = (each for each in self.model.modules() if isinstance(each, kind))
        stored = [each for each in layers if id(each.running_mean) in roles]
        return [each for each in stored if (roles[id(each.running_mean)] == FROZEN) == frozen]

    def load(self, weights: Iterable[Array]) -> None:
        for tensor, values in zip(self._tensors(), weights, strict=True):
            tensor.data.copy_(tensor_of(values))

    def observe(self, batch: Batch) -> tuple[Array, Array]:
        features: list[torch.Tensor] = []
        with (
            self._head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])),
            channels_last(self._kernels),
        ):
            own = scores(self.model, batch)
        return to_numpy(features[-1].flatten(1)), own

    def head(self) -> DenseHead | None:
        parts = [self._head.weight, self._head.bias]
        trainable = all(isinstance(each, nn.Parameter) and each.requires_grad for each in parts)
        if not (self._dense_head and trainable):
            return None
        return DenseHead(*(to_numpy(each).copy() for each in parts))

    def set_head(self, head: DenseHead) -> None:
        self._head.weight.data.copy_(torch.tensor(head.kernel))
        self._head.bias.data.copy_(torch.tensor(head.bias))

    def train(self, lesson: Lesson) -> list[Moments]:
        trained = [each for each in self.model.parameters() if each.requires_grad]
        optimizer = _optimizer(trained, lesson.training)
        loss = lesson.training.loss or nn.functional.cross_entropy
        anchoring = (
            Anchoring(self._norms(_BatchNorm, frozen=False), lesson.anchors) if lesson.anchors else None
        )
        with (
            _seeded(self.model, lesson.seed),
            torch.enable_grad(),
            _passing_buffers_restored(self.model),
            _training_mode(self.model, self._norms(_NormBase, frozen=True)),
        ):
            optimizer.zero_grad()
            for batch, labels in lesson.batches:
                with anchoring or nullcontext():
                    logits = self._logits(batch, lesson.offsets)
                loss(logits, torch.tensor(labels, device=logits.device)).backward()
                optimizer.step()
                optimizer.zero_grad()
        return anchoring.moments if anchoring else []

    def measure(self, batches: Iterable[Batch], anchors: Sequence[Anchor | None]) -> list[Moments]:
        anchoring = Anchoring(self._norms(_BatchNorm, frozen=False), anchors)
        with (
            channels_last(self._kernels),
            preserved(self.model, writes_tensors=True),
            inference(self.model),
            anchoring,
        ):
            for batch in batches:
                call_model(self.model, batch)
        return anchoring.moments

    def _logits(self, batch: Batch, offsets: Array | None) -> torch.Tensor:
        logits = call_model(self.model, batch).reshape(len(batch), -1)
        if self.last_step:
            other = 1 - logits if self._gives_probabilities else torch.zeros_like(logits)
            logits = torch.cat([other, logits], 1)
        if self._gives_probabilities:
            logits = logits.clamp_min(SMALLEST_PROBABILITY).log()
        if offsets is not None:
            logits = logits + logits.new_tensor(offsets)
        return logits


@contextmanager
def _seeded(model: nn.Module, seed: int) -> Iterator[None]:
    """The generators of the model's devices are as before afterwards."""
    devices = {each.device.index for each in model.parameters() if each.is_cuda}
    with torch.random.fork_rng(devices=devices):
        torch.default_generator.manual_seed(seed)
        for device in devices:
            torch.cuda.default_generators[device].manual_seed(seed)
        yield


@contextmanager
def _training_mode(model: nn.Module, frozen_norms: Iterable[nn.Module]) -> Iterator[None]:
    """Through the model's own methods, which may keep parts frozen, or take merged weights apart."""
    try:
        model.train()
        for norm in frozen_norms:
            norm.eval()
        yield
    finally:
        model.eval()


@contextmanager
def _passing_buffers_restored(model: nn.Module) -> Iterator[None]:
    """Undo changes to buffers that would not reach the repaired model, or a file of it: counters and caches."""
    with ExitStack() as undo:
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                if name in module._non_persistent_buffers_set or not buffer.is_floating_point():
                    undo.callback(setattr, module, name, buffer.clone())
        yield


def _optimizer(parameters: list[nn.Parameter], training: Training) -> Any:
    if callable(training.optimizer):
        return training.optimizer(parameters, training.learning_rate)
    if training.optimizer == "adam":
        return torch.optim.Adam(parameters, training.learning_rate)
    return torch.optim.SGD(parameters, training.learning_rate, training.momentum)


def learner(model: Any, probe: Batch, last_step: str | None) -> TorchLearner:
    return TorchLearner(model, probe, last_step)
