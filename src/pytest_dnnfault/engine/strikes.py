"""Faults in columns, and the one place where bits are changed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..faults import FLIP, STUCK_AT_0, STUCK_AT_1, Corrupter, FaultKind, kind_name
from ..formats import NumberFormat
from ..frameworks.interface import Adapter
from ..sites import Site

Ints = NDArray[np.int64]
_COLUMNS = ("row", "trial", "site", "index", "bit", "kind")


@dataclass(frozen=True)
class Strikes:
    """One row per fault. `site` and `kind` point into `sites` and `kinds`.

    `values` has a row of (before, after) for each original row, filled in as the faults strike.
    """

    row: Ints
    trial: Ints
    site: Ints
    index: Ints
    bit: Ints
    kind: Ints
    sites: Sequence[Site]
    kinds: Sequence[FaultKind]
    values: NDArray[np.float64]

    @classmethod
    def of(cls, columns: Sequence[Ints], sites: Sequence[Site], kinds: Sequence[FaultKind]) -> "Strikes":
        """From the columns trial, site, index, bit and kind."""
        trial, site, index, bit, kind = columns
        values = np.full((len(trial), 2), np.nan)
        return cls(np.arange(len(trial)), trial, site, index, bit, kind, sites, kinds, values)

    @classmethod
    def none(cls) -> "Strikes":
        return cls.of([np.empty(0, np.int64)] * 5, [], [])

    def of_trials(self, trials: Ints) -> "Strikes":
        """The faults of these ascending trials as a table of their own, with trials numbered from 0."""
        chosen = self[np.isin(self.trial, trials)]
        return replace(
            chosen,
            row=np.arange(len(chosen)),
            trial=np.searchsorted(trials, chosen.trial),
            values=self.values[chosen.row],
        )

    def unstruck(self) -> "Strikes":
        """The same faults, to be run again."""
        return replace(self, values=np.full_like(self.values, np.nan))

    def __len__(self) -> int:
        return len(self.row)

    def __getitem__(self, rows: Any) -> "Strikes":
        return replace(self, **{name: getattr(self, name)[rows] for name in _COLUMNS})

    def renumbered(self, trial: Ints) -> "Strikes":
        return replace(self, trial=trial)

    def between(self, start: int, stop: int) -> "Strikes":
        """The faults of a range of trials, where rows are sorted by trial."""
        return self[slice(*np.searchsorted(self.trial, (start, stop)))]

    def by_site(self) -> Iterator[tuple[Site, "Strikes"]]:
        for number, rows in groups(self.site):
            yield self.sites[number], self[rows]

    def alike(self) -> Iterator[tuple[Ints, "Strikes"]]:
        """The sets of trials that have the very same faults, each with the faults of all of them."""
        faults = np.column_stack([self.site, self.index, self.bit, self.kind])
        found: dict[bytes, list[Ints]] = {}
        for _, rows in groups(self.trial):
            found.setdefault(faults[rows].tobytes(), []).append(rows)
        for members in found.values():
            yield self.trial[[rows[0] for rows in members]], self[np.concatenate(members)]

    def corrupt(
        self, places: Ints, read: Callable[[Ints], NDArray[Any]]
    ) -> tuple[Ints, NDArray[Any], NDArray[Any]]:
        """Strike at one site, each fault at its place. Returns the distinct places, before and after."""
        number_format = self.sites[self.site[0]].format
        distinct, slot = distinct_with_slots(places)
        before = read(distinct)
        after = before.copy()
        # Stuck bits come last, since they override whatever else hit the value.
        for code in sorted(range(len(self.kinds)), key=lambda k: self.kinds[k] in (STUCK_AT_0, STUCK_AT_1)):
            rows = self.kind == code
            if rows.any():
                strike(after, slot[rows], self.bit[rows], self.kinds[code], number_format)
        self.values[self.row, 0], self.values[self.row, 1] = widened(before)[slot], widened(after)[slot]
        return distinct, before, after


def strike(values: NDArray[Any], at: Ints, bits: Ints, kind: FaultKind, number_format: NumberFormat) -> None:
    """Change `values` in place."""
    raw = values.view(number_format.raw)
    masks = np.left_shift(raw.dtype.type(1), bits.astype(raw.dtype))
    if callable(kind):
        values[at] = _call_corrupter(kind, values[at])
    elif kind == FLIP:
        np.bitwise_xor.at(raw, at, masks)
    elif kind == STUCK_AT_0:
        np.bitwise_and.at(raw, at, ~masks)
    else:
        np.bitwise_or.at(raw, at, masks)


def _call_corrupter(function: Corrupter, values: NDArray[Any]) -> NDArray[Any]:
    result = np.asarray(function(values))
    if result.shape not in (values.shape, ()) or result.dtype == object:
        raise ValueError(f"{kind_name(function)} must return one number for each value that it is given.")
    return result


def widened(values: NDArray[Any]) -> NDArray[np.float64]:
    # A flip can make a signalling NaN, whose conversion raises NumPy's invalid flag.
    with np.errstate(invalid="ignore"):
        return values.astype(np.float64)


@contextmanager
def weights_struck(adapter: Adapter, strikes: Strikes) -> Iterator[None]:
    """Corrupt the model's weights for a while. Trials among `strikes` must have the same faults."""
    with ExitStack() as undo:
        for site, here in strikes.by_site():
            # Each trial strikes its own copy, so that equal flips do not cancel.
            places, before, after = here.corrupt(
                here.trial * site.size + here.index,
                lambda at, site=site: adapter.read_weight(site.name, at % site.size),  # type: ignore[misc]
            )
            own = places // site.size == places[0] // site.size
            undo.callback(adapter.write_weight, site.name, places[own] % site.size, before[own])
            adapter.write_weight(site.name, places[own] % site.size, after[own])
        yield


def groups(values: NDArray[Any]) -> Iterator[tuple[int, Ints]]:
    """Each distinct value with the rows that hold it, both in ascending order."""
    if len(values):
        # NumPy sorts 16-bit integers by radix, several times faster.
        small = values.min() >= 0 and values.max() < 2**15
        order = np.argsort(values.astype(np.int16) if small else values, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(values[order])) + 1):
            yield int(values[rows[0]]), rows


def without_repeats(ordered: Ints) -> Ints:
    first = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=first[1:])
    return ordered[first]


def distinct_with_slots(values: Ints) -> tuple[Ints, Ints]:
    """`np.unique` with its inverse, quicker on the nearly sorted arrays that the engine makes."""
    if (values[1:] > values[:-1]).all():
        return values, np.arange(len(values))
    distinct = without_repeats(np.sort(values))
    return distinct, np.searchsorted(distinct, values)
