"""The places that a fault can strike, and their selection by name or glob."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from ..errors import check_choice, listing, unknown
from .formats import FORMATS, NumberFormat

ACTIVATIONS, WEIGHTS = TARGETS = ("activations", "weights")
SiteChoice = str | Iterable[str]


@dataclass(frozen=True)
class Site:
    """One sample's output of a layer or operation, or a weight.

    A site with `by_name_only` is not matched by a glob: it repeats another site's tensor (a container,
    dropout, flatten, a tied weight), is the model's input, or never reaches the scores.
    """

    name: str
    target: str
    kind: str
    shape: tuple[int, ...]
    dtype: str
    by_name_only: bool = field(default=False, repr=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def format(self) -> NumberFormat:
        return FORMATS[self.dtype]


def numbered(name: str, call: int, calls: int, output: int = 0) -> str:
    """The site name of one output of one of a layer's calls."""
    return name + (f"#{call}" if calls > 1 else "") + (f":{output}" if output else "")


def select_sites(sites: Sequence[Site], choice: SiteChoice, target: str) -> list[Site]:
    """The sites of `target` that the names or globs match, in the model's order."""
    check_choice("target", target, TARGETS)
    patterns = [choice] if isinstance(choice, str) else list(choice)
    if not patterns:
        raise ValueError("sites is empty. Give a name or a glob, such as '*'.")
    candidates = [site for site in sites if site.target == target]
    chosen: set[Site] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"sites takes names or globs, not {pattern!r}.")
        found = _matching(candidates, pattern)
        if not found:
            raise _no_match(sites, candidates, pattern)
        chosen.update(found)
    return [site for site in candidates if site in chosen]


def _matching(sites: Iterable[Site], pattern: str) -> list[Site]:
    """A layer's name without `#n` stands for all its calls."""
    return [
        site
        for site in sites
        for names in [(site.name, site.name.partition("#")[0])]
        if pattern in names or (not site.by_name_only and any(fnmatchcase(name, pattern) for name in names))
    ]


def _no_match(sites: Sequence[Site], candidates: Sequence[Site], pattern: str) -> ValueError:
    start = f"No site matches {pattern!r}."
    if hidden := [site.name for site in candidates if fnmatchcase(site.name, pattern)]:
        return ValueError(f"{start} These are selected by exact name only: {listing(hidden)}.")
    if (other := _matching(sites, pattern)) and not _has_wildcard(pattern):
        return ValueError(f"{start} It is a site of target={other[0].target!r}.")
    return ValueError(f"{start} {unknown('site', pattern, [site.name for site in candidates])}")


def _has_wildcard(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")
