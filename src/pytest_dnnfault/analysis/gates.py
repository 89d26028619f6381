"""The gates on fault campaigns. Each turns evidence into a verdict.

A gate looks at growing evidence up to `evidence.looks` times, so each look gets that share of `alpha`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from ..columns import Floats
from ..errors import check_probability
from .changes import Changed
from .classes import ClassChoice, Threshold, check_of
from .confusions import Confusion, confused, confusion_title
from .evidence import Evidence
from .explanation import Blame, Judgement, doubt_of, most_to_blame
from .gated import Gated
from .intervals import Estimate, ratio
from .network import BayesianNetwork, Curve
from .outlook import Outlook
from .probability import Probability, part_at, scaled
from .sinks import Cell, SinkEvidence, SinkLine
from .verdict import Check, Verdict

# The search for the largest p goes down to this chance of a fault, far below any hardware's.
_LEAST_TOTAL = 1e-100
# The largest p is shown with three digits.
_SCALE_RESOLUTION = 1.002
# When this much of an interval is there without faults, more trials cannot narrow it.
_MOSTLY_IMAGES = 0.9
# With this many failures, a site's shares are known well enough to foresee their checks.
_ENOUGH_FOR_SHARES = 30
# A site may well be due this many more failures than it has shown.
_UNSEEN_FAILURES = 3
# A share that is above its limit at this chance of error may well prove to be a sink.
_SUSPECT_ALPHA = 0.1


@dataclass(frozen=True)
class Exposure:
    """How likely each campaign's faults are, and how common each sample is."""

    ps: Sequence[Probability]
    image_weights: ArrayLike | None = None

    def network(self, evidences: Sequence[Evidence], alpha: float) -> BayesianNetwork:
        """The network whose bounds allow for all of a gate's looks."""
        parts = list(map(part_at, self.ps, evidences))
        if not any(part.probabilities.any() for part in parts):
            raise ValueError("p is 0, so the gate would judge no fault at all.")
        return BayesianNetwork(parts, alpha, self.image_weights, max(each.looks for each in evidences))

    def times(self, factor: float) -> str:
        """As a user would write it."""
        return " with ".join(scaled(p, factor) for p in self.ps)


def judge_trustworthy(
    evidences: Sequence[Evidence],
    alpha: float,
    minimum: Threshold,
    exposure: Exposure,
    classes: ClassChoice,
    against: str,
) -> Judgement:
    """The gate of `assert_trustworthy`."""
    network = exposure.network(evidences, alpha)
    evidence = evidences[0]
    names = evidence.classes
    present = network.present(against)

    def judge(risks: Estimate) -> Verdict:
        trust = risks.complement()

        def check(title: str, number: int, limit: float) -> Check:
            on_risk = check_of(title, risks, number, "at most", 1 - limit)
            return replace(check_of(title, trust, number, "at least", limit), risk=on_risk)

        return names.judge("trustworthy", check, minimum, classes, present)

    def blame(check: Check) -> Blame:
        number = next(n for n in range(len(names)) if names.title(n) == check.name)
        return _most_to_blame(network, lambda own: own.changes.gains.of_class(number))

    # At worst, every fault takes a right answer from the class, or gives it a wrong one.
    held = evidence.held
    priors = network.prior[held.row]
    is_right = evidence.held_rightly(against)
    right = np.bincount(held.number, priors * is_right, len(names)) * max(1 - network.highest, 0)
    wrong = np.bincount(held.number, priors * ~is_right, len(names)) + network.total
    worst_case = Estimate(*[ratio(wrong, right)] * 3)
    gate = _GateAtP(network, exposure, against, network.risk_curve(against), judge, worst_case)
    return gate.judgement(blame)


def gated_classes(
    evidence: Evidence, minimum: Threshold, p: Probability, classes: ClassChoice, against: str
) -> Gated:
    """What `judge_trustworthy` holds to a threshold."""
    if classes is None and isinstance(minimum, Mapping):
        classes = list(minimum)
    present = np.bincount(evidence.members(against).number, minlength=len(evidence.classes)) > 0
    return Gated(p, frozenset(evidence.classes.select(classes, present).numbers))


