"""A release's results, as a baseline entry holds them: plain data that survives JSON.

An entry of format 3 says so in `version`. It has the task, the failure rate by bit, what the gates held, and the
classes that took much of all failures. It keys classes by number. One of format 2 is a classifier's, and lists all
class names. One of format 1 has no `version`, counts sites equally, has every class's risk and every site's sinks,
and keys classes by name. A file can hold them all.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from .classes import MANY_CLASSES, Classes
from .conditions import ANY_CLASSIFICATION, faults_and_data
from .confusions import Confusion
from .evidence import Evidence
from .gated import Gated
from .intervals import Estimate, sums_by_group
from .network import BayesianNetwork
from .probability import part_at
from .sinks import SinkLine

Entry = dict[str, Any]

VERSION = 3
VERSIONS = range(1, VERSION + 1)
# By format: the tables that an entry must have filled, and those that may be empty.
_FILLED = {
    1: ("conditions", "answers", "failure_rate", "misclassification", "sink_shares"),
    2: ("conditions", "answers", "failure_rate"),
    3: ("conditions", "failure_rate"),
}
_PERHAPS_EMPTY = {
    1: (),
    2: ("misclassification", "confusions", "sinks"),
    3: ("answers", "misclassification", "confusions", "sinks"),
}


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
        class_names: By number, the names at the time, if there were any and the format keeps them.
        answers: How many samples had each class in their clean answer.
        failure_rate: How often a trial failed.
        risks: By `p` and class, the chance that an answer was wrong.
        confusions: By `p` and `confusion_key`, the chance of a confusion.
        sinks: For the classes that took much of all failures, the chance that a fault ended there.
        sink_shares: In format 1, for every site, the classes that had a large share of its failures.
    """

    version: int
    conditions: Mapping[str, Any]
    class_names: Mapping[int, str]
    answers: Mapping[str, int]
    failure_rate: Figure
    risks: Mapping[str, Mapping[str, Figure]]
    confusions: Mapping[str, Mapping[str, Figure]]
    sinks: Mapping[str, Figure]
    sink_shares: Mapping[str, Mapping[str, Figure]]

    def class_keys(self, classes: Classes) -> list[str]:
        """The key of each of today's classes in this release's tables."""
        keys = classes.labels if self.version == 1 else range(len(classes))
        return [str(key) for key in keys]


def confusion_key(confusion: Confusion) -> str:
    """Such as "3 as 5", or "3 as another"."""
    actual, predicted = confusion
    return f"{actual} as {'another' if predicted is None else predicted}"


def conditions_of(evidence: Evidence, gated: Sequence[Gated]) -> dict[str, Any]:
    """What must be equal for a campaign to be held against an entry."""
    return {
        "p": sorted(repr(each.p) for each in gated),
        **faults_and_data(evidence),
        **evidence.provenance["selection"],
    }


def answered(evidence: Evidence, gated: Gated) -> tuple[list[int], list[Confusion]]:
    """The gated classes and confusions that have a figure, since some sample gets the class as its answer."""
    counts = evidence.clean_counts
    classes = [number for number in sorted(gated.classes) if counts[number]]
    confusions = [each for each in sorted(gated.confusions, key=confusion_key) if counts[each[0]]]
    return classes, confusions


def class_chances(evidence: Evidence, alpha: float) -> Estimate:
    """For each class, the chance that a fault at any bit makes an answer gain it."""
    gains = evidence.changes.gains
    chances = evidence.setting.bit_shares
    weights = gains.weight * chances[gains.site]
    cap = (evidence.caps * chances).max()
    return sums_by_group(
        gains.number, weights, len(evidence.classes), cap, len(evidence.trials), alpha
    ).at_most(1)


def entry_of(evidence: Evidence, gated: Sequence[Gated]) -> Entry:
    """A campaign's results as an entry. `gated` has one item for each `p`."""
    alpha = evidence.alpha(None)
    risks = {}
    confusions = {}
    for each in gated:
        network = BayesianNetwork([part_at(each.p, evidence)], alpha)
        classes, pairs = answered(evidence, each)
        by_class = network.risk_curve("clean")(1.0)
        risks[repr(each.p)] = {str(number): stored_figure(by_class, number) for number in classes}
        confusions[repr(each.p)] = {
            confusion_key(pair): stored_figure(network.confusion_curve(*pair, "clean")(1.0)) for pair in pairs
        }

    rate = Estimate(*evidence.failure_rate(None, alpha).to_numpy().T)
    return {
        "version": VERSION,
        "conditions": conditions_of(evidence, gated),
        "weights": evidence.provenance["weights"],
        "seed": evidence.setting.seed,
        "trials": len(evidence.trials),
        "failure_rate": stored_figure(rate),
        "misclassification": risks,
        "confusions": confusions,
        **_class_tables(evidence, rate, alpha),
    }


