"""Checks of users' arguments, with errors that name the cause and the nearest valid value."""

import difflib
import inspect
from collections.abc import Callable, Collection, Iterable
from importlib.util import find_spec
from numbers import Integral, Real
from typing import Any

# Enough names to show their pattern, in a line or two.
_LISTED = 12


def listing(names: Iterable[object]) -> str:
    """The first few names, quoted."""
    quoted = [repr(name) for name in names]
    text = ", ".join(quoted[:_LISTED])
    if len(quoted) > _LISTED:
        text += f" and {len(quoted) - _LISTED} more"
    return text


def unknown(what: str, value: object, valid: Iterable[object]) -> ValueError:
    """The error for a value that is none of the valid ones."""
    choices = list(valid)
    by_text = {str(choice).lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(value).lower(), by_text, n=1, cutoff=0)
    message = f"Unknown {what} {value!r}."
    if nearest:
        message += f" Did you mean {by_text[nearest[0]]!r}? Valid: {listing(choices)}."
    return ValueError(message)


def check_choice(what: str, value: object, valid: Collection[object]) -> None:
    """Refuse a value that is none of the valid ones."""
    if value not in list(valid):
        raise unknown(what, value, valid)


def check_keywords(what: str, given: Iterable[str], function: Callable[..., Any]) -> None:
    """Refuse a keyword that `function` does not take."""
    parameters = inspect.signature(function).parameters.values()
    valid = [p.name for p in parameters if p.kind is not p.VAR_KEYWORD and p.name != "self"]
    for name in given:
        check_choice(what, name, valid)


def check_integer(what: str, value: object, lowest: int, highest: int | None = None) -> int:
    """The value as a plain int, if it lies from `lowest` to `highest`, both included."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{what} must be a whole number, not {value!r}.")
    number = int(value)
    nearest = number
    if highest is not None:
        nearest = min(nearest, highest)
    nearest = max(nearest, lowest)
    if nearest != number:
        span = f"{lowest} or more" if highest is None else f"{lowest} to {highest}"
        raise ValueError(f"{what} is {number}, out of range ({span}). The nearest valid value is {nearest}.")
    return number


def check_probability(what: str, value: object) -> float:
    """The value as a plain float, if it lies from 0 to 1."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{what} must be a number from 0 to 1, not {value!r}.")
    if not 0 <= float(value) <= 1:
        raise ValueError(f"{what} must be from 0 to 1, not {value!r}.")
    return float(value)


def require_extra(module: str, extra: str) -> None:
    """Refuse to go on without an optional dependency."""
    if find_spec(module) is None:
        raise ImportError(f"This needs {module}. Install it with: pip install 'pytest-dnnfault[{extra}]'")
