"""Trains and inspects a PyTorch model."""

import copy
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from ..learning import Array, Training, are_probabilities
from ..samples import Batch
from .adapter import call_model, inference
from .data import to_numpy

HEADS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
NO_HEAD = "The model has no linear or convolution layer whose input could serve as its features."


def clone(model: nn.Module) -> nn.Module:
    return copy.deepcopy(model)


def as_features(head_input: torch.Tensor) -> torch.Tensor:
    return head_input.detach().flatten(1)


def float_state(model: nn.Module) -> dict[str, torch.Tensor]:
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return {name: tensor.data for name, tensor in tensors if tensor.is_floating_point()}


class TorchLearner:
    def __init__(self, model: nn.Module, probe: Batch) -> None:
        self.model = model
        called: list[tuple[Any, torch.Tensor]] = []
        with ExitStack() as hooks, inference(model):
            for layer in (each for each in model.modules() if isinstance(each, HEADS)):
                hooks.enter_context(layer.register_forward_hook(lambda m, _, y: called.append((m, y))))
            scores = call_model(model, probe)
        if not called:
            raise ValueError(NO_HEAD)
        self._head, logits = called[-1]
        self._softmaxed = are_probabilities(to_numpy(scores).reshape(len(probe), -1)) and scores is not logits
        self._dense_head = isinstance(self._head, nn.Linear) and logits.shape == scores.shape

    def weights(self) -> dict[str, Array]:
        return {name: to_numpy(tensor).copy() for name, tensor in float_state(self.model).items()}

    def trainable(self) -> set[str]:
        return {name for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def load(self, weights: Iterable[Array]) -> None:
        for tensor, values in zip(float_state(self.model).values(), weights, strict=True):
            tensor.copy_(torch.tensor(values))

    def observe(self, batch: Batch) -> tuple[Array, Array]:
        seen: list[torch.Tensor] = []
        with (
            self._head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])),
            inference(self.model),
        ):
            scores = call_model(self.model, batch)
        return to_numpy(as_features(seen[-1])), to_numpy(scores).reshape(len(batch), -1)

    def head(self) -> tuple[Array, Array] | None:
        kernel, bias = self._head.weight, self._head.bias
        if (
            not (self._dense_head and isinstance(kernel, nn.Parameter) and kernel.requires_grad)
            or bias is None
        ):
            return None
        return to_numpy(kernel).copy(), to_numpy(bias).copy()

    def set_head(self, kernel: Array, bias: Array) -> None:
        self._head.weight.data.copy_(torch.tensor(kernel))
        self._head.bias.data.copy_(torch.tensor(bias))

    def train(
        self, batches: Iterable[tuple[Batch, Array]], training: Training, offsets: Array | None, seed: int
    ) -> None:
        optimizer = _optimizer([p for p in self.model.parameters() if p.requires_grad], training)
        loss = training.loss or nn.functional.cross_entropy
        with ExitStack() as undo, torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(seed)
            undo.callback(optimizer.zero_grad)
            for module in self.model.modules():
                undo.callback(setattr, module, "training", module.training)
                module.training = offsets is None or not isinstance(module, nn.modules.batchnorm._BatchNorm)
            for batch, labels in batches:
                logits = call_model(self.model, batch).flatten(1)
                logits = logits.clamp_min(1e-30).log() if self._softmaxed else logits
                logits = logits if offsets is None else logits + logits.new_tensor(offsets)
                optimizer.zero_grad()
                loss(logits, torch.tensor(labels, device=logits.device)).backward()
                optimizer.step()


def _optimizer(parameters: list[nn.Parameter], training: Training) -> Any:
    if callable(training.optimizer):
        return training.optimizer(parameters, training.learning_rate)
    if training.optimizer == "adam":
        return torch.optim.Adam(parameters, training.learning_rate)
    return torch.optim.SGD(parameters, training.learning_rate, training.momentum)


learner = TorchLearner
