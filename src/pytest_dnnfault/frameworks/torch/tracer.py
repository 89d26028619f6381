"""Records one real forward pass as a list of operations."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from .arrays import dtype_name
from .observer import INPUT, Observer, Place, address, function_name, tensors_in, was_written
from .weights import Weights

# These hand a tensor's values to Python, where they can steer the model unseen.
_ESCAPES = {
    *("allclose", "array", "bool", "complex", "contains", "dlpack", "equal", "float", "index", "int"),
    *("is_nonzero", "item", "local_scalar_dense", "numpy", "tolist"),
}


@dataclass(frozen=True)
class Ref:
    """The result of an earlier operation."""

    op: int


@dataclass
class Op:
    """One output of a call. Without a function it is a model input, or another name for its argument.

    `leaves` are the flattened arguments, `written` the slots among them that the call changes.
    """

    function: Any
    name: str
    leaves: list[Any]
    shape: tuple[int, ...]
    like: torch.Tensor
    owner: str = ""
    structure: Any = None
    output: int = 0
    written: tuple[int, ...] = ()
    is_view: bool = False
    weights: frozenset[str] = frozenset()
    from_inputs: bool = False
    from_faults: bool = False

    @property
    def sources(self) -> list[int]:
        return list(dict.fromkeys(leaf.op for leaf in self.leaves if isinstance(leaf, Ref)))

    @property
    def dtype(self) -> str:
        return dtype_name(self.like)


@dataclass
class Trace:
    """`places` gives the operation behind each output that could be a site."""

    ops: list[Op] = field(default_factory=list)
    places: dict[Place, int] = field(default_factory=dict)
    output: int = -1
    obstacle: str | None = None
    branches_on_inputs: bool = False


def is_faultable(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_quantized


class Tracer(Observer):
    def __init__(self, model: nn.Module, weights: Weights) -> None:
        super().__init__(model, model.named_modules(), functions=True)
        self.trace = Trace()
        self._weights = weights
        # None marks a tensor that was changed through another view of its memory.
        self._op_of: dict[int, int | None] = {}
        # Holding every tensor also keeps ids and addresses from being reused.
        self._sharing: defaultdict[int, list[torch.Tensor]] = defaultdict(list)

    def finish(self, scores: torch.Tensor) -> Trace:
        output = self._leaf(scores)
        if isinstance(output, Ref) and self.trace.ops[output.op].from_inputs:
            self.trace.output = output.op
        else:
            self._give_up("its scores are computed outside PyTorch")
        return self.trace

    def begin(self, inputs: list[torch.Tensor]) -> None:
        for tensor in inputs:
            op = Op(None, INPUT, [], tuple(tensor.shape), _like(tensor), from_inputs=True)
            op.from_faults = is_faultable(tensor)
            self._bind(tensor, self._append(op))

    def called(self, function: Any, arguments: Any, result: Any, versions: dict[int, int]) -> None:
        packed = isinstance(function, nn.Module)
        name = "packed" if packed else function_name(function)
        given, structure = pytree.tree_flatten(arguments)
        written = tuple(
            slot for slot, x in enumerate(given) if isinstance(x, torch.Tensor) and was_written(x, versions)
        )
        outputs = tensors_in(result)
        if not outputs and not written and name not in _ESCAPES:
            return
        # These take only a type and a device from the tensor.
        unread = 0 if name.startswith("new_") else 1 if name in ("to", "type_as") else None
        leaves = [
            _like(leaf) if slot == unread and isinstance(leaf, torch.Tensor) else self._leaf(leaf)
            for slot, leaf in enumerate(given)
        ]
        sources = [self.trace.ops[leaf.op] for leaf in leaves if isinstance(leaf, Ref)]
        names = self._weights.names
        weights = frozenset(names[id(leaf)] for leaf in leaves if id(leaf) in names)
        weights |= self._weights.packed_in(function) if packed else frozenset()
        from_inputs = any(source.from_inputs for source in sources)
        from_faults = bool(weights) or any(source.from_faults for source in sources)
        owner = self.frames[-1].name
        if not outputs and not written:
            if from_faults:
                self._give_up(f"its control flow depends on the data ({name}() in {owner or 'forward'})")
            self.trace.branches_on_inputs |= from_inputs
            return
        if packed and ".dynamic" in type(function).__module__:
            self._give_up("dynamic quantization scales each batch by all its samples")
        if any(not isinstance(leaves[slot], Ref) for slot in written):
            self._give_up(f"it changes its own state ({name}() in {owner or 'forward'})")
        for slot in written:
            self._rebind_aliases(given[slot], None)
        for output, tensor in enumerate(outputs or [given[written[0]]]):
            in_place = any(tensor is given[slot] for slot in written)
            op = Op(function, name, leaves, tuple(tensor.shape), _like(tensor), owner, structure, output)
            op.written, op.weights, op.from_inputs = written, weights, from_inputs
            op.is_view = not in_place and address(tensor) in versions
            op.from_faults = from_faults or (from_inputs and is_faultable(tensor))
            if in_place:
                self._rebind_aliases(tensor, self._append(op))
            elif not any(tensor is leaf for leaf in given):
                self._bind(tensor, self._append(op))

    def output(self, place: Place, tensor: torch.Tensor, in_place: bool) -> torch.Tensor:
        source = self._leaf(tensor)
        if not isinstance(source, Ref) or not is_faultable(tensor):
            return tensor
        earlier = self.trace.ops[source.op]
        if place.function is not None:
            if source.op not in self.trace.places.values() and earlier.name == place.function:
                self.trace.places[place] = source.op
            return tensor
        # A module's output is a value of its own: a fault in it must not reach readers of its input.
        op = Op(None, "alias", [source], earlier.shape, earlier.like, place.owner, is_view=True)
        op.from_inputs, op.from_faults = earlier.from_inputs, earlier.from_faults
        self.trace.places[place] = number = self._append(op)
        if in_place:
            self._rebind_aliases(tensor, number)
            return tensor
        self._bind(alias := tensor.detach(), number)
        return alias

    def _leaf(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or id(value) not in self._op_of:
            return value
        if (op := self._op_of[id(value)]) is None:
            self._give_up("it changes a tensor in place through a view of it")
            return value
        return Ref(op)

    def _append(self, op: Op) -> int:
        self.trace.ops.append(op)
        return len(self.trace.ops) - 1

    def _bind(self, tensor: torch.Tensor, op: int) -> None:
        self._op_of[id(tensor)] = op
        self._sharing[address(tensor)].append(tensor)

    def _rebind_aliases(self, tensor: torch.Tensor, op: int | None) -> None:
        for other in self._sharing[address(tensor)]:
            self._op_of[id(other)] = op if _geometry(other) == _geometry(tensor) else None

    def _give_up(self, reason: str) -> None:
        self.trace.obstacle = self.trace.obstacle or reason


def _geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _like(tensor: torch.Tensor) -> torch.Tensor:
    """An empty tensor of the same type, device and quantization."""
    if tensor.is_quantized and tensor.qscheme() == torch.per_tensor_affine:
        return torch.quantize_per_tensor(
            torch.empty(0), tensor.q_scale(), tensor.q_zero_point(), tensor.dtype
        )
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device)