def _class_tables(evidence: Evidence, rate: Estimate, alpha: float) -> Entry:
    if evidence.known_classes is None:
        return {"class_names": {}, "answers": {}, "sinks": {}}
    classes = evidence.classes
    counts = evidence.clean_counts
    chances = class_chances(evidence, alpha)
    line = SinkLine().for_counts(counts.astype(float))
    # A class below half of the line stays below the line, if all failures grow within the tolerance.
    is_large = chances.estimate > rate.estimate * line / 2
    # Of a vocabulary, only the classes with a figure need their names.
    is_named = (is_large | (counts > 0) | (len(classes) <= MANY_CLASSES)) & (classes.names is not None)
    return {
        "class_names": {str(number): classes.labels[number] for number in np.flatnonzero(is_named)},
        "answers": {str(number): int(counts[number]) for number in np.flatnonzero(counts)},
        "sinks": {
            str(number): stored_figure(chances, number) for number in np.flatnonzero(is_large).tolist()
        },
    }


def stored_figure(values: Estimate, at: int = 0) -> dict[str, float]:
    """Four digits are far finer than any tolerance, and keep a file's diffs short."""
    return {name: float(f"{column[at]:.4g}") for name, column in values._asdict().items()}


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
    if version not in VERSIONS:
        raise ValueError(
            f"has format version {version!r}, and this release reads up to {VERSION}. Upgrade pytest-dnnfault."
        )
    for name in (*_FILLED[version], *_PERHAPS_EMPTY[version]):
        if not isinstance(entry.get(name), Mapping) or not (entry[name] or name in _PERHAPS_EMPTY[version]):
            raise ValueError(f"lacks {name!r}.")
    release = Release(
        version=version,
        conditions={"task": ANY_CLASSIFICATION, **entry["conditions"]},
        class_names=_class_names(entry.get("class_names", {})),
        answers=_table(entry["answers"], _count),
        failure_rate=read_figure(entry["failure_rate"]),
        risks=_table(entry["misclassification"], _figures),
        confusions=_table(entry.get("confusions", {}), _figures),
        sinks=_figures(entry.get("sinks", {})),
        sink_shares=_table(entry.get("sink_shares", {}), _figures),
    )
    if release.conditions.get("classes") and not release.answers:
        raise ValueError("lacks 'answers'.")
    ps = release.conditions.get("p")
    if not isinstance(ps, list) or sorted(map(str, ps)) != sorted(release.risks):
        raise ValueError("does not have one table of 'misclassification' for each p in its conditions.")
    if version > 1 and release.confusions.keys() != release.risks.keys():
        raise ValueError("does not have one table of 'confusions' for each p in its conditions.")
    if version == 1 and any(risks.keys() != release.answers.keys() for risks in release.risks.values()):
        raise ValueError("does not have one 'misclassification' for each class in its 'answers'.")
    return release


def _class_names(stored: Any) -> dict[int, str]:
    if isinstance(stored, list):
        stored = dict(enumerate(stored))
    if not isinstance(stored, Mapping) or not all(
        str(number).isdecimal() and isinstance(name, str) for number, name in stored.items()
    ):
        raise ValueError("has 'class_names' that are not a list of names, or names by number.")
    return {int(number): name for number, name in stored.items()}


def _figures(table: Any) -> dict[str, Figure]:
    return _table(table, read_figure)


def _table(table: Any, read: Callable[[Any], Any]) -> dict[str, Any]:
    if not isinstance(table, Mapping):
        raise ValueError(f"has {table!r} where a mapping belongs.")
    return {str(key): read(value) for key, value in table.items()}


def _count(value: Any) -> int:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"has {value!r} in 'answers', where a count of samples belongs.")
    return value


def read_figure(stored: Any, highest: float = 1) -> Figure:
    values = _table(stored, lambda value: value)
    numbers = [values.get(name) for name in Figure._fields]
    if not all(_is_number(n) and 0 <= n <= highest for n in numbers):
        raise ValueError(f"has an estimate or bound that is not a number from 0 to {highest}: {stored!r}.")
    figure = Figure(*np.array(numbers, float).tolist())
    if not figure.lower <= figure.estimate <= figure.upper:
        raise ValueError(f"has an estimate outside its own bounds: {stored!r}.")
    return figure


def _is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
