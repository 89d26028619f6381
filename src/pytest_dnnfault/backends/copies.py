"""What copies of models need in any framework: their own functions, and a check of their scores."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..data.samples import Batch

# The same operations may add up in another order. As a share of the sample's largest score.
_TOLERANCE = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
# How far to look for a model's parts in nested closures and containers, which may form cycles.
_DEEPEST = 3

Scorer = Callable[[Batch], NDArray[Any]]
Range = tuple[float, float]


@dataclass(frozen=True)
class Clamped:
    """A copy of a model with clamps, and the paths of these layers in it."""

    model: Any
    clamps: Sequence[str]


def widest(ranges: Sequence[Range]) -> Range:
    """The range that holds all of these. A layer that is called several times is clamped to it."""
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def same_scores(original: NDArray[Any], copy: NDArray[Any]) -> bool:
    """Whether two arrays with one row per sample are equal up to rounding."""
    if original.shape != copy.shape:
        return False
    tolerance = _TOLERANCE.get(original.dtype.name, 0)
    expected = original.astype(np.float64).reshape(len(original), -1)
    found = copy.astype(np.float64).reshape(len(copy), -1)
    largest = np.abs(expected).max(axis=1, keepdims=True, initial=0, where=np.isfinite(expected))
    # A lone score can be near zero, where its own size says nothing of the rounding in it.
    scale = np.maximum(largest, np.median(largest))
    return bool(np.isclose(found, expected, rtol=0, atol=tolerance * scale, equal_nan=True).all())


def check_copy(original: Scorer, copy: Scorer, batches: Iterable[Batch], what: str) -> None:
    """Raise ValueError unless the copy gives the original's scores.

    Args:
        original: Gives the original model's scores for a batch.
        copy: The same for the copy.
        batches: The samples to compare them on.
        what: The copy's name in the error, such as "The hardened model".
    """
    for batch in batches:
        expected = original(batch)
        try:
            found = copy(batch)
        except Exception as error:
            raise ValueError(f"{what} does not run ({type(error).__name__}: {error}).") from error
        if not same_scores(expected, found):
            raise ValueError(
                f"{what} does not give the original's scores. Look for code in the model that depends on "
                "the identity, the type or the attributes of its own layers."
            )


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
        held = [replaced(value) for value in _content(cell) if value is not function]
        cells.append(CellType(*held) if held else cell)
    scope = function.__globals__ | own_globals if own_globals else function.__globals__
    defaults = tuple(map(replaced, function.__defaults__ or ()))
    twin = FunctionType(function.__code__, scope, function.__name__, defaults or None, tuple(cells))
    twin.__kwdefaults__ = function.__kwdefaults__
    vars(twin).update({name: replaced(value) for name, value in vars(function).items()})
    return twin


def _content(cell: CellType) -> list[Any]:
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
