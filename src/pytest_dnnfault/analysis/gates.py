"""The gates on fault campaigns. Each turns evidence into a verdict."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..errors import check_probability
from .classes import ClassChoice, ClassRef, Threshold, check_of
from .evidence import Evidence
from .explanation import Blame, Judgement
from .intervals import Estimate
from .network import Network, Part
from .probability import Probability, scaled, site_probabilities
from .sinks import SinkEvidence, SinkLine
from .verdict import Check, Verdict


def judge_trustworthy(
    evidence: Evidence, alpha: float, minimum: Threshold, p: Probability, classes: ClassChoice, against: str
) -> Judgement:
    network = _network(evidence, p, alpha)
    curve, present, names = network.trust_curve(against), network.present(against), evidence.classes

    def judge(values: Estimate) -> Verdict:
        return names.judge("trustworthy", values, "at least", minimum, classes, present)

    def worst_case() -> Estimate:
        """Every fault takes a right answer from the class, or gives it a wrong one."""
        truth, clean = evidence.truth(against), evidence.clean
        right = np.bincount(clean[clean == truth], minlength=len(names)) * (1 - network.total)
        wrong = np.bincount(clean[clean != truth], minlength=len(names)) + network.total * len(clean)
        return Estimate(*[right / (right + wrong)] * 3)

    def blame(check: Check) -> Blame:
        number = next(n for n in range(len(names)) if names.title(n) == check.name)
        return Blame(evidence.failures.answer == number, network.parts[0].probabilities)

    return _over_p(network, p, against, curve, judge, worst_case, blame)


def judge_confusion(
    evidence: Evidence,
    alpha: float,
    actual: ClassRef,
    predicted: ClassRef | None,
    maximum: float,
    p: Probability,
    against: str,
) -> Judgement:
    network, names = _network(evidence, p, alpha), evidence.classes
    source, target = names.number(actual), None if predicted is None else names.number(predicted)
    curve, limit = network.confusion_curve(actual, predicted, against), check_probability("maximum", maximum)
    title = f"{names.title(source)} taken for {'another' if target is None else names.title(target)}"
    present = network.present(against)[source]

    def judge(values: Estimate) -> Verdict:
        if not present:
            return Verdict("confusion", (), (f"No samples of {names.title(source)}.",))
        return Verdict("confusion", (check_of(title, values, 0, "at most", limit),))

    def blame(check: Check) -> Blame:
        failures = evidence.failures
        hit = failures.answer != source if target is None else failures.answer == target
        return Blame(hit & (evidence.truth(against)[failures.sample] == source), network.parts[0].probabilities)

    def worst_case() -> Estimate:
        return Estimate(*(column + network.total for column in curve(0.0)))

    return _over_p(network, p, against, curve, judge, worst_case, blame)


def judge_failure_rate(evidence: Evidence, alpha: float, maximum: float) -> Judgement:
    rate = evidence.failure_estimate(False, alpha / evidence.looks)
    check = check_of("all sites", rate, 0, "at most", check_probability("maximum", maximum))
    everything = Blame(np.ones(len(evidence.failures.row), bool), np.ones(len(evidence.counts)))
    return Judgement(Verdict("failure rate", (check,)), lambda _: everything)


def judge_sinks(
    evidence: Evidence, alpha: float, classes: ClassChoice, line: SinkLine, negligible: float
) -> Judgement:
    """A cell of site and class passes on its share or on its probability, whichever clears."""
    check_probability("negligible", negligible)
    sinks, names, alpha = SinkEvidence(evidence, line), evidence.classes, alpha / evidence.looks
    # Passing needs every cell to pass, so only the bound that declares a sink is corrected for their number.
    shares = sinks.shares(alpha, corrected=False)._replace(lower=sinks.shares(alpha, corrected=True).lower)
    chances = sinks.probabilities(alpha)
    rare = chances.upper <= negligible
    # A class can be a sink without any sample of its own, so none is left out for that unless asked.
    has_samples = np.bincount(evidence.clean, minlength=len(names)) > 0
    asked = isinstance(classes, str) and classes == "present"
    selection = names.select(classes, has_samples | (not asked))
    checks, cells = [], {}
    for number in selection.numbers:
        limit = sinks.line[number]
        low, high = shares.lower[:, number], shares.upper[:, number]
        sink = (low > limit) & (chances.lower[:, number] > negligible)
        open_cells = ~rare[:, number] & (high > limit)
        site = int(np.argmax(2 * sink + open_cells + np.where(rare[:, number], 0, high) / 2))
        place = f"{names.title(number)} at {evidence.site_index[site]!r}"
        by_share = check_of(f"{place}, share of failures", shares, (site, number), "at most", limit)
        by_chance = check_of(f"{place}, chance per fault", chances, (site, number), "at most", negligible)
        ranks = {"passed": 0, "undecided": 1, "failed": 2}
        if np.isnan(by_share.estimate):
            checks.append(by_chance)
        else:
            checks.append(min(by_share, by_chance, key=lambda c: (ranks[c.status], _effort(c))))
        cells[checks[-1].name] = site, number

    def blame(check: Check) -> Blame:
        site, number = cells[check.name]
        return Blame((evidence.failures.answer == number) & (evidence.failures.site == site), None)

    return Judgement(Verdict("no sinks", tuple(checks), selection.problems, selection.notes), blame)


def _effort(check: Check) -> float:
    return check.growth_needed if check.status == "undecided" else 0.0


def _network(evidence: Evidence, p: Probability, alpha: float) -> Network:
    probabilities = site_probabilities(p, evidence.setting)
    if not probabilities.any():
        raise ValueError("p is 0, so the gate would judge no fault at all.")
    return Network([Part(evidence, probabilities)], alpha, looks=evidence.looks)


def _over_p(
    network: Network,
    p: Probability,
    against: str,
    curve: Callable[[float], Estimate],
    judge: Callable[[Estimate], Verdict],
    worst_case: Callable[[], Estimate],
    blame: Callable[[Check], Blame],
) -> Judgement:
    """A gate's verdict at `p`, with what it would say at other fault probabilities."""
    verdict = judge(curve(1.0))
    # When the images alone leave the gate open, and faults add little doubt, more trials cannot help.
    alone = judge(curve(0.0)).checks
    needs_samples = against == "labels" and any(
        now.status == clean.status == "undecided" and clean.upper - clean.lower > 0.9 * (now.upper - now.lower)
        for now, clean in zip(verdict.checks, alone, strict=True)
    )

    def details(verdict: Verdict) -> Verdict:
        largest = _largest_scale(lambda scale: judge(curve(scale)).passed, 1 / network.total)
        facts = {"p": repr(p), "against": against, "total_probability": network.total}
        facts["largest_p"] = scaled(p, largest) if largest else None
        reach = f"passes up to p={facts['largest_p']}" if largest else "passes at no p"
        notes = [f"An inference meets a fault with probability {network.total:.3g}; the gate {reach}."]
        facts["vacuous"] = verdict.passed and judge(worst_case()).passed
        if facts["vacuous"]:
            notes.append("p is so small that no outcome of the faults could have failed this gate.")
        return replace(verdict, notes=(*verdict.notes, *notes), facts={**verdict.facts, **facts})

    return Judgement(verdict, blame, details, needs_samples)


def _largest_scale(passes: Callable[[float], bool], most: float) -> float:
    """Bisect on a logarithmic scale; 0 when nothing passes."""
    low, high = (1.0, most) if passes(1.0) else (1e-15, 1.0)
    if passes(high) or not passes(low):
        return high if passes(high) else 0.0
    while high > 1.002 * low:
        middle = float(np.sqrt(low * high))
        low, high = (middle, high) if passes(middle) else (low, middle)
    return low
