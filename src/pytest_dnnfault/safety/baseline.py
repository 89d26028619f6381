"""A release's FIT as a baseline entry, and the gate that holds a later model against it."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from ..analysis.baseline import (
    OWN_SHARE_OF_TOLERANCE,
    RAISE_TOLERANCE,
    PrecisionOutlook,
    check_tolerance,
    incomparable,
)
from ..analysis.conditions import differences, judged_by
from ..analysis.explanation import Judgement
from ..analysis.findings import NEGLIGIBLE
from ..analysis.release import VERSION, Entry, Figure, read_figure, stored_figure
from .account import SILENT
from .ledger import Ledger


@dataclass(frozen=True)
class StoredFit:
    """`exposed` is what the FIT would have been, had every fault that passed the protection been silent."""

    conditions: Mapping[str, Any]
    fit: Figure
    exposed: float

    def limit(self, tolerance: float) -> float:
        return (1 + tolerance) * self.fit.lower + NEGLIGIBLE * self.exposed


def holds_fit(entry: Any) -> bool:
    """Whether a baseline's entry is one of these, and not a campaign's."""
    return isinstance(entry, Mapping) and "fit" in entry


def _conditions_of(ledger: Ledger) -> dict[str, Any]:
    """The hardware and the protection may change, since the FIT is there to judge that. What is counted may not."""
    evidences = [account.evidence for account in ledger.accounts]
    faults = [
        f"{each.setting.bits_per_fault} of the bits {', '.join(each.provenance['selection']['bits'])} in "
        f"{each.setting.target} at {', '.join(each.provenance['selection']['sites'])}, NaN as {each.setting.nonfinite}"
        for each in evidences
    ]
    return {
        "data": evidences[0].provenance["data"],
        "task": judged_by(evidences[0].setting),
        "faults": sorted(faults),
    }


def entry_of(ledger: Ledger, alpha: float) -> Entry:
    first = ledger.accounts[0]
    return {
        "version": VERSION,
        "conditions": _conditions_of(ledger),
        "weights": first.evidence.provenance["weights"],
        "hardware": asdict(first.hardware),
        "fit": stored_figure(ledger.total(SILENT, alpha)),
        "exposed": float(f"{ledger.each_site(lambda account: account.exposed).sum():.4g}"),
    }


def read_fit(entry: Any, title: str = "The baseline entry") -> StoredFit:
    """Check an entry. Errors start with `title`."""
    if not holds_fit(entry):
        raise ValueError(f"{title} holds no FIT. It must be what `safety.baseline()` gave.")
    if entry.get("version") != VERSION:
        raise ValueError(f"{title} has format version {entry.get('version')!r}. Upgrade pytest-dnnfault.")
    exposed = entry.get("exposed")
    if not isinstance(entry.get("conditions"), Mapping):
        raise ValueError(f"{title} lacks 'conditions'.")
    if type(exposed) not in (int, float) or not 0 <= exposed < math.inf:
        raise ValueError(f"{title} has {exposed!r} as 'exposed', where a FIT belongs.")
    try:
        return StoredFit(entry["conditions"], read_figure(entry["fit"], highest=math.inf), exposed)
    except ValueError as error:
        raise ValueError(f"{title} {error}") from None


def judge_baseline(ledger: Ledger, alpha: float, stored: StoredFit, tolerance: float) -> Judgement:
    """The gate of `Safety.assert_baseline`."""
    check_tolerance(tolerance)
    if found := differences(stored.conditions, _conditions_of(ledger)):
        return incomparable(found)
    judgement = ledger.judgement("baseline", ledger.fit_check(stored.limit(tolerance), alpha))
    note = f"The baseline had a FIT of {stored.fit.estimate:.3g}; the tolerance is {tolerance:.0%}."
    return replace(
        judgement,
        verdict=replace(judgement.verdict, notes=(note, *judgement.verdict.notes)),
        remedy=f"{RAISE_TOLERANCE}, or update the baseline if the change is acceptable",
    )


def judge_own_precision(ledger: Ledger, alpha: float, tolerance: float) -> Judgement:
    """As for a campaign's entry, it must pass against itself with tolerance to spare."""
    check_tolerance(tolerance)
    own = read_fit(entry_of(ledger, alpha))
    tolerance *= OWN_SHARE_OF_TOLERANCE
    check = ledger.fit_check(own.limit(tolerance), alpha)
    lost_room = (1 + tolerance) * (own.fit.estimate - own.fit.lower)
    outlook = PrecisionOutlook(alpha / ledger.looks, {check: lost_room})
    return replace(
        ledger.judgement("baseline precision", check), blame=None, outlook=outlook, remedy=RAISE_TOLERANCE
    )
