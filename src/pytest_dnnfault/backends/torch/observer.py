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

from ..attributes import override
from .bounds import bound_kind
from .deprecated_int8 import is_packed
from .nested import without_nested_tensors
from .quantization import is_wrapper

INPUT = "<input>"

# Counters that advance when a tensor's memory is written, by the address of that memory.
Versions = dict[int, int]


class Place(NamedTuple):
    """One tensor of the nth call of a module, or of a function within it, during one forward pass."""

    owner: str
    function: str | None
    call: int
    output: int


@dataclass(frozen=True)
class Call:
    """A function that has returned, or a module that is one operation: a bound, or one with packed weights."""

    function: Any
    arguments: tuple[Any, dict[str, Any]]
    result: Any
    versions_before: Versions


def tensors_in(tree: Any) -> list[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        return [tree]
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def versions_of(tree: Any) -> Versions:
    return {address(tensor): version(tensor) for tensor in tensors_in(tree)}


def was_written(tensor: torch.Tensor, versions: Versions) -> bool:
    return versions.get(address(tensor), version(tensor)) != version(tensor)


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def address(tensor: torch.Tensor) -> int:
    """Equal for views of the same memory. Empty and sparse tensors share none."""
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise ValueError("torch.vmap and its kin hide tensors from hooks. Call the layers in a loop instead.")
    if tensor.layout != torch.strided or is_wrapper(tensor):
        return id(tensor)
    return tensor.untyped_storage().data_ptr() or id(tensor)


def function_name(function: Any) -> str:
    """The same name for `x + y`, `x += y`, `torch.add` and the ATen operator."""
    if getattr(function, "__name__", None) == "__get__":
        function = function.__self__
    name = getattr(function, "__name__", type(function).__name__)
    return str(name).split(".")[0].strip("_")


class Observer(TorchFunctionMode):
    """Subclasses see each output through `output`, and may replace it.

    A pass starts at the outermost watched call. That is the model's own, with its hooks, unless code
    reaches past it to an inner module; `partial_pass` then tells that calls are counted from there.
    `callers` names the modules that have not returned yet.
    """

    def __init__(self, model: nn.Module, modules: Iterable[tuple[str, nn.Module]], functions: bool) -> None:
        super().__init__()
        self.model = model
        self.callers: list[str] = []
        self.partial_pass = False
        self._modules = list(modules)
        self._watches_functions = functions
        self._calls: Counter[tuple[str, str | None]] = Counter()
        self._paused = False

    def begin(self, inputs: list[torch.Tensor]) -> None:
        """A pass of the whole model starts."""

    def called(self, call: Call) -> None:
        """A function has returned. Its outputs go to `output` next."""

    def output(self, place: Place, tensor: torch.Tensor, in_place: bool) -> torch.Tensor:
        return tensor

    @contextmanager
    def attached(self) -> Iterator[None]:
        model = self.model
        with ExitStack() as undo:
            undo.enter_context(without_nested_tensors(model, self._pause))
            for name, module in self._modules:
                if module is not model:
                    override(undo, module, "forward", self._watched(name, module, module.forward))
                    # Transformer layers skip their children for a fused kernel, unless one of them has a hook.
                    undo.enter_context(module.register_forward_hook(lambda *_: None))
            undo.enter_context(model.register_forward_hook(lambda *_: None))
            # `model(x)` runs the model's own hooks around forward, which users may also call directly.
            for entry in ("_call_impl", "forward"):
                override(undo, model, entry, self._entry(getattr(model, entry)))
            yield

    def _entry(self, method: Callable[..., Any]) -> Callable[..., Any]:
        watched = self._watched("", self.model, method)

        def run(*args: Any, **kwargs: Any) -> Any:
            if self.callers:
                return method(*args, **kwargs)
            self._calls.clear()
            self.partial_pass = False
            self.begin(tensors_in((args, kwargs)))
            args, kwargs = self._outputs(INPUT, None, (args, kwargs), {})
            return watched(*args, **kwargs)

        return run

    def _watched(self, name: str, module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        is_one_operation = is_packed(module) or bound_kind(module)

        def run(*args: Any, **kwargs: Any) -> Any:
            if self._paused:
                return forward(*args, **kwargs)
            outermost = not self.callers
            if outermost and module is not self.model:
                self._calls.clear()
                self.partial_pass = True
            with self._pause():
                versions = versions_of((args, kwargs))
            self.callers.append(name)
            try:
                if is_one_operation:
                    with self._pause():
                        result = forward(*args, **kwargs)
                        self.called(Call(module, (args, kwargs), result, versions))
                else:
                    # The mode stays on for the inner calls, so only the outermost enters it.
                    starts_mode = outermost and self._watches_functions
                    with self if starts_mode else nullcontext():
                        result = forward(*args, **kwargs)
                with self._pause():
                    return self._outputs(name, None, result, versions)
            finally:
                self.callers.pop()

        return run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused or not self.callers:
            return func(*args, **kwargs)
        versions = versions_of((args, kwargs))
        result = func(*args, **kwargs)
        self.called(Call(func, (args, kwargs), result, versions))
        return self._outputs(self.callers[-1], function_name(func), result, versions)

    def _outputs(self, owner: str, function: str | None, result: Any, versions: Versions) -> Any:
        leaves, structure = pytree.tree_flatten(result)
        slots = [slot for slot, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        if not slots:
            return result
        call = self._calls[owner, function]
        self._calls[owner, function] += 1
        replaced = False
        for output, slot in enumerate(slots):
            tensor = leaves[slot]
            place = Place(owner, function, call, output)
            leaves[slot] = self.output(place, tensor, was_written(tensor, versions))
            replaced |= leaves[slot] is not tensor
        return pytree.tree_unflatten(leaves, structure) if replaced else result

    @contextmanager
    def _pause(self) -> Iterator[None]:
        earlier = self._paused
        self._paused = True
        try:
            yield
        finally:
            self._paused = earlier
