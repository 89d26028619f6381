"""How two campaigns differ."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pandas as pd

from ..errors import check_choice
from .conditions import differences, faults_and_data, same_bit_choice
from .evidence import Evidence
from .intervals import Estimate
from .network import BayesianNetwork
from .probability import Part, Probability, part_at


class HasEvidence(Protocol):
    """A campaign, as far as this module needs one."""

    @property
    def evidence(self) -> Evidence: ...


@dataclass(frozen=True)
class Comparison:
    """Each table has a risk `before` and `after`, and after minus before as `estimate`, `lower` and `upper`.

    So a gain is negative in all of them.

    Attributes:
        by_class: The chance that an answer of the class is wrong: one minus its trustworthiness. It has
            no rows under a task without classes.
        by_site: The chance that an inference fails through a fault at the site. A site that only one
            campaign has gets NaN for the other.
        overall: The chance that an inference fails through any fault.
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
    """How the risks of two models differ, on the same data and task, and under the same faults.

    Args:
        before: The first model's campaign.
        after: The second model's. It may have other layers, or another number format.
        p: The fault probability, for both. Under `PerBit`, the model with more bits meets more faults.
            A mapping names the sites of both.
        against: In `by_class`, a sample belongs to its fault-free answer ("clean"), or to its label ("labels").
        confidence: Of each row's interval; by default that of `before`.
    """
    old = before.evidence
    new = after.evidence
    check_comparable(old, new)
    if isinstance(p, Mapping):
        for name in p:
            check_choice("site in p", name, old.site_index.union(new.site_index))
    # Campaigns with one seed draw related trials, so each is bounded by itself, with half the chance of a miss.
    alpha = old.alpha(confidence) / 2
    was = _risks(old, p, against, alpha)
    now = _risks(new, p, against, alpha)
    return Comparison(**{table: _difference(was[table], now[table]) for table in was})


def check_comparable(old: Evidence, new: Evidence) -> None:
    """Raise unless they have the same data, task and faults."""
    found = differences(faults_and_data(old), faults_and_data(new))
    old_labels = _class_labels(old)
    new_labels = _class_labels(new)
    if len(old_labels) == len(new_labels) and old_labels != new_labels:
        found.append("the classes have other names")
    was = old.provenance["selection"]
    now = new.provenance["selection"]
    if was["sites"] != now["sites"] and set(old.site_index) != set(new.site_index):
        found.append(f"sites was {was['sites']} and is {now['sites']}")
    if not same_bit_choice(old.setting, new.setting):
        found.append(f"bits was {was['bits']} and is {now['bits']}")
    if found:
        raise ValueError(f"The campaigns cannot be compared: {'; '.join(found)}. Run both with the same.")


def _class_labels(evidence: Evidence) -> list[Any]:
    return [] if evidence.known_classes is None else evidence.classes.labels


def _class_risks(part: Part, against: str, alpha: float) -> pd.DataFrame:
    if part.evidence.known_classes is None and against == "clean":
        return Estimate(*np.empty((3, 0))).frame(pd.Index([], name="class"))
    return BayesianNetwork([part], alpha).risk(against)


def _risks(evidence: Evidence, p: Probability, against: str, alpha: float) -> dict[str, pd.DataFrame]:
    """One campaign's side of each table of a Comparison."""
    if isinstance(p, Mapping):
        p = {name: chance for name, chance in p.items() if name in evidence.site_index}
    part = part_at(p, evidence)
    chances = part.probabilities
    return {
        "by_class": _class_risks(part, against, alpha),
        "by_site": part.evidence.site_failure_rates(alpha).times(chances).frame(evidence.site_index),
        "overall": part.evidence.failure_chance(chances, alpha).frame(["all sites"]),
    }


def _difference(before: pd.DataFrame, after: pd.DataFrame) -> pd.DataFrame:
    """The rows of both, where a row that one lacks is NaN."""
    index = before.index.append(after.index).unique()
    old = Estimate(*before.reindex(index).to_numpy().T)
    new = Estimate(*after.reindex(index).to_numpy().T)
    return pd.DataFrame(
        {"before": old.estimate, "after": new.estimate, **new.minus(old)._asdict()}, index=index
    )
