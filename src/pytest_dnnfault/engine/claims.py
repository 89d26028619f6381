"""Trials whose results are yet to be confirmed, and which of them are worth a full forward pass."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .strikes import Ints, Strikes

# Of the trials that passed at one kind of site, this share counts as the large flips.
_LARGE_SHARE = 0.02


@dataclass(frozen=True)
class Claims:
    """What the engine, a cache or a worker says of some trials. `samples` are numbers in the data set.

    Only the engine still has the `scores`, and the struck values in `strikes`.
    """

    samples: Ints
    strikes: Strikes
    predicted: Ints
    finite: NDArray[np.bool_]
    scores: NDArray[Any] | None

    def __len__(self) -> int:
        return len(self.samples)

    def of_trials(self, trials: Ints) -> "Claims":
        """These ascending trials, numbered from 0."""
        return Claims(
            samples=self.samples[trials],
            strikes=self.strikes.of_trials(trials),
            predicted=self.predicted[trials],
            finite=self.finite[trials],
            scores=None if self.scores is None else self.scores[trials],
        )

    def first_faults(self) -> Strikes:
        """One fault for each trial."""
        return self.strikes[np.unique(self.strikes.trial, return_index=True)[1]]

    def sizes(self) -> NDArray[np.float64]:
        """Ranks the trials by their change. Without the values, the bit tells: a float's top exponent bit leads."""
        first = self.first_faults()
        if self.scores is None:
            formats = [site.format for site in first.sites]
            top = np.array([each.width - 1 - bool(each.mantissa_bits) for each in formats])
            return np.asarray(-np.abs(first.bit - top[first.site]), float)
        before, after = first.values[first.row].T
        with np.errstate(all="ignore"):
            return np.asarray(np.nan_to_num(np.abs(after - before), nan=0, posinf=0))


class Picker:
    """Spreads the picks over the kinds of site, and over the ways in which a result can be wrong."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)
        self._by_kind: Counter[str] = Counter()
        self._by_group: Counter[tuple[str, int]] = Counter()
        self._by_way: Counter[int] = Counter()

    def unseen_kinds(self, strikes: Strikes) -> int:
        return len({site.kind for site in strikes.sites} - self._by_kind.keys())

    def pick(self, claims: Claims, failed: NDArray[np.bool_], count: int) -> Ints:
        """About `count` trials, in ascending order."""
        groups = self._groups(claims, failed)
        # A kind that has no trial here must not ask for another pick at every call.
        self._by_kind.update(dict.fromkeys((site.kind for site in claims.strikes.sites), 0))
        picked: list[int] = []
        while groups and len(picked) < count:
            group = min(groups, key=self._attention)
            picked.append(groups[group].pop())
            if not groups[group]:
                del groups[group]
            kind, way = group
            self._by_kind[kind] += 1
            self._by_way[way] += 1
            self._by_group[group] += 1
        return np.unique(np.array(picked, np.int64))

    def _attention(self, group: tuple[str, int]) -> tuple[int, ...]:
        kind, way = group
        return self._by_kind[kind], self._by_group[group], self._by_way[way], way

    def _groups(self, claims: Claims, failed: NDArray[np.bool_]) -> dict[tuple[str, int], list[int]]:
        kinds = np.array([site.kind for site in claims.strikes.sites])[claims.first_faults().site]
        sizes = claims.sizes()
        groups = {}
        for kind in np.unique(kinds).tolist():
            own = self._rng.permutation(np.flatnonzero(kinds == kind))
            passed = own[~failed[own]]
            by_size = passed[np.argsort(-sizes[passed], kind="stable")]
            large = 1 + int(_LARGE_SHARE * len(passed))
            # The most telling come first: finite scores show a wrong step, where NaN hides it.
            ways = (
                own[failed[own] & claims.finite[own]],
                self._rng.permutation(by_size[:large]),
                own[failed[own] & ~claims.finite[own]],
                self._rng.permutation(by_size[large:]),
            )
            groups.update({(kind, way): trials.tolist() for way, trials in enumerate(ways) if len(trials)})
        return groups