def judge_confusion(
    evidences: Sequence[Evidence],
    alpha: float,
    confusion: Confusion,
    maximum: float,
    exposure: Exposure,
    against: str,
) -> Judgement:
    """The gate of `assert_confusion`."""
    network = exposure.network(evidences, alpha)
    evidence = evidences[0]
    names = evidence.classes
    limit = check_probability("maximum", maximum)
    source = confusion[0]
    title = confusion_title(evidence, confusion)
    if not network.present(against)[source]:
        return Judgement(Verdict("confusion", (), (f"No samples of {names.title(source)}.",)))

    def judge(values: Estimate) -> Verdict:
        return Verdict("confusion", (check_of(title, values, 0, "at most", limit),))

    curve = network.confusion_curve(*confusion, against)
    worst_case = Estimate(*(column + network.highest for column in curve(0.0)))
    gate = _GateAtP(network, exposure, against, curve, judge, worst_case)
    return gate.judgement(lambda _: blame_confusion(network, confusion, against))


def blame_confusion(network: BayesianNetwork, confusion: Confusion, against: str) -> Blame:
    """The failures that give this answer to a sample of this class."""
    return _most_to_blame(network, lambda own: confused(own, confusion, against).failures)


def _blames(network: BayesianNetwork, failures: Callable[[Evidence], Changed]) -> list[Blame]:
    parts = enumerate(network.parts)
    return [
        Blame(part.evidence, failures(part.evidence), part.probabilities, number) for number, part in parts
    ]


def _most_to_blame(network: BayesianNetwork, failures: Callable[[Evidence], Changed]) -> Blame:
    return most_to_blame(_blames(network, failures))


def judge_failure_rate(evidence: Evidence, alpha: float, maximum: float) -> Judgement:
    """The gate of `Campaign.assert_failure_rate`."""
    chances = evidence.setting.bit_shares
    rate = evidence.failure_chance(chances, alpha / evidence.looks)
    check = check_of("all sites", rate, 0, "at most", check_probability("maximum", maximum))
    return Judgement(Verdict("failure rate", (check,)), lambda _: blame_all(evidence, chances))


def judge_sinks(
    evidence: Evidence, alpha: float, classes: ClassChoice, line: SinkLine, negligible: float
) -> Judgement:
    """The gate of `Campaign.assert_no_sinks`."""
    names = evidence.classes
    # A class can be a sink without any sample of its own, so none is left out for that unless asked.
    eligible = evidence.clean_counts > 0 if names.means_present(classes) else np.ones(len(names), bool)
    selection = names.select(classes, eligible)
    sinks = SinkEvidence(evidence, line)
    negligible = check_probability("negligible", negligible)
    cells = sinks.checks(selection.numbers, sinks.line, negligible, alpha / evidence.looks)
    problems = selection.problems
    if evidence.has_class_sets and cells and (sinks.line[selection.numbers] >= 1).all():
        problems += (
            f"The clean answers hold only {names.title(selection.numbers[0])}, so no share of the failures could "
            "make it a sink. Bound its ghosts with assert_trustworthy.",
        )
    verdict = Verdict("no sinks", tuple(cells), problems, selection.notes)
    outlook = SinkOutlook(alpha / evidence.looks, cells, sinks, sinks.line)

    def with_remedies(verdict: Verdict) -> Verdict:
        failed = [cells[check] for check in verdict.worst_first() if check.status == "failed"]
        return replace(verdict, notes=(*verdict.notes, *sinks.remedy_notes(failed)))

    return Judgement(verdict, lambda check: cells[check].blame(evidence), with_remedies, outlook=outlook)


