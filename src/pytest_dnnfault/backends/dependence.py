"""Follows values through the steps of a forward pass: back from its output, or on from its inputs.

With the steps `a = f(x)`, `b = g(x)` and `y = h(a)`, the output `y` has `a` and `x` upstream. A fault in
`b` cannot reach it, so no glob matches the site of `b`.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Step(NamedTuple):
    """All that it makes depends on all that it reads. A back end numbers its values as it likes."""

    reads: Collection[int]
    makes: Collection[int]


@dataclass(frozen=True)
class Upstream:
    """The positions of the steps that some values depend on, and all values involved, with those themselves."""

    steps: set[int]
    values: set[int]


def upstream(steps: Sequence[Step], values: Iterable[int]) -> Upstream:
    """What the values depend on. The steps are in running order."""
    found = Upstream(steps=set(), values=set(values))
    for position in reversed(range(len(steps))):
        step = steps[position]
        if not found.values.isdisjoint(step.makes):
            found.steps.add(position)
            found.values.update(step.reads)
    return found


def downstream(steps: Iterable[Step], values: Iterable[int]) -> set[int]:
    """The values, and all that depend on them. The steps are in running order."""
    found = set(values)
    for step in steps:
        if not found.isdisjoint(step.reads):
            found.update(step.makes)
    return found
