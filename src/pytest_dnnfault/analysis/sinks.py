"""Sinks: classes that collect far more than their share of the failures at a site."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..columns import Floats, Ints
from ..errors import check_probability
from .classes import check_of
from .evidence import Evidence
from .explanation import Blame
from .intervals import (
    Estimate,
    Tally,
    alpha_of,
    highest_share,
    lowest_share,
    proportion,
    ratio,
    share,
    share_of_bounded,
    weighted_sum,
)
from .verdict import Check


@dataclass(frozen=True)
class SinkLine:
    """The share above which a class is a sink: max(floor, min(factor * f, (1 + f) / 2)).

    f is the larger of an even share and the class's share of the clean predictions.
    """

    floor: float = 0.05
    factor: float = 3.0

    def __post_init__(self) -> None:
        check_probability("floor", self.floor)
        if not self.factor >= 1:
            raise ValueError(f"factor must be 1 or more, not {self.factor!r}.")

    def for_counts(self, clean: Floats) -> Floats:
        """Each class's line, given how many samples get each answer without faults."""
        usual = np.maximum(clean / clean.sum(), 1 / len(clean))
        return np.asarray(np.maximum(self.floor, np.minimum(self.factor * usual, (1 + usual) / 2)))


class SinkEvidence:
    """Where each site's failures end. Its arrays have a row for each site and a column for each class."""

    def __init__(self, evidence: Evidence, line: SinkLine) -> None:
        self._evidence = evidence
        self._shape = (len(evidence.counts), len(evidence.classes))
        # A cell is a site and a class, numbered row by row.
        self._site_of = np.repeat(np.arange(self._shape[0]), self._shape[1])
        self._cells = evidence.failures.site * self._shape[1] + evidence.failures.answer
        caps = evidence.caps[self._site_of]
        self._own = Tally.of(self._cells, evidence.failures.weight, len(caps), caps)
        self._others = self._own.others(self._site_of)
        self._share = ratio(self._own.total, self._others.total)
        self.line = line.for_counts(evidence.clean_counts.astype(float))

    def above(self, limits: Floats, alpha: float) -> pd.DataFrame:
        """The shares whose lower bound is above their limit, indexed by cell. Limits are by class, or by cell."""
        limits = np.broadcast_to(limits, self._shape).ravel()
        cells = np.flatnonzero(self._share > limits)
        table = share(self._own[cells], self._others[cells], alpha).frame(cells)
        table["site"], table["class"] = np.unravel_index(cells, self._shape)
        return table[table["lower"] > limits[cells]]

    def table(self, alpha: float) -> pd.DataFrame:
        """The table of `Campaign.sinks`. Its bounds hold for all cells at once."""
        evidence = self._evidence
        found = self.above(self.line, alpha / len(self._share))
        nonfinite_weights = evidence.failures.weight * ~evidence.trials.finite[evidence.failures.row]
        nonfinite = np.bincount(self._cells, nonfinite_weights, len(self._share))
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
                "nonfinite": nonfinite[found.index] / probability,
            }
        )
        return table.sort_values("share", ascending=False, kind="stable", ignore_index=True)

    def checks(
        self, classes: Iterable[int], limits: Floats, negligible: float, alpha: float
    ) -> dict[Check, "Cell"]:
        """Each class's check at its worst site. A site passes on its share or its chance, whichever clears."""
        evidence = self._evidence
        limits = np.broadcast_to(limits, self._shape).ravel()
        chances = weighted_sum(self._own, evidence.counts[self._site_of], alpha).at_most(1)
        is_negligible = chances.upper <= negligible

        # Passing needs every cell to pass, so only the bound that declares a sink is corrected for their number.
        # Bounds are worked out only for cells where they can matter. The others keep 0 and 1.
        corrected = alpha / len(limits)
        shares = Estimate(self._share, np.zeros(len(limits)), np.ones(len(limits)))
        suspects = np.flatnonzero(self._share > limits)
        shares.lower[suspects] = lowest_share(self._own[suspects], self._others[suspects], corrected)
        shares.upper[~is_negligible] = self._highest_shares(np.flatnonzero(~is_negligible), alpha)

        # A sink comes first, then the share that is furthest from clearing, and last a negligible chance.
        excess = np.where(is_negligible, -np.inf, shares.upper - limits)
        is_sink = (shares.lower > limits) & (chances.lower > negligible)
        worst_sites = np.lexsort((excess.reshape(self._shape), is_sink.reshape(self._shape)), axis=0)[-1]
        worst = np.ravel_multi_index((worst_sites, np.arange(self._shape[1])), self._shape)
        shares.lower[worst] = lowest_share(self._own[worst], self._others[worst], corrected)
        shares.upper[worst] = self._highest_shares(worst, alpha)

        checks = {}
        for number in classes:
            cell = worst[number]
            place = (
                f"{evidence.classes.title(number)} at {evidence.setting.sites[worst_sites[number]].name!r}"
            )
            check = check_of(f"{place}, chance per fault", chances, cell, "at most", negligible)
            if not np.isnan(self._share[cell]):
                on_share = check_of(f"{place}, share of failures", shares, cell, "at most", limits[cell])
                check = min(on_share, check, key=_effort)
            checks[check] = Cell(int(worst_sites[number]), number)
        return checks

    def _highest_shares(self, cells: Ints, alpha: float) -> Floats:
        """Upper bounds. Most cells of a large model are empty, and those of one site have the same bound."""
        is_empty = self._own.total[cells] == 0
        kinds = np.where(is_empty, -1 - self._site_of[cells], cells)
        _, first, repeats = np.unique(kinds, return_index=True, return_inverse=True)
        return highest_share(self._own[cells[first]], self._others[cells[first]], alpha)[repeats]


@dataclass(frozen=True)
class Cell:
    """A site and a class, by their numbers."""

    site: int
    answer: int

    def blame(self, evidence: Evidence) -> Blame:
        """The failures that start at the site and end in the class."""
        chances = np.zeros(len(evidence.counts))
        chances[self.site] = 1
        return Blame(evidence, evidence.failures.answer == self.answer, chances)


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
