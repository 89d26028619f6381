"""Checks the faults that users give against a model's sites."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..columns import Ints
from ..engine.engine import Engine
from ..errors import check_integer, listing, unknown
from ..faults.kinds import KINDS, Fault, FaultKind
from ..faults.sites import WEIGHTS, Site
from ..faults.strikes import Strikes


@dataclass(frozen=True)
class GivenFaults:
    """Faults in columns, unchecked. `site` points into `names`, and `kind` into `kinds`."""

    trial: Ints
    site: Ints
    index: Ints
    bit: Ints
    kind: Ints
    names: Sequence[str]
    kinds: Sequence[FaultKind]

    def checked(self, engine: Engine) -> Strikes:
        for kind in self.kinds:
            if not callable(kind) and kind not in KINDS:
                raise ValueError(
                    f"{unknown('fault', kind, KINDS)} For a corruption, give the function itself."
                )
        named = [site_named(engine, name) for name in self.names]
        self._check_below("index", self.index, named, [site.size for site in named])
        self._check_below("bit", self.bit, named, [site.format.width for site in named])
        # Two names of a tied weight are one site.
        numbers = {site: number for number, site in enumerate(dict.fromkeys(named))}
        return Strikes(
            row=np.arange(len(self.trial)),
            trial=self.trial,
            site=np.array([numbers[site] for site in named], np.int64)[self.site],
            index=self.index,
            bit=self.bit,
            kind=self.kind,
            sites=list(numbers),
            kinds=self.kinds,
        )

    def _check_below(self, what: str, values: Ints, sites: Sequence[Site], limits: Sequence[int]) -> None:
        wrong = np.flatnonzero((values < 0) | (values >= np.array(limits, np.int64)[self.site]))
        if len(wrong):
            number = self.site[wrong[0]]
            site = sites[number]
            label = f"The {what} at {site.name!r} ({site.dtype}, shape {site.shape})"
            check_integer(label, values[wrong[0]], 0, limits[number] - 1)


def strikes_of(engine: Engine, faults: Sequence[Fault]) -> Strikes:
    """Faults that strike together, as trial 0."""
    for fault in faults:
        if not isinstance(fault, Fault):
            raise TypeError(f"A fault is a BitFlip, a StuckAt or a Corruption, not {fault!r}.")
    given = GivenFaults(
        trial=np.zeros(len(faults), np.int64),
        site=np.arange(len(faults)),
        index=np.array([fault.index for fault in faults], np.int64),
        bit=np.array([fault.bit for fault in faults], np.int64),
        kind=np.arange(len(faults)),
        names=[fault.site for fault in faults],
        kinds=[fault.kind for fault in faults],
    )
    return given.checked(engine)


def site_named(engine: Engine, name: str) -> Site:
    """The site that a fault with this name strikes."""
    if name not in engine.site_named:
        calls = [other for other in engine.site_named if other.startswith(f"{name}#")]
        if calls:
            raise ValueError(f"{name!r} is called several times. Choose one of {listing(calls)}.")
        raise unknown("site", name, engine.site_named)
    if name in engine.adapter.unread:
        raise ValueError(f"The model never reads {name!r} in inference, so no fault there can strike.")
    site = engine.site_named[name]
    if site.target == WEIGHTS:
        return engine.site_named[engine.adapter.weight_owner(name)]
    return site
