"""Sinks: classes that collect far more than their share of the failures at a site."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ..columns import Floats, Ints, Mask
from ..errors import check_probability, listing
from ..faults.sites import ACTIVATIONS
from .changes import Changed
from .classes import check_of
from .evidence import Evidence
from .explanation import Blame
from .intervals import (
    Estimate,
    Tally,
    alpha_of,
    compacted,
    highest_share,
    lowest_share,
    proportion,
    ratio,
    share,
    share_of_bounded,
    weighted_sum,
)
from .verdict import Check

_NAN_REMEDY = 'check the output for NaN and infinity, and run with nonfinite="detected"; or harden the model'
_REMEDY = "harden the model, or protect the site"
_REMEDY_FOR_ONE_CLASS = "harden the model, protect the site, or guard the class with SinkGuard"


@dataclass(frozen=True)
class SinkLine:
    """The share above which a class is a sink: max(floor, min(factor * f, (1 + f) / 2)).

    f is the larger of an even share and the class's share of all classes in the clean answers.
    """

    floor: float = 0.05
    factor: float = 3.0

    def __post_init__(self) -> None:
        check_probability("floor", self.floor)
        if not self.factor >= 1:
            raise ValueError(f"factor must be 1 or more, not {self.factor!r}.")

    def for_counts(self, clean: Floats) -> Floats:
        """Each class's line, given how many samples have each class in their clean answer."""
        usual = np.maximum(clean / (clean.sum() or 1), 1 / len(clean))
        return np.asarray(np.maximum(self.floor, np.minimum(self.factor * usual, (1 + usual) / 2)))


