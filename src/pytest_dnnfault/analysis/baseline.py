"""The gate that holds a new model against a release's results, and the one that makes those precise enough."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np

from ..columns import Mask
from ..errors import listing
from ..faults.sites import WEIGHTS
from .classes import Classes
from .conditions import differences
from .confusions import confusion_title
from .evidence import Evidence
from .explanation import Judgement
from .findings import Findings, Format1Findings
from .gated import Gated
from .outlook import Doubt, Outlook
from .probability import PerInference
from .release import Release, answered, conditions_of, confusion_key, entry_of, read_release
from .verdict import Check, Verdict

# An entry must pass against itself within this part of the tolerance. The rest is for the next run's luck.
OWN_SHARE_OF_TOLERANCE = 0.7
# A forecast of the trials that an entry needs rests on estimates, and can be this many times too high.
_FORECAST_ERROR = 2
# Format 1 kept the classes' risks at this p when no gate had named one.
_FORMAT_1_DEFAULT = Gated(PerInference(0.01))
# The names of Keras variables and of the parameters of PyTorch's layers, as opposed to buffers.
_PARAMETER = re.compile(r"/|(weight|bias)(?!_mask|_scale|_zero_point)[^.]*$")
_UPDATE = "Check the change, and update the baseline."
RAISE_TOLERANCE = "raise the tolerance (fault_baseline_tolerance)"


def judge_baseline(
    evidence: Evidence, alpha: float, release: Release, gated: Sequence[Gated], tolerance: float
) -> Judgement:
    """The gate of `Campaign.assert_baseline`. `gated` has one item for each `p`."""
    check_tolerance(tolerance)
    if release.version == 1:
        gated = gated or [_FORMAT_1_DEFAULT]
    comparable = _comparable_sites(evidence, release)
    found = differences(release.conditions, conditions_of(evidence, gated))
    if evidence.known_classes is not None:
        found = (
            found or _class_differences(evidence.classes, release) or _newly_gated(evidence, release, gated)
        )
    if not comparable.any():
        found.append("it knows none of these sites")
    if found:
        return incomparable(found)

    notes = [
        f"The baseline had a failure rate of {release.failure_rate.estimate:.3g}; the tolerance is {tolerance:.0%}."
    ]
    kind = Findings
    if release.version == 1:
        kind = Format1Findings
        notes.append("Its entry has format 1, so both failure rates count sites equally.")
    if not comparable.all():
        notes.append(
            f"Left out, as buffers that format 1 did not cover: {listing(evidence.site_index[~comparable])}."
        )
        evidence = evidence.at_sites(comparable)

    findings = kind(evidence, alpha, release, float(tolerance))
    findings.check(gated)
    return Judgement(
        Verdict("baseline", tuple(findings.checks), tuple(findings.problems), (*notes, *findings.notes)),
        lambda check: findings.checks[check].blame(),
        outlook=findings.outlook,
        remedy=f"{RAISE_TOLERANCE}, or update the baseline if the change is acceptable",
    )


def incomparable(reasons: Sequence[str]) -> Judgement:
    problem = f"The baseline cannot be compared with this campaign: {'; '.join(reasons)}. {_UPDATE}"
    return Judgement(Verdict("baseline", (), (problem,)))


def judge_own_precision(
    evidence: Evidence, alpha: float, gated: Sequence[Gated], tolerance: float
) -> Judgement:
    """A baseline is precise enough once it passes against itself with tolerance to spare for the next run."""
    check_tolerance(tolerance)
    own = read_release(entry_of(evidence, gated))
    findings = Findings(evidence, alpha, own, OWN_SHARE_OF_TOLERANCE * tolerance)
    findings.check(gated)
    lost_rooms = {check: finding.lost_room for check, finding in findings.checks.items()}
    remedy = RAISE_TOLERANCE
    if gated:
        remedy += ", or leave any class named above out of this test's gates"
    return Judgement(
        Verdict("baseline precision", tuple(findings.checks)),
        outlook=PrecisionOutlook(alpha / evidence.looks, lost_rooms),
        remedy=remedy,
    )


@dataclass(frozen=True)
class PrecisionOutlook(Outlook):
    """An entry's thresholds move with its own estimates, so only the width of its intervals counts, and no luck."""

    lost_rooms: Mapping[Check, float]

    def growth_needed(self, check: Check) -> float:
        """Solves even / sqrt(growth) + unseen / growth = room, where the threshold's doubt counts as even."""
        doubt = Doubt.of(check)
        lost_room = self.lost_rooms[check]
        even = doubt.even + lost_room
        room = doubt.room + lost_room
        if room <= 0:
            return math.inf
        return ((even + math.sqrt(even**2 + 4 * doubt.unseen * room)) / (2 * room)) ** 2

    def may_pass(self, check: Check, growth: float) -> bool:
        return self.growth_needed(check) <= _FORECAST_ERROR * growth

    def may_fail(self, check: Check, growth: float) -> bool:
        return False


def check_tolerance(tolerance: float) -> None:
    if isinstance(tolerance, bool) or not isinstance(tolerance, Real) or not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be a finite number, 0 or more, not {tolerance!r}.")


def _comparable_sites(evidence: Evidence, release: Release) -> Mask:
    """Campaigns of format 1 did not strike buffers. A site that such an entry lacks is one, or is a new layer's."""
    if release.version > 1 or evidence.setting.target != WEIGHTS:
        return np.ones(len(evidence.counts), bool)
    return np.array(
        [name in release.sink_shares or bool(_PARAMETER.search(name)) for name in evidence.site_index]
    )


def _class_differences(classes: Classes, release: Release) -> list[str]:
    """Why the release's classes cannot be matched with today's. A new name alone is no obstacle after format 1."""
    if unknown := sorted(release.answers.keys() - set(release.class_keys(classes))):
        return [f"it has the classes {listing(unknown)}, which this model does not"]
    numbers = {label: number for number, label in enumerate(classes.labels)}
    if moved := [name for then, name in release.class_names.items() if numbers.get(name, then) != then]:
        return [f"the classes {listing(moved)} had other numbers"]
    return []


def _newly_gated(evidence: Evidence, release: Release, gated: Sequence[Gated]) -> list[str]:
    """What is gated now, and could have had a figure in the release, but was not gated then."""
    if release.version == 1:
        return []
    names = evidence.classes
    lacking = []
    for each in gated:
        classes, confusions = answered(evidence, each)
        for number in classes:
            if str(number) in release.answers and str(number) not in release.risks[repr(each.p)]:
                lacking.append(names.title(number))
        for confusion in confusions:
            is_stored = confusion_key(confusion) in release.confusions[repr(each.p)]
            if str(confusion[0]) in release.answers and not is_stored:
                lacking.append(confusion_title(evidence, confusion))
    if not lacking:
        return []
    others = f" and {len(lacking) - 1} more" if len(lacking) > 1 else ""
    return [f"it was written before {lacking[0]}{others} had a gate"]
