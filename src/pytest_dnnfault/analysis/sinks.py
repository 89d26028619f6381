"""Sinks: classes that collect far more than their share of the failures at a site."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from ..errors import check_probability
from .evidence import Evidence
from .intervals import Estimate, Floats, Tally, alpha_of, share, weighted_sum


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
        usual = np.maximum(clean / clean.sum(), 1 / len(clean))
        return np.asarray(np.maximum(self.floor, np.minimum(self.factor * usual, (1 + usual) / 2)))


class SinkEvidence:
    """Arrays of sites by classes."""

    def __init__(self, evidence: Evidence, line: SinkLine) -> None:
        self._evidence, failures = evidence, evidence.failures
        shape = len(evidence.counts), len(evidence.classes)
        cells = failures.site * shape[1] + failures.answer
        self.tally = Tally.of(cells, failures.weight, shape[0] * shape[1]).reshape(*shape)
        nonfinite = failures.weight * ~evidence.trials.finite[failures.row]
        self.nonfinite = np.bincount(cells, nonfinite, shape[0] * shape[1]).reshape(shape)
        self.line = line.for_counts(np.bincount(evidence.clean, minlength=shape[1]).astype(float))

    def shares(self, alpha: float, corrected: bool) -> Estimate:
        """Each class's share of a site's failures. Corrected bounds hold for all cells at once."""
        alpha /= self.tally.total.size if corrected else 1
        return share(self.tally, self.tally.others(), self._evidence.caps[:, None], alpha)

    def probabilities(self, alpha: float) -> Estimate:
        """The chance that a fault at a site changes the answer to a class."""
        return weighted_sum(self.tally, self._evidence.counts[:, None], self._evidence.caps[:, None], alpha)

    def table(self, alpha: float) -> pd.DataFrame:
        shares = self.shares(alpha, corrected=True)
        cells = sites, classes = np.nonzero(shares.lower > self.line)
        table = pd.DataFrame(
            {
                "site": self._evidence.site_index[sites],
                "class": self._evidence.classes.index[classes],
                "share": shares.estimate[cells],
                "lower": shares.lower[cells],
                "upper": shares.upper[cells],
                "line": self.line[classes],
                "probability": self.tally.total[cells],
                "nonfinite": self.nonfinite[cells] / self.tally.total[cells],
            }
        )
        return table.sort_values("share", ascending=False, kind="stable", ignore_index=True)


def find_sinks(
    clean_counts: Any,
    faulty_counts: Any,
    *,
    floor: float = 0.05,
    factor: float = 3.0,
    confidence: float = 0.95,
) -> pd.DataFrame:
    """The sinks in two class histograms of the same samples, without and with faults, largest first.

    A class's share is its part of the positive excess over the scaled clean counts. The histograms
    are counts of any totals: sequences by class number, or Series or mappings by class.
    """
    clean, faulty = _histogram("clean_counts", clean_counts), _histogram("faulty_counts", faulty_counts)
    if all(isinstance(counts, Mapping | pd.Series) for counts in (clean_counts, faulty_counts)):
        clean, faulty = clean.align(faulty, fill_value=0)
    elif len(clean) != len(faulty):
        raise ValueError(f"clean_counts has {len(clean)} classes, and faulty_counts {len(faulty)}.")
    names = faulty.index if isinstance(faulty_counts, Mapping | pd.Series) else clean.index
    seen, expected = faulty.to_numpy(), clean.to_numpy() * (faulty.sum() / clean.sum())
    excess = seen - expected
    # Counts vary no more than Poisson counts do. The bounds hold for all classes at once.
    noise = ndtri(1 - alpha_of(confidence) / 2 / len(seen)) * np.sqrt(np.maximum(seen, expected))
    total = max(np.maximum(excess, 0).sum(), np.finfo(float).eps)
    table = pd.DataFrame(
        {
            "class": names,
            "share": excess / total,
            "lower": (excess - noise) / total,
            "upper": np.minimum((excess + noise) / total, 1),
            "line": SinkLine(floor, factor).for_counts(clean.to_numpy()),
        }
    )
    sinks = table[table["lower"] > table["line"]]
    return sinks.sort_values("share", ascending=False, kind="stable", ignore_index=True)


def _histogram(name: str, counts: Any) -> pd.Series:
    series = pd.Series(counts if isinstance(counts, Mapping | pd.Series) else np.asarray(counts), dtype=float)
    if not (np.isfinite(series).all() and (series >= 0).all() and series.sum() > 0):
        raise ValueError(f"{name} must hold counts: none negative or missing, and not all zero.")
    if series.sum() < 1 + 1e-6 and (series % 1).any():
        raise ValueError(f"{name} holds shares, which say nothing of their certainty. Give counts.")
    return series
