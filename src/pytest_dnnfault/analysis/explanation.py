"""Adds to a verdict what a person needs to act on it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..columns import Floats
from ..errors import listing
from .changes import Changed
from .classes import MANY_CLASSES
from .evidence import Evidence
from .examples import Describer, accounts_of, example_among
from .intervals import share
from .outlook import Outlook
from .verdict import Check, Verdict

_SITES_SHOWN = 3
# A site with less of the worst one's harm is not worth a mention.
_VISIBLE_SHARE = 0.02
# Nor is one whose share could be almost anything.
_WIDEST_TELLING = 0.9
# An estimate moves as trials are added, so ask for a little more than would just suffice.
_ROOM_TO_SPARE = 1.1
# Stages run whole or not at all, so a budget can leave up to half of itself unused.
_BUDGET_PER_TRIAL = 2


@dataclass(frozen=True)
class Blame:
    """Some evidence's failures that count against a check, and how likely a fault is at each site.

    `part` is the position of its campaign among those of the gate.
    """

    evidence: Evidence
    failures: Changed
    chances: Floats
    part: int = 0

    @property
    def harms(self) -> Floats:
        """What each of the failures adds to the risk."""
        return np.asarray(self.failures.weight * self.chances[self.failures.site])


def most_to_blame(blames: Sequence[Blame]) -> Blame:
    return max(blames, key=lambda blame: blame.harms.sum())


def doubt_of(blame: Blame) -> float:
    """About the standard error of its risk, with one failure that was not seen."""
    cap = (blame.evidence.caps * blame.chances).max()
    return float(cap * (1 + np.sqrt(np.square(blame.harms / cap).sum()))) if cap else 0.0


@dataclass(frozen=True)
class Judgement:
    """A bare verdict. The rest is worked out only for the look that ends the gate.

    Attributes:
        verdict: The checks and problems.
        blame: Finds the failures behind a check. A verdict without checks needs none.
        details: Adds the notes and facts that are particular to the gate.
        needs_samples: More trials cannot decide the gate, but more labelled samples could.
        outlook: Foresees what more trials would do, where the usual forecast does not fit the checks.
        remedy: What would decide the gate, other than more trials.
        doubts: For a gate on several campaigns, how much doubt each leaves.
    """

    verdict: Verdict
    blame: Callable[[Check], Blame] | None = None
    details: Callable[[Verdict], Verdict] = lambda verdict: verdict
    needs_samples: bool = False
    outlook: Outlook | None = None
    remedy: str = "move the threshold further from the estimate"
    doubts: Callable[[], Sequence[float]] = lambda: [1.0]

    def stopped(self, reason: str, *, unfinished: bool = False) -> "Judgement":
        """The judgement of a gate that ends with trials left in its budget."""
        notes = (*self.verdict.notes, reason)
        return replace(self, verdict=replace(self.verdict, notes=notes, unfinished=unfinished))

    def outlook_at(self, alpha: float) -> Outlook:
        """The forecast, where `alpha` is one look's chance of error."""
        return self.outlook or Outlook(alpha)

    def growth_needed(self, alpha: float) -> float:
        """How many times the trials would decide an undecided gate, if the estimates held."""
        undecided = [check for check in self.verdict.checks if check.status == "undecided"]
        return max(map(self.outlook_at(alpha).growth_needed, undecided))


def explained(
    judgement: Judgement, evidences: Sequence[Evidence], alpha: float, describers: Sequence[Describer | None]
) -> Verdict:
    """The verdict, with what would decide it, what is to blame, and what each campaign covers."""
    verdict = _with_closest_checks(judgement.details(judgement.verdict))
    among_others = len({evidence.setting.target for evidence in evidences}) > 1
    notes = []
    if verdict.status == "undecided" and judgement.needs_samples:
        notes.append(_needed_note(judgement.growth_needed(alpha), len(evidences[0].clean), "samples"))
    elif verdict.status == "undecided" and all(math.isnan(check.estimate) for check in verdict.checks):
        notes.append("No fault was of the kind that it counts, so it has no estimate. Strike more bits.")
    elif verdict.status == "undecided":
        most_doubted = evidences[int(np.argmax(judgement.doubts()))]
        notes += _trials_notes(judgement, most_doubted, alpha, among_others)
    if judgement.blame is not None and verdict.checks:
        worst = verdict.worst_first()[0]
        if worst.status != "passed":
            blame = judgement.blame(worst)
            notes += _blame_notes(blame, alpha, describers[blame.part], among_others)
    for evidence in evidences:
        notes += _coverage_notes(evidence)
    facts = {
        "seed": evidences[0].setting.seed,
        "trials": sum(len(evidence.trials) for evidence in evidences),
        "coverage": min(evidence.setting.coverage for evidence in evidences),
    }
    return replace(verdict, notes=(*verdict.notes, *notes), facts={**verdict.facts, **facts})