class SinkEvidence:
    """For each site, the share of its failures that gain each class.

    Under class sets a failure gains any number of classes, so a site's shares need not add up to 1. Each is held
    against the site's other failures, whatever those gained, so that a trial counts once in each bound.

    A cell is a site and a class. Its arrays have an entry for each cell that a failure ended in, by site, and
    then one for each site that stands for all of its other cells. Those are most, and have the same bounds.

    Attributes:
        line: Each class's.
        failure_counts: Each site's.
    """

    def __init__(self, evidence: Evidence, line: SinkLine) -> None:
        self._evidence = evidence
        self.line = line.for_counts(evidence.clean_counts.astype(float))
        sites = len(evidence.counts)
        classes = len(evidence.classes)
        self._shape = (sites, classes)
        failures = evidence.failures
        self.failure_counts = np.bincount(failures.site, minlength=sites)

        gains = evidence.changes.gains
        gained_cells = gains.site * classes + gains.number
        seen, slots = compacted(gained_cells, sites * classes)
        self._cell_of_gain = slots[gained_cells]
        seen_sites, self._class_of = np.divmod(seen, classes)
        self._site_of = np.append(seen_sites, np.arange(sites))

        self._own, self._others = self._tallies(np.ones(len(gains), bool), failures)
        self._share = ratio(self._own.total, self._others.total)

    def _tallies(self, gains: Mask, failures: Changed) -> tuple[Tally, Tally]:
        """For each cell, these of its gains, and its site's other failures among these."""
        evidence = self._evidence
        # The sites' failures are tallied with the cells, after them, so that both have the same levels.
        cells = len(self._site_of)
        caps = np.append(evidence.caps[self._site_of], evidence.caps)
        groups = np.append(self._cell_of_gain[gains], cells + failures.site)
        tally = Tally.of(
            groups, np.append(evidence.changes.gains.weight[gains], failures.weight), len(caps), caps
        )
        return tally[:cells], tally[cells + self._site_of].without(tally[:cells])

    def _limits_of_seen(self, limits: Floats) -> Floats:
        return np.broadcast_to(limits, self._shape)[self._site_of[: len(self._class_of)], self._class_of]

    def above(self, limits: Floats, alpha: float) -> pd.DataFrame:
        """The shares whose lower bound is above their limit, indexed by cell. Limits are by class, or by both."""
        limits = self._limits_of_seen(limits)
        cells = np.flatnonzero(self._share[: len(limits)] > limits)
        table = share(self._own[cells], self._others[cells], alpha).frame(cells)
        table["site"] = self._site_of[cells]
        table["class"] = self._class_of[cells]
        return table[table["lower"] > limits[cells]]

    def table(self, alpha: float) -> pd.DataFrame:
        """The table of `Campaign.sinks`. Its bounds hold for all cells at once."""
        evidence = self._evidence
        found = self.above(self.line, alpha / math.prod(self._shape))
        cells = found.index.to_numpy()
        through_nan = self._only_through_nan(cells, alpha)
        probability = self._own.total[found.index]
        table = pd.DataFrame(
            {
                "site": evidence.site_index[found["site"]],
                "class": evidence.classes.index[found["class"]],
                "share": found["estimate"],
                "lower": found["lower"],
                "upper": found["upper"],
                "line": self.line[found["class"]],
                "probability": probability,
                "nonfinite": np.maximum(1 - self._finite[0].total[cells] / probability, 0),
                "only_through_nan": through_nan,
                "remedy": list(map(self._remedy, through_nan)),
            }
        )
        return table.sort_values("share", ascending=False, kind="stable", ignore_index=True)

    @cached_property
    def _finite(self) -> tuple[Tally, Tally]:
        """For each cell, its failures with a finite output, and its site's other ones."""
        evidence = self._evidence
        gains = evidence.changes.gains
        finite = evidence.trials.finite
        return self._tallies(finite[gains.row], evidence.failures[finite[evidence.failures.row]])

    def _only_through_nan(self, cells: Ints, alpha: float) -> Mask:
        """Its finite failures alone would not make it a sink, and it is not seen to be one among those either."""
        own, others = self._finite
        lines = self.line[self._class_of[cells]]
        all_failures = self._own.total[cells] + self._others.total[cells]
        is_small = own.total[cells] <= lines * all_failures
        return np.asarray(is_small & (lowest_share(own[cells], others[cells], alpha) <= lines))

    def _remedy(self, only_through_nan: bool) -> str:
        if only_through_nan:
            return _NAN_REMEDY
        can_be_guarded = self._evidence.gives_one_class and self._evidence.setting.target == ACTIVATIONS
        return _REMEDY_FOR_ONE_CLASS if can_be_guarded else _REMEDY

    def remedy_notes(self, sinks: Sequence["Cell"]) -> list[str]:
        """What to do about these sinks. A class that is a real one at any site counts as that."""
        evidence = self._evidence
        labels = evidence.classes.labels
        table = self.table(evidence.alpha(None))
        real = set(table["class"][~table["only_through_nan"]])
        through_nan = set(table["class"]) - real
        named = [labels[cell.answer] for cell in sinks]
        notes = []
        if found := [label for label in named if label not in through_nan]:
            notes.append(f"A sink of finite outputs: {listing(found)}. Remedy: {self._remedy(False)}.")
        if found := [label for label in named if label in through_nan]:
            notes.append(
                f"A sink only through NaN or infinity: {listing(found)}. Remedy: {self._remedy(True)}."
            )
        return notes

    def checks(
        self, classes: Iterable[int], limits: Floats, negligible: float, alpha: float
    ) -> dict[Check, "Cell"]:
        """Each class's check at its worst site. A site passes on its share or its chance, whichever clears."""
        evidence = self._evidence
        chances = weighted_sum(self._own, evidence.counts[self._site_of], alpha).at_most(1)
        is_negligible = chances.upper <= negligible

        # Passing needs every cell to pass, so only the bound that declares a sink is corrected for their number.
        # Bounds are worked out only for cells where they can matter. The others keep 0 and 1.
        corrected = alpha / math.prod(self._shape)
        shares = Estimate(self._share, np.zeros(len(self._share)), np.ones(len(self._share)))
        seen_limits = self._limits_of_seen(limits)
        suspects = np.flatnonzero(self._share[: len(seen_limits)] > seen_limits)
        shares.lower[suspects] = lowest_share(self._own[suspects], self._others[suspects], corrected)
        shares.upper[~is_negligible] = highest_share(
            self._own[~is_negligible], self._others[~is_negligible], alpha
        )

        is_sink = np.zeros(len(self._share), bool)
        is_sink[suspects] = (shares.lower[suspects] > seen_limits[suspects]) & (
            chances.lower[suspects] > negligible
        )
        limits = np.broadcast_to(limits, self._shape)
        worst = self._worst_cells(is_sink, np.where(is_negligible, -np.inf, shares.upper), limits)
        shown = np.unique(worst)
        shares.lower[shown] = lowest_share(self._own[shown], self._others[shown], corrected)
        shares.upper[shown] = highest_share(self._own[shown], self._others[shown], alpha)

        checks = {}
        for number in classes:
            cell = worst[number]
            site = int(self._site_of[cell])
            place = f"{evidence.classes.title(number)} at {evidence.setting.sites[site].name!r}"
            check = check_of(f"{place}, chance per fault", chances, cell, "at most", negligible)
            if not np.isnan(self._share[cell]):
                on_share = check_of(
                    f"{place}, share of failures", shares, cell, "at most", limits[site, number]
                )
                check = min(on_share, check, key=_effort)
            checks[check] = Cell(site, number)
        return checks

    def _worst_cells(self, is_sink: Mask, highest: Floats, limits: Floats) -> Ints:
        """For each class: a sink comes first, then the share whose `highest` is furthest from clearing."""
        sites, classes = self._shape
        seen = len(self._class_of)
        edges = np.searchsorted(self._site_of[:seen], np.arange(sites + 1))
        worst = np.full(classes, seen)
        worst_excess = np.full(classes, -np.inf)
        for site in range(sites):
            own = np.arange(edges[site], edges[site + 1])
            cells = np.full(classes, seen + site)
            cells[self._class_of[own]] = own
            excess = highest[cells] - limits[site]
            is_worse = np.where(is_sink[cells] == is_sink[worst], excess >= worst_excess, is_sink[cells])
            worst[is_worse] = cells[is_worse]
            worst_excess[is_worse] = excess[is_worse]
        return worst


