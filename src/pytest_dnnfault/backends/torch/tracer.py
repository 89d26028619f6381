"""Records one real forward pass."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from .bounds import bound_kind
from .deprecated_int8 import empty_like
from .joining import joined
from .kernels import KernelWatch
from .observer import INPUT, Call, Observer, Place, address, function_name, tensors_in, was_written
from .quantization import QUANTIZERS
from .trace import Op, Origins, Ref, Trace, is_faultable, title
from .weights import Weights

# These tell Python about a tensor's form. Any other call that returns no tensor may hand it the values,
# where they can steer the model unseen.
_QUERIES = {
    *("assert_tensor_metadata", "data_ptr", "dim", "element_size", "get_device", "hash", "len", "ndimension"),
    *("nelement", "numel", "q_scale", "q_zero_point", "qscheme", "register_hook", "result_type"),
    *("retain_grad", "size", "storage_offset", "stride", "sym_numel", "sym_size", "type"),
}


class Tracer(Observer):
    """With `kernels`, it also finds random operations and sizes that depend on values."""

    def __init__(self, model: nn.Module, weights: Weights, kernels: KernelWatch | None) -> None:
        super().__init__(model, model.named_modules(), functions=True)
        self._trace = Trace()
        self._weights = weights
        self._kernels = kernels
        self._thread = threading.get_ident()
        self._placed: set[int] = set()
        # Tensors that the pass did not compute, by their address. Writing to one changes the model.
        self._outside: dict[int, torch.Tensor] = {}
        # None marks a tensor that was changed through another view of its memory.
        self._op_of: dict[int, int | None] = {}
        # For such a tensor, the operations that its values come from.
        self._writers: defaultdict[int, set[int]] = defaultdict(set)
        # Holding every tensor also keeps ids and addresses from being reused.
        self._sharing: defaultdict[int, list[torch.Tensor]] = defaultdict(list)

    def finish(self, returned: torch.Tensor) -> Trace:
        output = self._leaf(returned)
        if isinstance(output, Ref) and self._trace.ops[output.op].origins.inputs:
            self._trace.output = output.op
        else:
            self._give_up("its scores are computed outside PyTorch")
        return self._trace

    @property
    def trace(self) -> Trace:
        """What has been recorded so far."""
        return self._trace

    def reference(self, tensor: torch.Tensor) -> Any:
        """Stands for the values that a tensor has now, in `finish_joined`."""
        with self._pause():
            return self._leaf(tensor)

    def finish_joined(self, parts: Sequence[Any]) -> Trace:
        """End with an operation that joins the tensors with these references. It has no place, and so is no site."""
        ops = self._trace.ops
        if not all(isinstance(part, Ref) for part in parts):
            self._give_up("some of its outputs are computed outside PyTorch")
            return self._trace
        sources = [ops[part.op] for part in parts]
        row = joined(*(torch.empty(op.shape, dtype=op.like.dtype, device="meta") for op in sources))
        op = Op(
            function=joined,
            name="joined",
            leaves=list(parts),
            shape=tuple(row.shape),
            like=sources[0].like.to(row.dtype),
            origins=self._origins(parts, frozenset(), "joined"),
            structure=pytree.tree_structure((tuple(range(len(parts))), {})),
        )
        self._trace.output = self._append(op)
        return self._trace

    def restart(self, inputs: list[torch.Tensor]) -> None:
        """Forget the pass so far, and take these tensors as its inputs."""
        earlier = self._trace
        self._trace = Trace(steering_weights=set().union(*(op.weights for op in earlier.ops)))
        self._trace.steering_random = next(
            (op.origins.random for op in earlier.ops if op.origins.random), None
        )
        self._placed.clear()
        self._op_of.clear()
        self._writers.clear()
        with self._pause():
            self.begin(inputs)

    def begin(self, inputs: list[torch.Tensor]) -> None:
        for tensor in inputs:
            origins = Origins(inputs=True, activations=is_faultable(tensor))
            op = Op(None, INPUT, [], tuple(tensor.shape), empty_like(tensor), origins)
            self._bind(tensor, self._append(op))

    def called(self, call: Call) -> None:
        given, structure = pytree.tree_flatten(call.arguments)
        written = tuple(
            slot
            for slot, leaf in enumerate(given)
            if isinstance(leaf, torch.Tensor) and was_written(leaf, call.versions_before)
        )
        outputs = tensors_in(call.result) or [given[slot] for slot in written[:1]]
        name = _name_of(call.function)
        packed = name == "packed"
        if not outputs and _is_query(call.function, name):
            return

        where = title(name, self.callers[-1])
        leaves = self._leaves(name, given)
        weights = self._weights.among(leaves)
        if packed:
            weights |= self._weights.packed_in(call.function)
        origins = self._origins(leaves, weights, where)
        if self._kernels is not None and self._kernels.sized_by_values:
            self._escape(leaves, origins, f"the size of a tensor depends on the data ({where})")
        if self._kernels is not None:
            self._kernels.reset()
        if name == "set" or any(address(given[slot]) in self._outside for slot in written):
            self._give_up(f"it changes its own state ({where})")
        if packed and ".dynamic" in type(call.function).__module__:
            self._give_up("dynamic quantization scales each batch by all its samples")
        if not outputs:
            self._escape(leaves, origins, f"its control flow depends on the data ({where})")
            return

        for slot in written:
            self._rebind_aliases(given[slot], None)
        for number, tensor in enumerate(outputs):
            in_place = any(tensor is given[slot] for slot in written)
            if not in_place and any(tensor is leaf for leaf in given):
                continue
            becomes_activation = origins.inputs and is_faultable(tensor)
            op = Op(
                function=call.function,
                name=name,
                leaves=leaves,
                shape=tuple(tensor.shape),
                like=empty_like(tensor),
                origins=replace(origins, activations=True) if becomes_activation else origins,
                owner=self.callers[-1],
                structure=structure,
                output=number,
                written=written,
                weights=weights,
                is_view=not in_place and address(tensor) in call.versions_before,
                is_contiguous=tensor.layout != torch.strided or tensor.is_contiguous(),
                autocast=_autocast_type(tensor.device.type),
            )
            if in_place:
                self._rebind_aliases(tensor, self._append(op))
            else:
                self._bind(tensor, self._append(op))

    def output(self, place: Place, tensor: torch.Tensor, in_place: bool) -> torch.Tensor:
        if threading.get_ident() != self._thread:
            raise ValueError(
                f"{place.owner!r} runs in another thread, where it cannot be watched. Call it directly."
            )
        source = self._leaf(tensor)
        if not isinstance(source, Ref):
            return tensor
        earlier = self._trace.ops[source.op]
        if not is_faultable(tensor) and earlier.name not in QUANTIZERS:
            return tensor
        if place.function is not None:
            if source.op not in self._placed and earlier.name == place.function:
                self._place(place, source.op)
            return tensor
        # A module's output is a value of its own: a fault in it must not reach readers of its input.
        op = Op(None, "alias", [source], earlier.shape, earlier.like, earlier.origins, place.owner)
        op.is_view = True
        op.is_contiguous = earlier.is_contiguous
        number = self._append(op)
        self._place(place, number)
        if in_place:
            self._rebind_aliases(tensor, number)
            return tensor
        alias = tensor.detach()
        self._bind(alias, number)
        return alias

    def _leaves(self, name: str, given: Sequence[Any]) -> list[Any]:
        """The arguments, with references in place of the results of earlier operations."""
        leaves = []
        for slot, value in enumerate(given):
            lends_type = (slot == 0 and name.startswith("new_")) or (slot == 1 and name in ("to", "type_as"))
            if lends_type and isinstance(value, torch.Tensor):
                leaves.append(empty_like(value))
            else:
                leaves.append(self._leaf(value))
        return leaves

    def _leaf(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in self._op_of:
            self._outside[address(value)] = value
            return value
        op = self._op_of[id(value)]
        if op is None:
            self._give_up("it changes a tensor in place through a view of it")
            op = self._op_of[id(value)] = self._append(self._overwritten(value))
        return Ref(op)

    def _overwritten(self, tensor: torch.Tensor) -> Op:
        """It cannot be run again, but tells what the tensor depends on."""
        leaves = [Ref(op) for op in sorted(self._writers.pop(id(tensor), ()))]
        origins = self._origins(leaves, frozenset(), "")
        shape = tuple(tensor.shape)
        return Op(None, "overwritten", leaves, shape, empty_like(tensor), origins, is_view=True)

    def _origins(self, leaves: Sequence[Any], weights: frozenset[str], where: str) -> Origins:
        sources = [self._trace.ops[leaf.op].origins for leaf in leaves if isinstance(leaf, Ref)]
        activations = any(source.activations for source in sources)
        random = next((source.random for source in sources if source.random), None)
        if self._kernels is not None and self._kernels.drew_at_random:
            random = random or where
        # Once a tensor is an activation, no decision needs its weights, and listing them would be slow.
        upstream = frozenset() if activations else weights.union(*(source.weights for source in sources))
        return Origins(any(source.inputs for source in sources), activations, upstream, random)

    def _escape(self, leaves: Sequence[Any], origins: Origins, reason: str) -> None:
        """Python learns something of a tensor's values."""
        if origins.activations:
            self._trace.obstacle = self._trace.obstacle or reason
            if self._trace.first_look is None:
                self._trace.first_look = len(self._trace.ops)
        self._trace.escaped.update(leaf.op for leaf in leaves if isinstance(leaf, Ref))
        self._trace.steered |= origins.inputs
        self._trace.steering_weights |= origins.weights
        self._trace.steering_random = self._trace.steering_random or origins.random

    def _append(self, op: Op) -> int:
        self._trace.ops.append(op)
        return len(self._trace.ops) - 1

    def _place(self, place: Place, op: int) -> None:
        self._trace.places[place] = op
        self._placed.add(op)

    def _bind(self, tensor: torch.Tensor, op: int) -> None:
        self._op_of[id(tensor)] = op
        self._sharing[address(tensor)].append(tensor)

    def _rebind_aliases(self, tensor: torch.Tensor, op: int | None) -> None:
        for other in self._sharing[address(tensor)]:
            writers = (self._op_of.get(id(other)), op)
            self._writers[id(other)].update(each for each in writers if each is not None)
            self._op_of[id(other)] = op if _geometry(other) == _geometry(tensor) else None

    def _give_up(self, reason: str) -> None:
        """A value took a way that the operations do not show."""
        self._trace.is_complete = False
        self._trace.obstacle = self._trace.obstacle or reason


def _name_of(function: Any) -> str:
    if not isinstance(function, nn.Module):
        return function_name(function)
    return "bound" if bound_kind(function) else "packed"


def _is_query(function: Any, name: str) -> bool:
    is_property = getattr(function, "__name__", None) == "__get__" and "array" not in name
    return is_property or name in _QUERIES or (name.startswith("is_") and name != "is_nonzero")


def _autocast_type(device: str) -> torch.dtype | None:
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


def _geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()
