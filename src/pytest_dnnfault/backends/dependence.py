"""Follows values through a forward pass: back from its output, or on from its inputs.

With the links `a = f(x)`, `b = g(x)` and `y = h(a)`, the output `y` has `a` and `x` upstream. A fault in
`b` cannot reach it, so no glob matches the site of `b`.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Link(NamedTuple):
    """One operation. All that it makes depends on all that it reads. A back end numbers its values as it likes."""

    reads: Collection[int]
    makes: Collection[int]


@dataclass(frozen=True)
class Upstream:
    """The positions of the links that some values depend on, and all values involved, with those themselves."""

    links: set[int]
    values: set[int]


def upstream(links: Sequence[Link], values: Iterable[int]) -> Upstream:
    """What the values depend on. The links are in running order."""
    found = Upstream(links=set(), values=set(values))
    for position in reversed(range(len(links))):
        link = links[position]
        if not found.values.isdisjoint(link.makes):
            found.links.add(position)
            found.values.update(link.reads)
    return found


def downstream(links: Iterable[Link], values: Iterable[int]) -> set[int]:
    """The values, and all that depend on them. The links are in running order."""
    found = set(values)
    for link in links:
        if not found.isdisjoint(link.reads):
            found.update(link.makes)
    return found
