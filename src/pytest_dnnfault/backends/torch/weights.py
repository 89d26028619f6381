"""Reads and writes what a module stores: parameters, buffers, and the weights that quantized layers pack."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ...columns import Array
from ...faults.formats import FORMATS
from ...faults.sites import WEIGHTS, Site
from .arrays import TorchArrays, dtype_name, requantized, storage, to_numpy

_PACKED = ("weight", "bias")


def is_packed(module: nn.Module) -> bool:
    return hasattr(type(module), "_weight_bias") and not type(module).__name__.endswith("PackedParams")


def path(owner: str, name: str) -> str:
    return f"{owner}.{name}" if owner else name


class Weights:
    """`names` maps the id of each parameter and buffer to its first name."""

    def __init__(self, model: nn.Module, arrays: TorchArrays) -> None:
        self._model = model
        self._arrays = arrays
        self._tensors: dict[str, torch.Tensor] = {
            **dict(model.named_parameters(remove_duplicate=False)),
            **dict(model.named_buffers(remove_duplicate=False)),
        }
        self.names: dict[int, str] = {}
        for name, tensor in self._tensors.items():
            self.names.setdefault(id(tensor), name)
        self._packed: dict[str, tuple[Any, int]] = {}
        for owner, module in model.named_modules():
            # Recurrent layers give a mapping instead of a pair, and cannot be written.
            if is_packed(module) and isinstance(module._weight_bias(), tuple):
                for slot, tensor in enumerate(module._weight_bias()):
                    if tensor is not None:
                        self._packed[path(owner, _PACKED[slot])] = module, slot

    def among(self, values: Iterable[Any]) -> frozenset[str]:
        return frozenset(self.names[id(value)] for value in values if id(value) in self.names)

    def packed_in(self, module: nn.Module) -> frozenset[str]:
        return frozenset(name for name, (owner, _) in self._packed.items() if owner is module)

    def owner(self, name: str) -> str:
        return name if name in self._packed else self.names[id(self._tensors[name])]

    def sites(self, used: Collection[str]) -> Iterator[Site]:
        """`used` names the weights that reach the output."""
        for name in [*self._tensors, *self._packed]:
            tensor = self._tensor(name)
            if dtype_name(tensor) in FORMATS and tensor.numel() and tensor.layout == torch.strided:
                layer = self._model.get_submodule(name.rpartition(".")[0])
                yield Site(
                    name=name,
                    target=WEIGHTS,
                    kind=type(layer).__name__,
                    shape=tuple(tensor.shape),
                    dtype=dtype_name(tensor),
                    by_name_only=name not in used,
                )

    def overlapping(self) -> set[str]:
        """The weights that share memory with another, as a transposed decoder does with its encoder."""
        spans = []
        for name in self.names.values():
            tensor = self._tensors[name]
            if tensor.layout == torch.strided and tensor.numel():
                axes = zip(tensor.shape, tensor.stride(), strict=True)
                last = sum((size - 1) * step for size, step in axes)
                spans.append((tensor.data_ptr(), tensor.data_ptr() + last * tensor.element_size(), name))
        found: set[str] = set()
        # In the order of their starts, a span overlaps the earlier one that reaches furthest, if any.
        reach = -1
        reaching = ""
        for start, end, name in sorted(spans):
            if start <= reach:
                found.update((name, reaching))
            if end > reach:
                reach = end
                reaching = name
        return found

    def _tensor(self, name: str) -> torch.Tensor:
        if name in self._packed:
            module, slot = self._packed[name]
            tensor: torch.Tensor = module._weight_bias()[slot]
            return tensor
        # Writing through `data` leaves autograd's record of the parameter untouched.
        return self._tensors[name].data

    def read(self, name: str, flat: Array) -> Array:
        return self._arrays.read(storage(self._tensor(name)), flat)

    def write(self, name: str, flat: Array, values: Array) -> None:
        # Autocast keeps the copies that it made of weights, and would go on reading those.
        torch.clear_autocast_cache()
        tensor = self._tensor(name)
        if name in self._packed:
            module, slot = self._packed[name]
            stored = self._arrays.write(storage(tensor).detach().clone(), flat, values)
            pair = list(module._weight_bias())
            pair[slot] = requantized(stored, tensor)
            module.set_weight_bias(*pair)
        elif tensor.is_quantized:
            tensor.copy_(requantized(self._arrays.write(storage(tensor), flat, values), tensor))
        else:
            with torch.inference_mode(tensor.is_inference()):
                self._arrays.write(tensor, flat, values)

    def state(self) -> Iterator[tuple[str, Array]]:
        for name, tensor in [*self._model.named_parameters(), *self._model.named_buffers()]:
            yield name, to_numpy(tensor if tensor.layout == torch.strided else tensor.to_dense())
        for name in self._packed:
            yield name, to_numpy(self._tensor(name).dequantize())