def _coverage_notes(evidence: Evidence) -> list[str]:
    setting = evidence.setting
    notes = [
        f"{len(evidence.trials):,} {setting.sampling} trials, seed {setting.seed}, at {len(setting.sites)} "
        f"sites with {setting.coverage:.1%} of the bits in the model's {setting.target}; {_task_note(evidence)}."
    ]
    if setting.uncovered:
        notes.append(f"No fault can strike {listing(setting.uncovered)}.")
    return notes


def _with_closest_checks(verdict: Verdict) -> Verdict:
    """The worst checks decide the status, so it stays as it is."""
    if len(verdict.checks) <= MANY_CLASSES:
        return verdict
    ranked = verdict.worst_first()
    rest = ranked[MANY_CLASSES:]
    passed = sum(check.status == "passed" for check in rest)
    note = (
        f"Only the worst {MANY_CLASSES:,} checks are listed. Of the other {len(rest):,}, {passed:,} passed."
    )
    return replace(verdict, checks=tuple(ranked[:MANY_CLASSES]), notes=(*verdict.notes, note))


def _task_note(evidence: Evidence) -> str:
    quality = evidence.quality
    if quality is not None and quality.estimate is not None:
        return f"judged by {evidence.setting.task_title}; clean {quality.name} {quality.estimate:.3g}"
    if not evidence.gives_one_class:
        return f"judged by {evidence.setting.task_title}"
    if evidence.labels is None:
        return "clean accuracy unknown, without labels"
    return f"clean accuracy {np.mean(evidence.clean == evidence.labels):.1%}"


def with_samples_needed(verdict: Verdict, samples: int) -> Verdict:
    """For gates that only more labelled samples can decide."""
    if verdict.status != "undecided":
        return verdict
    growth = max(check.growth_needed for check in verdict.checks if check.status == "undecided")
    return replace(verdict, notes=(*verdict.notes, _needed_note(growth, samples, "samples")))


def _trials_notes(judgement: Judgement, evidence: Evidence, alpha: float, among_others: bool) -> list[str]:
    """How many trials an undecided gate would need, and what to change."""
    growth = judgement.growth_needed(alpha)
    per_site = math.ceil(evidence.counts.mean())
    notes = [_needed_note(growth, per_site, "trials per site")]
    if judgement.verdict.unfinished:
        return notes
    if not math.isfinite(growth):
        return [*notes, f"To decide it, {judgement.remedy}."]
    budget = _BUDGET_PER_TRIAL * _needed(growth, per_site)
    which = f" on the {evidence.setting.target}" if among_others else ""
    return [*notes, f"Run the campaign{which} with max_trials={budget}, or {judgement.remedy}."]


def _needed_note(growth: float, count: int, unit: str) -> str:
    """How much evidence an undecided verdict would need, where it had `count` of `unit`."""
    if not math.isfinite(growth):
        return f"The estimate equals the threshold, so no number of {unit} is likely to decide it."
    return f"Deciding it would take about {_needed(growth, count):,} {unit}; it had {count:,}."


def _needed(growth: float, count: int) -> int:
    return math.ceil(float(f"{count * max(growth, 1) * _ROOM_TO_SPARE:.2g}"))


def _blame_notes(blame: Blame, alpha: float, describe: Describer | None, among_others: bool) -> list[str]:
    evidence = blame.evidence
    failures = blame.failures
    harm = evidence.tally(failures, failures.site, len(evidence.counts), blame.chances)
    worst = np.argsort(-harm.total, kind="stable")[:_SITES_SHOWN]
    ranked = worst[harm.total[worst] > _VISIBLE_SHARE * harm.total.max()].tolist()
    if not ranked:
        return []
    notes = []
    if np.count_nonzero(blame.chances) > 1:
        # The sites shown are picked by their results, so the bounds hold for all sites at once.
        shares = share(harm, harm.others(), alpha / len(harm.total))
        texts = [
            f"{evidence.site_index[site]} {shares.estimate[site]:.0%} [{shares.lower[site]:.0%}, {shares.upper[site]:.0%}]"
            for site in ranked
            if shares.upper[site] - shares.lower[site] < _WIDEST_TELLING
        ]
        where = f" among the {evidence.setting.target}, which do the most harm" if among_others else ""
        notes.append(f"Most harmful sites{where}: {', '.join(texts) or 'too few failures to tell'}.")
    row = example_among(evidence, failures[failures.site == ranked[0]])
    faults = evidence.faults_of(row)
    sample = evidence.trials.sample[row]
    if not evidence.gives_one_class:
        (account,) = accounts_of(evidence, [row], describe)
        return [*notes, f"To reproduce: {faults} makes sample {sample} fail: {account}."]
    clean = evidence.classes.title(int(evidence.clean[sample]))
    answer = evidence.classes.title(int(evidence.trials.predicted[row]))
    return [*notes, f"To reproduce: {faults} turns sample {sample} from {clean} into {answer}."]
