"""The gate that holds each class's risk in one campaign against its risk in another."""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real

import numpy as np

from ..errors import listing
from .classes import ClassChoice, check_of
from .comparison import check_comparable
from .evidence import Evidence
from .explanation import Blame, Judgement
from .gates import Exposure, blame_class, images_leave_open
from .intervals import Estimate
from .probability import Probability
from .verdict import Check, Verdict

GATE = "no less trustworthy"
# A class that fewer faults than this end in counts as if so many did. Two risks near zero have no ratio.
_LEAST_CHANCE = 1e-5


def judge_growth(
    evidences: Sequence[Evidence],
    alpha: float,
    tolerance: float,
    p: Probability,
    classes: ClassChoice,
    against: str,
) -> Judgement:
    """Of the campaigns before and after. Each check is on the ratio of a class's two risks."""
    if isinstance(tolerance, bool) or not isinstance(tolerance, Real) or not -1 < tolerance < math.inf:
        raise ValueError(f"tolerance must be a finite number above -1, not {tolerance!r}.")
    check_comparable(*evidences)
    # Campaigns with one seed draw related trials, so each is bounded by itself, with half the chance of a miss.
    old, new = (Exposure([p]).network([each], alpha / 2) for each in evidences)
    before = old.risk_curve(against)
    after = new.risk_curve(against)
    names = new.classes
    chosen = names.select(classes, new.present(against) | old.present(against))
    lost = [number for number in chosen.numbers if not new.present(against)[number]]
    gained = [number for number in chosen.numbers if not old.present(against)[number]]
    judged = [number for number in chosen.numbers if number not in lost + gained]
    problems = [f"The model no longer answers {names.title(number)} for any sample." for number in lost]
    notes = [f"Each figure is a class's risk after, over its risk before, at p={p!r} and against {against}."]
    if gained:
        notes.append(
            f"Left out, as the answer to no sample before: {listing(names.labels[n] for n in gained)}."
        )

    answers = np.maximum(evidences[0].clean_counts, 1) / len(evidences[0].clean)
    floor = _LEAST_CHANCE * old.total / answers

    def raised(risks: Estimate) -> Estimate:
        return Estimate(*(np.maximum(column, floor) for column in risks))

    def verdict_at(scale: float) -> Verdict:
        was = raised(before(scale))
        now = raised(after(scale))
        ratios = Estimate(now.estimate / was.estimate, now.lower / was.upper, now.upper / was.lower)
        checks = [
            check_of(names.title(number), ratios, number, "at most", 1 + tolerance) for number in judged
        ]
        facts = {"p": repr(p), "against": against}
        return Verdict(GATE, tuple(checks), (*chosen.problems, *problems), (*notes, *chosen.notes), facts)

    verdict = verdict_at(1.0)

    def number_of(check: Check) -> int:
        return judged[verdict.checks.index(check)]

    def blame(check: Check) -> Blame:
        part = new.parts[0]
        return replace(blame_class(part.evidence, number_of(check), part.probabilities), part=1)

    def doubts() -> list[float]:
        """How far each campaign's bounds are apart, on the scale on which the two add up."""
        open_ones = [number_of(check) for check in verdict.checks if check.status == "undecided"] or judged
        risks = [raised(curve(1.0)) for curve in (before, after)]
        return [float(np.log(each.upper / each.lower)[open_ones].max()) for each in risks]

    needs_samples = against == "labels" and images_leave_open(verdict, verdict_at(0.0))
    return Judgement(verdict, blame, needs_samples=needs_samples, remedy="raise the tolerance", doubts=doubts)
