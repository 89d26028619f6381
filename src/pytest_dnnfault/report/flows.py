"""Where failures go: from the sites that faults strike to what comes of the answer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..analysis.evidence import Evidence
from ..columns import Floats, Ints
from .record import Description

_MOST_NAMED = 9
# A thinner band could not be seen, so it joins the others.
_LEAST_SHARE = 0.005
_NONFINITE = "NaN or infinity"


@dataclass(frozen=True)
class _Endings:
    """An entry for each failure and each of its endings. `failure` is its position, and `ending` one in `names`."""

    failure: Ints
    ending: Ints
    names: Sequence[str]


def flows_of(evidence: Evidence) -> Description | None:
    """`shares` has a row for each of the `sites`, and a column for each of the `endings`. They add up to 1."""
    failures = evidence.failures
    harms = failures.weight * evidence.setting.bit_shares[failures.site]
    if not harms.sum():
        return None
    endings = _endings_of(evidence)
    # A failure that ends in several ways gives each an equal part.
    amounts = (harms / harms.sum() / np.bincount(endings.failure))[endings.failure]
    rows, sites = _named(failures.site[endings.failure], amounts, list(evidence.site_index), "other sites")
    others = "other classes" if evidence.gives_one_class else "other changes"
    columns, names = _named(endings.ending, amounts, endings.names, others)
    shares = np.zeros((len(sites), len(names)))
    np.add.at(shares, (rows, columns), amounts)
    named = len(names) - names[-1].startswith(f"{others} (")
    return {
        "sites": sites,
        "endings": names,
        "named_endings": named,
        "nonfinite": [
            column for column in np.unique(columns[endings.ending == 0]).tolist() if column < named
        ],
        "shares": shares.round(5).tolist(),
    }


def _endings_of(evidence: Evidence) -> _Endings:
    failures = evidence.failures
    finite = evidence.trials.finite[failures.row]
    names = [_NONFINITE, "a changed output"]
    failure = [np.flatnonzero(~finite)]
    ending = [np.zeros(len(failure[0]), np.int64)]
    kinds = {}
    if evidence.gives_one_class:
        kinds = {"": evidence.changes.gains}
    elif evidence.known_classes is not None:
        kinds = {"missed ": evidence.changes.losses, "ghost of ": evidence.changes.gains}
    for verb, entries in kinds.items():
        entries = entries[evidence.trials.finite[entries.row]]
        numbers, slots = np.unique(entries.number, return_inverse=True)
        failure.append(np.searchsorted(failures.row, entries.row))
        ending.append(len(names) + slots)
        names += [verb + _class_name(evidence, number) for number in numbers]
    without_events = np.setdiff1d(np.arange(len(failures)), np.concatenate(failure))
    return _Endings(
        np.concatenate([*failure, without_events]),
        np.concatenate([*ending, np.ones_like(without_events)]),
        names,
    )


def _class_name(evidence: Evidence, number: int) -> str:
    classes = evidence.classes
    return classes.title(number) if classes.names is None else str(classes.labels[number])


def _named(groups: Ints, amounts: Floats, names: Sequence[str], others: str) -> tuple[Ints, list[str]]:
    """Each entry's position among the largest groups, after which come all others, and the names of those."""
    totals = np.bincount(groups, amounts)
    ranked = np.argsort(-totals, kind="stable")[:_MOST_NAMED]
    ranked = ranked[totals[ranked] >= _LEAST_SHARE]
    positions = np.full(len(totals), len(ranked))
    positions[ranked] = np.arange(len(ranked))
    shown = [names[group] for group in ranked]
    if rest := np.count_nonzero(totals) - len(ranked):
        shown.append(f"{others} ({rest:,})")
    return positions[groups], shown
