"""Exchanges the code of live functions, so that modules, classes and functions remain the objects that they were."""

import gc
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FunctionType
from typing import Any

# Code objects compare by content, whatever their file, so a file's name is part of the key.
Twins = dict[tuple[str, CodeType], CodeType]


def twins(one: CodeType, other: CodeType) -> Twins:
    """For each function in one compilation of a source, at any depth, the same function in another."""
    found = {(one.co_filename, one): other}
    counterparts = defaultdict(list)
    for inner in _inner(other):
        counterparts[inner.co_name, inner.co_firstlineno].append(inner)
    for inner in _inner(one):
        if candidates := counterparts[inner.co_name, inner.co_firstlineno]:
            found |= twins(inner, candidates.pop(0))
    return found


def exchange(namespaces: Sequence[Mapping[str, Any]], replacements: Twins) -> None:
    """Give each function of these modules its twin's code. One that has no twin is left as it is."""
    if not namespaces:
        return
    # A function refers to its globals, so this also finds methods, closures and what decorators have hidden.
    for function in gc.get_referrers(*namespaces):
        if type(function) is FunctionType:
            code = function.__code__
            function.__code__ = replacements.get((code.co_filename, code), code)


def _inner(code: CodeType) -> Iterator[CodeType]:
    return (constant for constant in code.co_consts if isinstance(constant, CodeType))
