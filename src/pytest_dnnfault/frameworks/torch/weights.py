"""Reads and writes a module's weights, including those that quantized layers keep packed."""

from collections.abc import Iterator
from typing import Any

import torch
from numpy.typing import NDArray
from torch import nn

from ...formats import FORMATS
from ...sites import WEIGHTS, Site
from .arrays import TorchArrays, dtype_name, requantized, storage, to_numpy

_PACKED = ("weight", "bias")


def is_packed(module: nn.Module) -> bool:
    return hasattr(module, "_weight_bias") and not type(module).__name__.endswith("PackedParams")


def path(owner: str, name: str) -> str:
    return f"{owner}.{name}" if owner else name


class Weights:
    def __init__(self, model: nn.Module, arrays: TorchArrays) -> None:
        self._model, self._arrays = model, arrays
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        self.names = {id(parameter): name for name, parameter in model.named_parameters()}
        self._packed: dict[str, tuple[Any, int]] = {
            path(owner, name): (module, slot)
            for owner, module in model.named_modules()
            if is_packed(module)
            for slot, name in enumerate(_PACKED)
            if module._weight_bias()[slot] is not None
        }

    def packed_in(self, module: nn.Module) -> frozenset[str]:
        return frozenset(name for name, (owner, _) in self._packed.items() if owner is module)

    def owner(self, name: str) -> str:
        return name if name in self._packed else self.names[id(self._parameters[name])]

    def sites(self, used: set[str] | None) -> Iterator[Site]:
        """`used` names the weights that reach the scores, where that is known."""
        for name in [*self._parameters, *self._packed]:
            tensor = self._tensor(name)
            if dtype_name(tensor) in FORMATS and tensor.numel():
                kind = type(self._model.get_submodule(name.rpartition(".")[0])).__name__
                hidden = self.owner(name) != name or (used is not None and name not in used)
                yield Site(name, WEIGHTS, kind, tuple(tensor.shape), dtype_name(tensor), hidden)

    def _tensor(self, name: str) -> torch.Tensor:
        if name in self._packed:
            module, slot = self._packed[name]
            tensor: torch.Tensor = module._weight_bias()[slot]
            return tensor
        # Writing through `data` leaves autograd's record of the parameter untouched.
        return self._parameters[name].data

    def read(self, name: str, flat: NDArray[Any]) -> NDArray[Any]:
        return self._arrays.read(storage(self._tensor(name)), flat)

    def write(self, name: str, flat: NDArray[Any], values: NDArray[Any]) -> None:
        tensor = self._tensor(name)
        if name not in self._packed:
            with torch.inference_mode(tensor.is_inference()):
                self._arrays.write(tensor, flat, values)
            return
        module, slot = self._packed[name]
        pair = list(module._weight_bias())
        pair[slot] = requantized(self._arrays.write(storage(tensor).detach().clone(), flat, values), tensor)
        module.set_weight_bias(*pair)

    def state(self) -> Iterator[tuple[str, NDArray[Any]]]:
        for name, tensor in [*self._model.named_parameters(), *self._model.named_buffers()]:
            yield name, to_numpy(tensor)
        for name in self._packed:
            yield name, to_numpy(self._tensor(name).dequantize())