@dataclass(frozen=True)
class Cell:
    """A site and a class, by their numbers."""

    site: int
    answer: int

    def blame(self, evidence: Evidence) -> Blame:
        """The failures that start at the site and end in the class."""
        chances = np.zeros(len(evidence.counts))
        chances[self.site] = 1
        return Blame(evidence, evidence.changes.gains.of_class(self.answer), chances)


def _effort(check: Check) -> tuple[int, float]:
    """Orders checks by how near they are to passing."""
    if check.status == "undecided":
        return 1, check.growth_needed
    return (0 if check.status == "passed" else 2), 0


def find_sinks(
    clean_counts: Any,
    faulty_counts: Any,
    *,
    floor: float = 0.05,
    factor: float = 3.0,
    confidence: float = 0.95,
) -> pd.DataFrame:
    """The sinks in two class histograms of the same samples, without and with faults, largest first.

    A class's share is its part of the positive excess over the scaled clean counts.

    Args:
        clean_counts: How often each class was answered without faults: a sequence by class number, or a
            Series or mapping by class.
        faulty_counts: The same with faults. The two totals may differ.
        floor: The least share that makes a sink.
        factor: A sink also has this many times its usual share of the answers.
        confidence: Of the bounds, which hold for all classes at once.
    """
    clean = _histogram("clean_counts", clean_counts)
    faulty = _histogram("faulty_counts", faulty_counts)
    if all(isinstance(counts, Mapping | pd.Series) for counts in (clean_counts, faulty_counts)):
        clean, faulty = clean.align(faulty, fill_value=0)
    elif len(clean) != len(faulty):
        raise ValueError(f"clean_counts has {len(clean)} classes, and faulty_counts {len(faulty)}.")
    names = faulty.index if isinstance(faulty_counts, Mapping | pd.Series) else clean.index
    shares = _excess_shares(clean.to_numpy(), faulty.to_numpy(), alpha_of(confidence))
    table = pd.DataFrame(
        {
            "class": names,
            "share": shares.estimate,
            "lower": shares.lower,
            "upper": shares.upper,
            "line": SinkLine(floor, factor).for_counts(clean.to_numpy()),
        }
    )
    sinks = table[table["lower"] > table["line"]]
    return sinks.sort_values("share", ascending=False, kind="stable", ignore_index=True)


def _excess_shares(clean: Floats, faulty: Floats, alpha: float) -> Estimate:
    """Each class's part of the positive excess. The bounds of every class, and of the whole, share `alpha`."""
    each = alpha / (len(faulty) + 1)
    answered = proportion(faulty, faulty.sum(), each)
    excess = Estimate(*(np.maximum(column - clean / clean.sum(), 0) for column in answered))
    shares = share_of_bounded(excess, excess.others())
    # The whole is the excess of one fixed set of classes, so Hoeffding's inequality bounds it. With many
    # classes, that is far tighter than the sum of their bounds.
    whole = excess.estimate.sum() + np.sqrt(-np.log(each) / (2 * faulty.sum()))
    return shares._replace(lower=np.maximum(shares.lower, excess.lower / whole))


def _histogram(name: str, counts: Any) -> pd.Series:
    series = pd.Series(counts if isinstance(counts, Mapping | pd.Series) else np.asarray(counts), dtype=float)
    if not (np.isfinite(series).all() and (series >= 0).all() and series.sum() > 0):
        raise ValueError(f"{name} must hold counts: none negative or missing, and not all zero.")
    if series.sum() < 1 + 1e-6 and (series % 1).any():
        raise ValueError(f"{name} holds shares, which say nothing of their certainty. Give counts.")
    return series
