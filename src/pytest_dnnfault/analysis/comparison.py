"""How two campaigns differ."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pandas as pd

from .evidence import Evidence
from .network import Network, Part
from .probability import Probability, site_probabilities


class HasEvidence(Protocol):
    @property
    def evidence(self) -> Evidence: ...


@dataclass(frozen=True)
class Comparison:
    """Each table has `before`, `after`, and their difference as `estimate`, `lower` and `upper`.

    `by_class` is trustworthiness. `by_site` and `overall` are failure rates; a site that only one
    campaign has gets NaN for the other.
    """

    by_class: pd.DataFrame
    by_site: pd.DataFrame
    overall: pd.DataFrame


def compare(
    before: HasEvidence,
    after: HasEvidence,
    *,
    p: Probability,
    against: str = "clean",
    confidence: float | None = None,
) -> Comparison:
    """After minus before, by class and by site."""
    pair = before.evidence, after.evidence
    if pair[0].classes.labels != pair[1].classes.labels:
        raise ValueError("The campaigns have different classes, so they cannot be compared.")
    alpha = pair[0].alpha(confidence)
    networks = [Network([Part(each, site_probabilities(p, each.setting))], alpha) for each in pair]
    return Comparison(
        difference(*(network.trustworthiness(against) for network in networks)),
        difference(*(each.failure_rate("site", alpha) for each in pair)),
        difference(*(each.failure_rate(None, alpha) for each in pair)),
    )


def difference(before: pd.DataFrame, after: pd.DataFrame) -> pd.DataFrame:
    """The difference of independent estimates, with bounds recovered from their own (Newcombe's method)."""
    index = before.index.append(after.index).unique()
    before, after = before.reindex(index), after.reindex(index)
    change = after["estimate"] - before["estimate"]
    down = np.hypot(after["estimate"] - after["lower"], before["upper"] - before["estimate"])
    up = np.hypot(after["upper"] - after["estimate"], before["estimate"] - before["lower"])
    columns = {"before": before["estimate"], "after": after["estimate"], "estimate": change}
    return pd.DataFrame({**columns, "lower": change - down, "upper": change + up})
