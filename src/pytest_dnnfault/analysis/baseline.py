"""A release's results as plain data, and the gate that holds a new model against them.

A check passes when the new upper bound is within the tolerance of the old lower bound, so that
neither campaign's sampling error can hide a regression.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .classes import check_of
from .evidence import Evidence
from .explanation import Blame, Judgement
from .gates import network_for, sink_checks
from .intervals import Estimate, Floats
from .probability import Probability
from .sinks import SinkEvidence, SinkLine
from .verdict import Check, Verdict

Entry = dict[str, Any]
# Changes below this chance per fault are never regressions. Ruling them out would take endless trials.
_NEGLIGIBLE = 1e-4
# A class with fewer samples than this can vanish from the answers by ordinary retraining.
_ESTABLISHED = 10
_SINK_SHARE_PER_TOLERANCE = 0.2


def conditions_of(evidence: Evidence, ps: Sequence[Probability]) -> dict[str, Any]:
    """What must be equal for two campaigns to be comparable."""
    setting = evidence.setting
    return {
        "p": sorted({repr(p) for p in ps}),
        "data": evidence.provenance["data"],
        "classes": len(evidence.classes),
        **evidence.provenance["selection"],
        **{
            name: getattr(setting, name)
            for name in ("target", "fault", "bits_per_fault", "faults_per_trial", "nonfinite")
        },
    }


def entry_of(evidence: Evidence, ps: Sequence[Probability]) -> Entry:
    alpha, labels = evidence.alpha(None), [str(label) for label in evidence.classes.labels]
    sinks = SinkEvidence(evidence, SinkLine())
    shares, risks = sinks.shares(alpha, corrected=False), {repr(p): _risks(evidence, p, alpha, 1) for p in ps}
    return {
        "conditions": conditions_of(evidence, ps),
        "weights": evidence.provenance["weights"],
        "seed": evidence.setting.seed,
        "trials": len(evidence.trials),
        "answers": {labels[n]: int(count) for n, count in enumerate(np.bincount(evidence.clean)) if count},
        "failure_rate": _stored(evidence.failure_estimate(False, alpha), 0),
        "misclassification": {
            p: {labels[n]: _stored(risk, n) for n in np.flatnonzero(~np.isnan(risk.estimate))}
            for p, risk in risks.items()
        },
        "sink_shares": {
            site: {labels[n]: _stored(shares, (row, n)) for n in np.flatnonzero(large)}
            for row, site in enumerate(evidence.site_index)
            # A share that rests on a few failures says nothing, and must not excuse a later sink.
            for large in [shares.lower[row] > sinks.line / 2]
        },
    }


def _stored(values: Estimate, at: Any) -> dict[str, float]:
    return {name: float(f"{column[at]:.4g}") for name, column in values._asdict().items()}


def _risks(evidence: Evidence, p: Probability, alpha: float, looks: int) -> Estimate:
    """One minus trustworthiness."""
    trust = network_for(evidence, p, alpha * evidence.looks / looks).trust_curve("clean")(1.0)
    return Estimate(1 - trust.estimate, 1 - trust.upper, 1 - trust.lower)


def judge_baseline(
    evidence: Evidence, alpha: float, entry: Entry, ps: Sequence[Probability], tolerance: float
) -> Judgement:
    now, then = conditions_of(evidence, ps), entry["conditions"]
    everything = Blame(np.ones(len(evidence.failures.row), bool), None)
    if differences := [
        f"{key} was {then.get(key)} and is {now[key]}" for key in now if then.get(key) != now[key]
    ]:
        problem = f"The baseline cannot be compared with this campaign: {'; '.join(differences)}."
        return Judgement(Verdict("baseline", (), (problem,)), lambda _: everything)

    rate, limit = evidence.failure_estimate(False, alpha / evidence.looks), entry["failure_rate"]["lower"]
    checks = [check_of("failure rate", rate, 0, "at most", (1 + tolerance) * limit + _NEGLIGIBLE)]
    blames: dict[str, Blame | int] = {checks[0].name: everything}
    problems = []
    for p in ps:
        risk, earlier = _risks(evidence, p, alpha, evidence.looks), entry["misclassification"][repr(p)]
        network = network_for(evidence, p, alpha)
        shares = np.bincount(evidence.clean, minlength=len(evidence.classes)) / len(evidence.clean)
        # A class that had almost no risk may gain a part of the typical class's.
        typical = float(np.median([each["estimate"] for each in earlier.values()]))
        for number, label in enumerate(map(str, evidence.classes.labels)):
            if shares[number]:
                before = earlier[label]["lower"] if label in earlier else typical
                limit = (
                    (1 + tolerance) * before
                    + tolerance * typical
                    + _NEGLIGIBLE * network.total / shares[number]
                )
                name = f"misclassification of {evidence.classes.title(number)} at p={p!r}"
                checks.append(check_of(name, risk, number, "at most", limit))
                blames[name] = number
            elif entry["answers"].get(label, 0) >= _ESTABLISHED:
                problems.append(
                    f"The model no longer answers {evidence.classes.title(number)} for any sample."
                )

    sinks = SinkEvidence(evidence, SinkLine())
    limits = _sink_limits(evidence, entry, sinks.line) + _SINK_SHARE_PER_TOLERANCE * tolerance
    new_sinks, sink_blame = sink_checks(
        evidence, sinks, alpha, range(len(evidence.classes)), limits, _NEGLIGIBLE
    )

    def blame(check: Check) -> Blame:
        found = blames.get(check.name)
        if found is None or isinstance(found, Blame):
            return found or sink_blame(check)
        return Blame(evidence.failures.answer == found, None)

    note = f"The baseline had a failure rate of {entry['failure_rate']['estimate']:.3g}; the tolerance is {tolerance:.0%}."
    return Judgement(Verdict("baseline", (*checks, *new_sinks), tuple(problems), (note,)), blame)


def _sink_limits(evidence: Evidence, entry: Entry, line: Floats) -> Floats:
    """The line, or the share that a class already had. A new site inherits the class's largest."""
    limits, known = np.tile(line, (len(evidence.counts), 1)), entry["sink_shares"]
    numbers = {str(label): number for number, label in enumerate(evidence.classes.labels)}
    for row, site in enumerate(evidence.site_index):
        for shares in [known[site]] if site in known else known.values():
            for label in shares.keys() & numbers.keys():
                limits[row, numbers[label]] = max(limits[row, numbers[label]], shares[label]["upper"])
    return limits


def judge_own_precision(
    evidence: Evidence, alpha: float, ps: Sequence[Probability], tolerance: float
) -> Judgement:
    """A baseline is precise enough once it passes against itself with tolerance to spare for the next run."""
    judgement = judge_baseline(evidence, alpha, entry_of(evidence, ps), ps, 0.7 * tolerance)
    return Judgement(Verdict("baseline precision", judgement.verdict.checks), judgement.blame)
