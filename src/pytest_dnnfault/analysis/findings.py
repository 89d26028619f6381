"""The checks of a campaign against a release, for each format of entry.

A check passes when the new upper bound is within the tolerance of the old lower bound, so that
neither campaign's sampling error can hide a regression.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..columns import Floats
from ..errors import listing
from .classes import check_of
from .confusions import confusion_title
from .evidence import Evidence
from .explanation import Blame
from .gated import Gated
from .gates import Exposure, SinkOutlook, blame_all, blame_class, blame_confusion
from .intervals import Estimate
from .network import BayesianNetwork
from .outlook import Outlook
from .release import Figure, Release, answered, class_chances, confusion_key
from .sinks import SinkEvidence, SinkLine
from .verdict import Check

# Changes below this chance per fault are never regressions. Ruling them out would take endless trials.
NEGLIGIBLE = 1e-4
# At the default tolerance, a gated class may take another hundredth of all failures, however few it had.
# Without that, the rarest of a thousand classes would set the number of trials.
_CLASS_SHARE_PER_TOLERANCE = 0.02
# At the default tolerance, any class may take another tenth of the failures beyond the sink line.
_SINK_SHARE_PER_TOLERANCE = 0.2
# A class with fewer samples than this can vanish from the answers by ordinary retraining.
_ESTABLISHED = 10
# Format 1 stored 1 - trustworthiness, in steps of about 1e-16. A smaller limit would be mostly rounding.
_LEAST_FORMAT_1_LIMIT = 1e-14


@dataclass(frozen=True)
class Finding:
    """`lost_room` is how much higher the check's threshold would be, if the release's figures had no doubt."""

    blame: Callable[[], Blame]
    lost_room: float = 0.0


class Findings:
    """One look's checks, problems and notes: on the failure rate, on what is gated, and on large new sinks."""

    def __init__(self, evidence: Evidence, alpha: float, release: Release, tolerance: float) -> None:
        self._evidence = evidence
        self._alpha = alpha
        self._release = release
        self._tolerance = tolerance
        self._keys = [] if evidence.known_classes is None else release.class_keys(evidence.classes)
        self.checks: dict[Check, Finding] = {}
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.outlook = Outlook(alpha / evidence.looks)

    def check(self, gated: Sequence[Gated]) -> None:
        """Make all checks."""
        self._check_failure_rate()
        if self._evidence.known_classes is None:
            return
        self._check_lost_classes()
        for each in gated:
            self._check_gated(each, Exposure([each.p]).network([self._evidence], self._alpha))
        self._check_sinks()

    def _site_chances(self) -> Floats:
        return self._evidence.setting.bit_shares

    def _check_growth(
        self, name: str, now: Estimate, at: int, before: Figure, allowance: float, blame: Callable[[], Blame]
    ) -> None:
        factor = 1 + self._tolerance
        check = check_of(name, now, at, "at most", factor * before.lower + allowance)
        self.checks[check] = Finding(blame, factor * (before.estimate - before.lower))

    def _check_failure_rate(self) -> None:
        evidence = self._evidence
        chances = self._site_chances()
        rate = evidence.failure_chance(chances, self._alpha / evidence.looks)
        blame = partial(blame_all, evidence, chances)
        self._check_growth("failure rate", rate, 0, self._release.failure_rate, NEGLIGIBLE, blame)

    def _check_lost_classes(self) -> None:
        for number in np.flatnonzero(self._evidence.clean_counts == 0).tolist():
            if self._release.answers.get(self._keys[number], 0) >= _ESTABLISHED:
                title = self._evidence.classes.title(number)
                self.problems.append(f"The model no longer answers {title} for any sample.")

    def _check_gated(self, gated: Gated, network: BayesianNetwork) -> None:
        names = self._evidence.classes
        release = self._release
        p = repr(gated.p)
        classes, confusions = answered(self._evidence, gated)
        chance = NEGLIGIBLE + _CLASS_SHARE_PER_TOLERANCE * self._tolerance * release.failure_rate.lower

        risks = network.risk_curve("clean")(1.0)
        for number in classes:
            if before := release.risks[p].get(self._keys[number]):
                self._check_risk(
                    gated, network, risks, number, before, self._risk_of(chance, network, number)
                )
        for confusion in confusions:
            if before := release.confusions[p].get(confusion_key(confusion)):
                name = f"{confusion_title(self._evidence, confusion)} at p={p}"
                now = network.confusion_curve(*confusion, "clean")(1.0)
                allowance = self._risk_of(chance, network, confusion[0])
                blame = partial(blame_confusion, network, confusion, "clean")
                self._check_growth(name, now, 0, before, allowance, blame)

        named = gated.classes | {actual for actual, _ in gated.confusions}
        judged = {*classes, *(actual for actual, _ in confusions)}
        compared = {number for number in judged if self._keys[number] in release.answers}
        if left_out := [names.labels[number] for number in sorted(named - compared)]:
            self.notes.append(
                f"Left out at p={p}, as the answer to no sample then or now: {listing(left_out)}."
            )

    def _risk_of(self, chance: float, network: BayesianNetwork, number: int) -> float:
        """What a chance per fault would add to a class's risk."""
        share_of_answers = self._evidence.clean_counts[number] / len(self._evidence.clean)
        return float(chance * network.total / share_of_answers)

    def _check_risk(
        self,
        gated: Gated,
        network: BayesianNetwork,
        risks: Estimate,
        number: int,
        before: Figure,
        allowance: float,
    ) -> None:
        harm = "ghosts" if self._evidence.has_class_sets else "misclassification"
        part = network.parts[0]
        name = f"{harm} of {self._evidence.classes.title(number)} at p={gated.p!r}"
        blame = partial(blame_class, part.evidence, number, part.probabilities)
        self._check_growth(name, risks, number, before, allowance, blame)

    def _check_sinks(self) -> None:
        """Limits are chances, not shares, so that removing other failures never makes a class a sink."""
        evidence = self._evidence
        rate = self._release.failure_rate
        chances = class_chances(evidence, self._alpha / evidence.looks)
        line = SinkLine().for_counts(evidence.clean_counts.astype(float))
        spare_share = _SINK_SHARE_PER_TOLERANCE * self._tolerance
        site_chances = self._site_chances()
        # Each row has a lower bound and an estimate.
        old_rate = np.array([rate.lower, rate.estimate])
        allowed = line[:, None] * old_rate
        for number, key in enumerate(self._keys):
            if before := self._release.sinks.get(key):
                grown = (1 + self._tolerance) * np.array([before.lower, before.estimate])
                allowed[number] = np.maximum(allowed[number], grown)
        limits = allowed + spare_share * old_rate + NEGLIGIBLE
        for number, (limit, without_doubt) in enumerate(limits.tolist()):
            name = f"{evidence.classes.title(number)} as a sink, chance per fault"
            blame = partial(blame_class, evidence, number, site_chances)
            self.checks[check_of(name, chances, number, "at most", limit)] = Finding(
                blame, without_doubt - limit
            )


