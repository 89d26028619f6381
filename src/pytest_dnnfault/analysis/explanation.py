"""Adds to a verdict what a person needs to act on it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from .evidence import Evidence
from .intervals import Floats
from .verdict import Check, Verdict

_SITES_SHOWN = 3


@dataclass(frozen=True)
class Blame:
    """Which of the evidence's failures count against a check, and how likely each site is."""

    failures: NDArray[np.bool_]
    site_probabilities: Floats | None


@dataclass(frozen=True)
class Judgement:
    """A bare verdict. The rest is worked out only for the look that ends the gate."""

    verdict: Verdict
    blame: Callable[[Check], Blame]
    details: Callable[[Verdict], Verdict] = lambda verdict: verdict
    needs_samples: bool = False


def explained(judgement: Judgement, evidence: Evidence) -> Verdict:
    verdict, setting = judgement.details(judgement.verdict), evidence.setting
    trials = int(evidence.counts.max())
    facts = {"seed": setting.seed, "trials": len(evidence.trials), "coverage": setting.coverage}
    notes = []
    if verdict.status == "undecided":
        count, unit = (
            (len(evidence.clean), "samples") if judgement.needs_samples else (trials, "trials per site")
        )
        notes.append(_needed_note(verdict, count, unit))
    if verdict.checks and (worst := verdict.worst_first()[0]).status != "passed":
        notes += _blame_notes(evidence, judgement.blame(worst))
    notes.append(
        f"{len(evidence.trials):,} {setting.sampling} trials, seed {setting.seed}, at {len(setting.sites)} "
        f"sites with {setting.coverage:.1%} of the bits in the model's {setting.target}; {accuracy_note(evidence)}."
    )
    return replace(verdict, notes=(*verdict.notes, *notes), facts={**verdict.facts, **facts})


def accuracy_note(evidence: Evidence) -> str:
    if evidence.labels is None:
        return "clean accuracy unknown, without labels"
    return f"clean accuracy {np.mean(evidence.clean == evidence.labels):.1%}"


def with_samples_needed(verdict: Verdict, samples: int) -> Verdict:
    """For gates that only more labelled samples can decide."""
    if verdict.status != "undecided":
        return verdict
    return replace(verdict, notes=(*verdict.notes, _needed_note(verdict, samples, "samples")))


def _needed_note(verdict: Verdict, count: int, unit: str) -> str:
    """How much evidence an undecided verdict would need, where it had `count` of `unit`."""
    growth = max(check.growth_needed for check in verdict.checks if check.status == "undecided")
    if not math.isfinite(growth):
        return f"The estimate equals the threshold, so no number of {unit} is likely to decide it."
    needed = float(f"{count * max(growth, 1) * 1.1:.2g}")
    return f"Deciding it would take about {needed:,.0f} {unit}; it had {count:,}."


def _blame_notes(evidence: Evidence, blame: Blame) -> list[str]:
    failures = evidence.failures[blame.failures]
    harm = np.bincount(failures.site, failures.weight, len(evidence.counts)).astype(float)
    if blame.site_probabilities is not None:
        harm *= blame.site_probabilities
    if not harm.any():
        return []
    ranked = [site for site in np.argsort(-harm, kind="stable")[:_SITES_SHOWN] if harm[site]]
    shares = ", ".join(f"{evidence.site_index[site]} ({harm[site] / harm.sum():.0%})" for site in ranked)
    example = int(np.argmax(failures.site == ranked[0]))
    clean, answer = (evidence.classes.title(int(c[example])) for c in (failures.clean, failures.answer))
    return [
        f"Most harmful sites: {shares}.",
        f"To reproduce: {evidence.faults_of(int(failures.row[example]))} turns sample "
        f"{failures.sample[example]} from {clean} into {answer}.",
    ]
