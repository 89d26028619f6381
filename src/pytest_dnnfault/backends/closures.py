"""Points the functions that a copied model holds at the copy's own parts."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from types import CellType, FunctionType, MethodType
from typing import Any

# How far to look for a model's parts in nested closures and containers, which may form cycles.
_DEEPEST = 3


def rebound(function: FunctionType, is_part: Callable[[Any], bool], copy_of: Callable[[Any], Any]) -> Any:
    """The function, or a copy of it that uses the copies of the model's parts in their place.

    `copy.deepcopy` shares functions, so a copied `lambda x: self.head(x)` would run the original's head.

    Args:
        function: A function that a model holds.
        is_part: Whether an object is part of the model.
        copy_of: Gives the copy of such a part, or of a method or container that holds one.
    """

    def replaced(value: Any) -> Any:
        return copy_of(value) if _holds_part(value, is_part) else value

    used_globals = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    own_globals = {name: copy_of(value) for name, value in used_globals.items() if is_part(value)}
    if not (own_globals or _holds_part(function, is_part)):
        return function
    cells = []
    for cell in function.__closure__ or ():
        # A recursive function holds itself, and replacing that would never end.
        held = [replaced(value) for value in _content(cell) if value is not function]
        cells.append(CellType(*held) if held else cell)
    scope = function.__globals__
    if own_globals:
        scope = scope | own_globals
    defaults = tuple(map(replaced, function.__defaults__ or ()))
    twin = FunctionType(function.__code__, scope, function.__name__, defaults or None, tuple(cells))
    twin.__kwdefaults__ = function.__kwdefaults__
    vars(twin).update({name: replaced(value) for name, value in vars(function).items()})
    return twin


def _content(cell: CellType) -> list[Any]:
    """Empty for a variable that is not assigned yet."""
    with suppress(ValueError):
        return [cell.cell_contents]
    return []


def _holds_part(value: Any, is_part: Callable[[Any], bool], depth: int = _DEEPEST) -> bool:
    if is_part(value):
        return True
    inner: Iterable[Any] = ()
    if isinstance(value, MethodType):
        inner = [value.__self__]
    elif isinstance(value, FunctionType):
        closed = [each for cell in value.__closure__ or () for each in _content(cell)]
        inner = [*closed, *(value.__defaults__ or ())]
    elif isinstance(value, dict):
        inner = value.values()
    elif isinstance(value, list | tuple):
        inner = value
    return depth > 0 and any(_holds_part(each, is_part, depth - 1) for each in inner)