class Format1Findings(Findings):
    """Format 1 counts sites equally, and has the risk of every class and the sinks of every site."""

    def _site_chances(self) -> Floats:
        sites = len(self._evidence.counts)
        return np.full(sites, 1 / sites)

    def _check_gated(self, gated: Gated, network: BayesianNetwork) -> None:
        risks = network.risk_curve("clean")(1.0)
        earlier = self._release.risks[repr(gated.p)]
        # A class that had almost no risk may gain a part of the typical class's.
        typical = float(np.median([figure.estimate for figure in earlier.values()]))
        for number in np.flatnonzero(self._evidence.clean_counts).tolist():
            before = earlier.get(self._keys[number], Figure(typical, typical, typical))
            allowance = self._tolerance * typical + self._risk_of(NEGLIGIBLE, network, number)
            if (1 + self._tolerance) * before.lower + allowance < _LEAST_FORMAT_1_LIMIT:
                self.problems.append(
                    f"The entry has format 1, which rounded the classes' risks at p={gated.p!r} away. "
                    "Update the baseline."
                )
                return
            self._check_risk(gated, network, risks, number, before, allowance)

    def _check_sinks(self) -> None:
        evidence = self._evidence
        alpha = self._alpha / evidence.looks
        sinks = SinkEvidence(evidence, SinkLine())
        limits = self._sink_limits(sinks.line) + _SINK_SHARE_PER_TOLERANCE * self._tolerance
        cells = sinks.checks(range(len(evidence.classes)), limits, NEGLIGIBLE, alpha)
        for check, cell in cells.items():
            self.checks[check] = Finding(partial(cell.blame, evidence))
        self.outlook = SinkOutlook(alpha, cells, sinks, limits)

    def _sink_limits(self, line: Floats) -> Floats:
        """The line, or the share that a class already had. A new site inherits the class's largest."""
        numbers = {key: number for number, key in enumerate(self._keys)}
        known = {}
        for site, shares in self._release.sink_shares.items():
            known[site] = line.copy()
            for key in shares.keys() & numbers.keys():
                known[site][numbers[key]] = max(line[numbers[key]], shares[key].upper)
        largest = np.max(list(known.values()), axis=0)
        return np.array([known.get(site, largest) for site in self._evidence.site_index])
