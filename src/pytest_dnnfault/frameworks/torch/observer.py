"""Watches a forward pass, and gives every module call and function call a repeatable identity."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from .weights import is_packed

INPUT = "<input>"


class Place(NamedTuple):
    """One tensor of the nth call of a module, or of a function within it, during one forward pass."""

    owner: str
    function: str | None
    call: int
    output: int


@dataclass(frozen=True)
class Frame:
    """A module call that has not returned, with the versions that its inputs had."""

    name: str
    module: nn.Module
    versions: dict[int, int]


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def versions_of(tree: Any) -> dict[int, int]:
    """Counters that advance when a tensor's memory is written, by the address of that memory."""
    return {address(tensor): _version(tensor) for tensor in tensors_in(tree)}


def was_written(tensor: torch.Tensor, versions: dict[int, int]) -> bool:
    return versions.get(address(tensor), _version(tensor)) != _version(tensor)


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def function_name(function: Any) -> str:
    """The same name for `x + y`, `x += y`, `torch.add` and the ATen operator."""
    if getattr(function, "__name__", None) == "__get__":
        function = function.__self__
    return str(getattr(function, "__name__", type(function).__name__)).split(".")[0].strip("_")


class Observer(TorchFunctionMode):
    """Subclasses see each output through `output`, and may replace it."""

    def __init__(self, model: nn.Module, modules: Iterable[tuple[str, nn.Module]], functions: bool) -> None:
        super().__init__()
        self.model, self._modules, self._functions = model, list(modules), functions
        self.frames: list[Frame] = []
        self.calls: Counter[tuple[str, str | None]] = Counter()
        self._paused = False

    def begin(self, inputs: list[torch.Tensor]) -> None:
        """A forward pass starts."""

    def called(self, function: Any, arguments: Any, result: Any, versions: dict[int, int]) -> None:
        """A function, or a module with packed weights, has returned."""

    def output(self, place: Place, tensor: torch.Tensor, in_place: bool) -> torch.Tensor:
        return tensor

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as undo:
            for name, module in self._modules:
                if module is not self.model:
                    self._replace_forward(undo, module, self._watched(name, module, module.forward))
            self._replace_forward(undo, self.model, self._root(self.model.forward))
            yield

    @staticmethod
    def _replace_forward(undo: ExitStack, module: nn.Module, forward: Callable[..., Any]) -> None:
        attributes = vars(module)
        if "forward" in attributes:
            undo.callback(attributes.__setitem__, "forward", attributes["forward"])
        else:
            undo.callback(attributes.pop, "forward", None)
        attributes["forward"] = forward
        # Transformer layers skip their children for a fused kernel, unless one of them has a hook.
        undo.enter_context(module.register_forward_hook(lambda *_: None))

    def _root(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        watched = self._watched("", self.model, forward)

        def run(*args: Any, **kwargs: Any) -> Any:
            self.calls.clear()
            self.begin(tensors_in((args, kwargs)))
            args, kwargs = self._outputs(INPUT, None, (args, kwargs), {})
            with self if self._functions else nullcontext():
                return watched(*args, **kwargs)

        return run

    def _watched(self, name: str, module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            if self._paused or not (self.frames or module is self.model):
                return forward(*args, **kwargs)
            with self._pause():
                versions = versions_of((args, kwargs))
            self.frames.append(Frame(name, module, versions))
            try:
                if is_packed(module):
                    with self._pause():
                        result = forward(*args, **kwargs)
                        self.called(module, (args, kwargs), result, versions)
                else:
                    result = forward(*args, **kwargs)
                with self._pause():
                    return self._outputs(name, None, result, versions)
            finally:
                self.frames.pop()

        return run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused or not self.frames:
            return func(*args, **kwargs)
        versions = versions_of((args, kwargs))
        result = func(*args, **kwargs)
        self.called(func, (args, kwargs), result, versions)
        return self._outputs(self.frames[-1].name, function_name(func), result, versions)

    def _outputs(self, owner: str, function: str | None, result: Any, versions: dict[int, int]) -> Any:
        leaves, structure = pytree.tree_flatten(result)
        slots = [slot for slot, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        if not slots:
            return result
        call = self.calls[owner, function]
        self.calls[owner, function] += 1
        replaced = False
        for output, slot in enumerate(slots):
            tensor = leaves[slot]
            place = Place(owner, function, call, output)
            leaves[slot] = self.output(place, tensor, was_written(tensor, versions))
            replaced |= leaves[slot] is not tensor
        return pytree.tree_unflatten(leaves, structure) if replaced else result

    @contextmanager
    def _pause(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False
