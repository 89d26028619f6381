"""A release's results, as a baseline entry holds them: plain data that survives JSON.

An entry of format 2 says so in `version`. It has the failure rate by bit, and keys classes by number.
One of format 1 has no `version`, counts sites equally, and keys classes by name. A file can hold both.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from .classes import Classes
from .conditions import faults_and_data
from .evidence import Evidence, Part
from .network import Network
from .probability import Probability, site_probabilities
from .sinks import SinkEvidence, SinkLine

Entry = dict[str, Any]

VERSION = 2
_FIELDS = ("conditions", "answers", "failure_rate", "misclassification", "sink_shares")


class Figure(NamedTuple):
    """One stored estimate."""

    estimate: float
    lower: float
    upper: float


@dataclass(frozen=True)
class Release:
    """An entry that has been checked. Its tables key classes as the entry does; see `class_keys`.

    Attributes:
        version: The entry's format.
        conditions: What a later campaign must share with this one.
        class_names: The names at the time, if there were any and the format keeps them.
        answers: How many samples got each answer without faults.
        failure_rate: How often a fault changed the answer.
        risks: By `p` and class, the chance that an answer was wrong.
        sink_shares: For every site, the classes that had a large share of its failures.
    """

    version: int
    conditions: Mapping[str, Any]
    class_names: Sequence[str]
    answers: Mapping[str, int]
    failure_rate: Figure
    risks: Mapping[str, Mapping[str, Figure]]
    sink_shares: Mapping[str, Mapping[str, Figure]]

    def class_keys(self, classes: Classes) -> list[str]:
        """The key of each of today's classes in this release's tables."""
        keys = classes.labels if self.version == 1 else range(len(classes))
        return [str(key) for key in keys]


def conditions_of(evidence: Evidence, ps: Sequence[Probability]) -> dict[str, Any]:
    """What must be equal for a campaign to be held against an entry."""
    return {
        "p": sorted({repr(p) for p in ps}),
        **faults_and_data(evidence),
        **evidence.provenance["selection"],
    }


def entry_of(evidence: Evidence, ps: Sequence[Probability]) -> Entry:
    """A campaign's results as an entry."""
    alpha = evidence.alpha(None)
    risks = {}
    for p in ps:
        network = Network([Part(evidence, site_probabilities(p, evidence.setting))], alpha)
        table = network.risk().reset_index(drop=True).dropna()
        risks[repr(p)] = {str(number): _stored(row) for number, row in table.to_dict("index").items()}

    sinks = SinkEvidence(evidence, SinkLine())
    shares: dict[str, dict[str, Any]] = {site: {} for site in evidence.site_index}
    # A share that rests on a few failures says nothing, and must not excuse a later sink.
    for row in sinks.above(sinks.line / 2, alpha).to_dict("records"):
        shares[evidence.setting.sites[row["site"]].name][str(row["class"])] = _stored(row)

    return {
        "version": VERSION,
        "conditions": conditions_of(evidence, ps),
        "weights": evidence.provenance["weights"],
        "seed": evidence.setting.seed,
        "trials": len(evidence.trials),
        "class_names": [] if evidence.classes.names is None else list(evidence.classes.labels),
        "answers": {str(number): int(count) for number, count in enumerate(evidence.clean_counts) if count},
        "failure_rate": _stored(evidence.failure_rate(None, alpha).iloc[0]),
        "misclassification": risks,
        "sink_shares": shares,
    }


def _stored(row: Any) -> dict[str, float]:
    """Four digits are far finer than any tolerance, and keep a file's diffs short."""
    return {name: float(f"{row[name]:.4g}") for name in Figure._fields}


def read_release(entry: Any, title: str = "The baseline entry") -> Release:
    """Check an entry of any format. Errors start with `title`."""
    try:
        return _release(entry)
    except ValueError as error:
        raise ValueError(f"{title} {error}") from None


def _release(entry: Any) -> Release:
    if not isinstance(entry, Mapping):
        raise ValueError(f"must be a mapping, as `campaign.baseline()` gives, not {type(entry).__name__}.")
    version = entry.get("version", 1)
    if version not in (1, VERSION):
        raise ValueError(
            f"has format version {version!r}, and this release reads up to {VERSION}. Upgrade pytest-dnnfault."
        )
    for name in _FIELDS:
        if not isinstance(entry.get(name), Mapping) or not entry[name]:
            raise ValueError(f"lacks {name!r}.")
    class_names = entry.get("class_names", [])
    if not isinstance(class_names, list) or not all(isinstance(name, str) for name in class_names):
        raise ValueError("has 'class_names' that are not a list of names.")
    release = Release(
        version=version,
        conditions=entry["conditions"],
        class_names=class_names,
        answers=_table(entry["answers"], _count),
        failure_rate=_figure(entry["failure_rate"]),
        risks=_table(entry["misclassification"], lambda by_class: _table(by_class, _figure)),
        sink_shares=_table(entry["sink_shares"], lambda by_class: _table(by_class, _figure)),
    )
    ps = release.conditions.get("p")
    if not isinstance(ps, list) or sorted(map(str, ps)) != sorted(release.risks):
        raise ValueError("does not have one table of 'misclassification' for each p in its conditions.")
    if any(risks.keys() != release.answers.keys() for risks in release.risks.values()):
        raise ValueError("does not have one 'misclassification' for each class in its 'answers'.")
    return release


def _table(table: Any, read: Callable[[Any], Any]) -> dict[str, Any]:
    if not isinstance(table, Mapping):
        raise ValueError(f"has {table!r} where a mapping belongs.")
    return {str(key): read(value) for key, value in table.items()}


def _count(value: Any) -> int:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"has {value!r} in 'answers', where a count of samples belongs.")
    return value


def _figure(stored: Any) -> Figure:
    values = _table(stored, lambda value: value)
    numbers = [values.get(name) for name in Figure._fields]
    if not all(isinstance(n, Real) and not isinstance(n, bool) and 0 <= float(n) <= 1 for n in numbers):
        raise ValueError(f"has an estimate or bound that is not a number from 0 to 1: {stored!r}.")
    figure = Figure(*np.array(numbers, float).tolist())
    if not figure.lower <= figure.estimate <= figure.upper:
        raise ValueError(f"has an estimate outside its own bounds: {stored!r}.")
    return figure
