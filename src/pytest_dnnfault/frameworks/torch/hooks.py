"""The plain executor's hooks: they hand chosen outputs to a function that edits them."""

from collections.abc import Collection, Mapping

import torch
from torch import nn

from ..interface import Tamper
from .arrays import from_numpy, requantized, storage, to_numpy
from .batching import Batching
from .observer import Observer, Place


class _AtPlaces(Observer):
    def __init__(self, model: nn.Module, places: Collection[Place]) -> None:
        functions = any(place.function for place in places)
        owners = {place.owner for place in places}
        # A function's identity depends on the module that calls it, so all must then be watched.
        modules = [(name, module) for name, module in model.named_modules() if functions or name in owners]
        super().__init__(model, modules, functions)


class Keeper(_AtPlaces):
    """Keeps copies of outputs under given names."""

    def __init__(self, model: nn.Module, names: Mapping[Place, tuple[Batching, str]]) -> None:
        super().__init__(model, names)
        self._names = names
        self.kept: dict[str, torch.Tensor] = {}

    def output(self, place: Place, tensor: torch.Tensor, in_place: bool) -> torch.Tensor:
        if place in self._names:
            batching, name = self._names[place]
            self.kept[name] = batching.first(storage(tensor).clone())
        return tensor


class Hooks(_AtPlaces):
    def __init__(self, model: nn.Module, tampers: Mapping[Place, tuple[Batching, Tamper]]) -> None:
        super().__init__(model, tampers)
        self._tampers = tampers
        self._batch_size = 0

    def begin(self, inputs: list[torch.Tensor]) -> None:
        self._batch_size = len(inputs[0])

    def output(self, place: Place, tensor: torch.Tensor, in_place: bool) -> torch.Tensor:
        if place not in self._tampers:
            return tensor
        batching, tamper = self._tampers[place]
        faulty = storage(tensor).detach().clone()
        # A model may squeeze a batch of one away.
        by_sample = faulty if self._batch_size == 1 else batching.first(faulty)
        values = to_numpy(by_sample.reshape(self._batch_size, -1)).copy()
        tamper(values)
        by_sample.copy_(from_numpy(values, faulty).view(by_sample.shape))
        faulty = requantized(faulty, tensor)
        # An operation that worked in place has other readers, through the tensor that it was given.
        return tensor.copy_(faulty) if in_place else faulty
