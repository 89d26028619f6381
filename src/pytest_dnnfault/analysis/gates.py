"""The gates on fault campaigns. Each turns evidence into a verdict."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from ..errors import check_probability
from .classes import ClassChoice, ClassRef, Threshold, check_of
from .evidence import Evidence
from .explanation import Blame, Judgement
from .intervals import Estimate, Floats
from .network import Network, Part
from .probability import Probability, scaled, site_probabilities
from .sinks import SinkEvidence, SinkLine
from .verdict import Check, Verdict


def judge_trustworthy(
    evidence: Evidence, alpha: float, minimum: Threshold, p: Probability, classes: ClassChoice, against: str
) -> Judgement:
    network = network_for(evidence, p, alpha)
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
    network, names = network_for(evidence, p, alpha), evidence.classes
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
        return Blame(
            hit & (evidence.truth(against)[failures.sample] == source), network.parts[0].probabilities
        )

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
    sinks, names = SinkEvidence(evidence, line), evidence.classes
    # A class can be a sink without any sample of its own, so none is left out for that unless asked.
    has_samples = np.bincount(evidence.clean, minlength=len(names)) > 0
    selection = names.select(classes, has_samples | (not (isinstance(classes, str) and classes == "present")))
    limits, negligible = (
        np.tile(sinks.line, (len(evidence.counts), 1)),
        check_probability("negligible", negligible),
    )
    checks, blame = sink_checks(evidence, sinks, alpha, selection.numbers, limits, negligible)
    return Judgement(Verdict("no sinks", checks, selection.problems, selection.notes), blame)


def sink_checks(
    evidence: Evidence,
    sinks: SinkEvidence,
    alpha: float,
    classes: Iterable[int],
    limits: Floats,
    negligible: float,
) -> tuple[tuple[Check, ...], Callable[[Check], Blame]]:
    """Each class's check at its worst site. A site passes on its share or on its chance, whichever clears."""
    alpha /= evidence.looks
    # Passing needs every cell to pass, so only the bound that declares a sink is corrected for their number.
    shares = sinks.shares(alpha, corrected=False)._replace(lower=sinks.shares(alpha, corrected=True).lower)
    chances = sinks.probabilities(alpha)
    is_sink = (shares.lower > limits) & (chances.lower > negligible)
    worst = np.argmax(3 * is_sink + np.where(chances.upper <= negligible, -2, shares.upper - limits), axis=0)
    checks, cells = [], {}
    for number in classes:
        cell = int(worst[number]), number
        place = f"{evidence.classes.title(number)} at {evidence.site_index[cell[0]]!r}"
        options = [check_of(f"{place}, chance per fault", chances, cell, "at most", negligible)]
        if not np.isnan(shares.estimate[cell]):
            options.insert(0, check_of(f"{place}, share of failures", shares, cell, "at most", limits[cell]))
        checks.append(min(options, key=_effort))
        cells[checks[-1].name] = cell

    def blame(check: Check) -> Blame:
        site, number = cells[check.name]
        return Blame((evidence.failures.answer == number) & (evidence.failures.site == site), None)

    return tuple(checks), blame


def _effort(check: Check) -> tuple[int, float]:
    """Orders checks by how near they are to passing."""
    status = check.status
    return ("passed", "undecided", "failed").index(
        status
    ), check.growth_needed if status == "undecided" else 0


def network_for(evidence: Evidence, p: Probability, alpha: float) -> Network:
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
        now.status == clean.status == "undecided"
        and clean.upper - clean.lower > 0.9 * (now.upper - now.lower)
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