@dataclass(frozen=True)
class SinkOutlook(Outlook):
    """A site with few failures is held to a negligible chance for now, but may come to pass on its shares."""

    cells: Mapping[Check, Cell]
    sinks: SinkEvidence
    # By class, or by site and class.
    limits: Floats

    def is_hopeless(self, verdict: Verdict, growth: float) -> bool:
        """A class's check shows its most doubtful site, which can hide a likely sink at another."""
        if not super().is_hopeless(verdict, growth):
            return False
        suspects = self.sinks.above(self.limits, _SUSPECT_ALPHA)
        return not suspects["class"].isin([cell.answer for cell in self.cells.values()]).any()

    def may_pass(self, check: Check, growth: float) -> bool:
        if super().may_pass(check, growth):
            return True
        if check not in self.cells:
            return False
        cell = self.cells[check]
        seen = self.sinks.failure_counts[cell.site]
        limit = np.max(self.limits[..., cell.answer])
        # A class that takes none of n failures has a share below -log(alpha / 2) / n.
        clears = (seen + _UNSEEN_FAILURES) * growth * limit >= -math.log(self.alpha / 2)
        return bool(seen < _ENOUGH_FOR_SHARES and clears)


def blame_all(evidence: Evidence, chances: Floats) -> Blame:
    """Every failure counts."""
    return Blame(evidence, evidence.failures, chances)


def blame_class(evidence: Evidence, number: int, chances: Floats) -> Blame:
    """The failures that gain this class."""
    return Blame(evidence, evidence.changes.gains.of_class(number), chances)


def images_leave_open(verdict: Verdict, without_faults: Verdict) -> bool:
    """Whether the images alone leave a gate undecided, while faults add little doubt."""
    return any(
        now.status == clean.status == "undecided"
        and clean.upper - clean.lower > _MOSTLY_IMAGES * (now.upper - now.lower)
        for now, clean in zip(verdict.checks, without_faults.checks, strict=True)
    )


@dataclass(frozen=True)
class _GateAtP:
    """A gate on the network. `judge` holds values of `curve` against the thresholds.

    `worst_case` is the value if every fault did the most harm that it could.
    """

    network: BayesianNetwork
    exposure: Exposure
    against: str
    curve: Curve
    judge: Callable[[Estimate], Verdict]
    worst_case: Estimate

    def judgement(self, blame: Callable[[Check], Blame]) -> Judgement:
        verdict = self.judge(self.curve(1.0))
        needs_samples = self.against == "labels" and images_leave_open(verdict, self.judge(self.curve(0.0)))
        return Judgement(verdict, blame, self._with_other_ps, needs_samples, doubts=self._doubts)

    def _doubts(self) -> list[float]:
        return list(map(doubt_of, _blames(self.network, lambda own: own.failures)))

    def _with_other_ps(self, verdict: Verdict) -> Verdict:
        """The verdict, with what the gate would say at other fault probabilities."""
        total = self.network.total
        scale = self._largest_scale()
        largest = self.exposure.times(scale) if scale else None
        reach = f"passes up to p={largest}" if largest else "passes at no p"
        notes = [f"An inference meets a fault with probability {total:.3g}; the gate {reach}."]
        vacuous = verdict.passed and self.judge(self.worst_case).passed
        if vacuous:
            notes.append("p is so small that no outcome of the faults could have failed this gate.")
        facts = {
            "p": " with ".join(map(repr, self.exposure.ps)),
            "against": self.against,
            "total_probability": total,
            "largest_p": largest,
            "vacuous": vacuous,
        }
        return replace(verdict, notes=(*verdict.notes, *notes), facts={**verdict.facts, **facts})

    def _largest_scale(self) -> float:
        """The largest factor on `p` that passes, or 0. It bisects on a logarithmic scale."""
        low = 1.0
        high = 1 / self.network.highest
        if not self._passes(1.0):
            low = min(_LEAST_TOTAL / self.network.total, 1.0)
            high = 1.0
        if self._passes(high):
            return high
        if not self._passes(low):
            return 0.0
        while high > _SCALE_RESOLUTION * low:
            middle = math.sqrt(low) * math.sqrt(high)
            if self._passes(middle):
                low = middle
            else:
                high = middle
        return low

    def _passes(self, scale: float) -> bool:
        return self.judge(self.curve(scale)).passed
