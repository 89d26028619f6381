"""The safety figures of one model on some hardware, with their gates and plans."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from os import PathLike

import numpy as np
import pandas as pd

from ..analysis.classes import check_of
from ..analysis.conditions import same_subject
from ..analysis.evidence import Evidence
from ..analysis.explanation import Judgement
from ..analysis.meaning import why_meaningless
from ..analysis.release import Entry
from ..analysis.verdict import Verdict
from ..campaign.campaign import Campaign
from ..campaign.gating import run_gate
from ..campaign.stages import Reading
from ..columns import Mask
from ..errors import check_choice, check_probability, listing
from ..events import Used, announce
from ..faults.kinds import FLIP
from ..faults.protection import MECHANISMS, ProtectionChoice, mechanisms_of
from ..faults.sites import ACTIVATIONS
from ..remedies.guard import SinkGuard
from . import baseline
from .account import SILENT, Account
from .hardware import Hardware, check_positive
from .ledger import OUTCOMES, Ledger
from .planning import Planner, choosing_trials
from .spreadsheet import write_csv

# With fewer failures, a plan has so much doubt that it protects far more than it must.
_FAILURES_FOR_A_PLAN = 500
_STAGES_FOR_A_PLAN = 3


@dataclass(frozen=True)
class Source:
    """A campaign. A plan has `spent` some trials of its estimates on choosing, and no figure may read those."""

    campaign: Campaign
    spent: Mask | None = None

    def unspent(self, evidence: Evidence) -> Evidence:
        if self.spent is None or not self.spent.any():
            return evidence
        return evidence.of_trials(
            np.append(~self.spent, np.ones(len(evidence.trials) - len(self.spent), bool))
        )

    def reading(self) -> Reading:
        return Reading(self.campaign.stages, 1 if self.spent is None else self.campaign.depth)


def assess(
    *campaigns: Campaign,
    hardware: Hardware,
    protection: ProtectionChoice = None,
    guard: SinkGuard | None = None,
) -> "Safety":
    """How often a model gives a wrong answer unnoticed, on some hardware.

    Args:
        campaigns: Of flips in one model, on the same data, each at other sites. Usually one is on the
            activations, and one on the weights.
        hardware: The memory's rate of upsets, and how it is used.
        protection: "ecc", "parity", "duplicate" or None, by the names or globs of sites. The last match counts.
        guard: A sink guard that the model runs in. What it computes again counts as corrected.
    """
    if not isinstance(hardware, Hardware):
        raise TypeError(f"hardware must be a Hardware(...), not {type(hardware).__name__}.")
    if not campaigns or not all(isinstance(each, Campaign) for each in campaigns):
        raise TypeError(
            "assess takes one or more campaigns, as in assess(activations, weights, hardware=...)."
        )
    evidences = [campaign.evidence for campaign in campaigns]
    for evidence in evidences:
        _check_faults(evidence, hardware)
        if guard is not None and evidence.setting.target == ACTIVATIONS:
            guard.check_fresh(evidence)
    if not same_subject(evidences):
        raise ValueError("Campaigns can be assessed together only for the same model, data and task.")
    if len({evidence.setting.nonfinite for evidence in evidences}) > 1:
        raise ValueError("The campaigns differ in nonfinite=, but an application treats NaN in one way.")
    sites = [site for evidence in evidences for site in evidence.setting.sites]
    if shared := [site.name for site, count in Counter(sites).items() if count > 1]:
        raise ValueError(f"Several campaigns strike {listing(shared)}, whose faults would be counted twice.")
    safety = Safety(list(map(Source, campaigns)), hardware, mechanisms_of(sites, protection), guard)
    announce(Used(safety))
    return safety


def _check_faults(evidence: Evidence, hardware: Hardware) -> None:
    setting = evidence.setting
    hardware.exposure_seconds(setting.target)
    if setting.fault != FLIP or setting.faults_per_trial > 1:
        raise ValueError(
            f"A rate of upsets is for flips in one value, but this campaign has fault={setting.fault!r} and "
            f"faults_per_trial={setting.faults_per_trial}."
        )
    widest = max(site.format.width for site in setting.sites)
    if setting.bits_per_fault > 1 and widest > hardware.word_bits:
        raise ValueError(
            f"With bits_per_fault, a word must hold a whole value: give word_bits={widest} or more."
        )


class Safety:
    """Get one from `assess`. Its figures are input to an FMEDA, and do not say that a model meets an ASIL.

    Estimates read the stages that the campaigns' options asked for, and gates draw more as they need them.
    Every `confidence` defaults to the campaigns'.

    Args:
        sources: The campaigns.
        hardware: As given to `assess`. It is kept as the attribute `hardware`.
        mechanisms: The protection of each of their sites.
        guard: As given to `assess`.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        hardware: Hardware,
        mechanisms: Sequence[str | None],
        guard: SinkGuard | None,
    ) -> None:
        self.hardware = hardware
        self._sources = sources
        self._mechanisms = mechanisms
        self._guard = guard

    def __repr__(self) -> str:
        estimate, lower, upper = self.fit().iloc[0]
        return f"<Safety: {estimate:.3g} [{lower:.3g}, {upper:.3g}] FIT>"

    @property
    def ledger(self) -> Ledger:
        """The trials that estimates read, in FIT."""
        return self._ledger_of([source.campaign.evidence for source in self._sources])

    def _ledger_of(self, evidences: Sequence[Evidence]) -> Ledger:
        return self._accounts_of(
            [each.unspent(own) for each, own in zip(self._sources, evidences, strict=True)]
        )

    def _accounts_of(self, evidences: Sequence[Evidence]) -> Ledger:
        accounts = []
        for evidence in evidences:
            recomputed = np.zeros(len(evidence.trials), bool)
            if self._guard is not None and evidence.setting.target == ACTIVATIONS:
                recomputed = self._guard.corrects(evidence)
            accounts.append(Account(evidence, self.hardware, [None] * len(evidence.counts), recomputed))
        return Ledger(accounts).under(self._mechanisms)

    def _alpha(self, confidence: float | None) -> float:
        return min(source.campaign.evidence.alpha(confidence) for source in self._sources)

    def so_far(self) -> "Safety":
        """The same, with estimates that also read all the trials that gates have drawn up to now."""
        sources = [replace(source, campaign=source.campaign.so_far()) for source in self._sources]
        return Safety(sources, self.hardware, self._mechanisms, self._guard)

    def fit(self, by: str | None = None, *, confidence: float | None = None) -> pd.DataFrame:
        """Silent wrong answers in 10⁹ hours.

        Args:
            by: None for all together, "site", "class" for the class that is wrongly answered, or "lost class"
                for the one that is missed.
            confidence: Of each row's interval.
        """
        check_choice("value of by", by, (None, "site", "class", "lost class"))
        ledger = self.ledger
        alpha = self._alpha(confidence)
        if by is None:
            return ledger.total(SILENT, alpha).frame(["all sites"])
        if by == "site":
            return ledger.by_site(SILENT, alpha).frame(ledger.site_index)
        return ledger.by_class(alpha, lost=by == "lost class").frame(
            ledger.accounts[0].evidence.classes.index
        )

    def outcomes(self, *, confidence: float | None = None) -> pd.DataFrame:
        """The shares of all faults that are masked, corrected, detected and silent.

        A fault that would have done no harm is masked, whatever notices it.

        Args:
            confidence: Of each row's interval.
        """
        ledger = self.ledger
        alpha = self._alpha(confidence)
        rows = [ledger.shares(outcome, alpha, by_site=False).frame([outcome]) for outcome in OUTCOMES]
        return pd.concat(rows).rename_axis("outcome")

    def diagnostic_coverage(self, *, confidence: float | None = None) -> pd.DataFrame:
        """Of the dangerous faults, the share that is corrected or detected. It is NaN if no trial was dangerous.

        Args:
            confidence: Of the interval.
        """
        return self.ledger.coverage(self._alpha(confidence)).frame(["all sites"])

    def table(self, *, confidence: float | None = None) -> pd.DataFrame:
        """A row for each site: its bits, exposure and protection, the shares of `outcomes`, and its FIT.

        Args:
            confidence: Of each interval.
        """
        return self.ledger.table(self._alpha(confidence))

    def to_csv(self, path: str | PathLike[str], *, confidence: float | None = None) -> None:
        """Write `table`. A name that a spreadsheet would take for a formula, number or date gets an apostrophe.

        Args:
            path: The file.
            confidence: Of each interval.
        """
        write_csv(self.table(confidence=confidence), path)

    def assert_fit(self, maximum: float, *, confidence: float | None = None) -> Verdict:
        """There are at most so many silent wrong answers in 10⁹ hours.

        Args:
            maximum: In FIT.
            confidence: Of the verdict.
        """
        __tracebackhide__ = True
        limit = check_positive("maximum", maximum)
        return self._gate(
            "FIT", lambda own, alpha: own.judgement("FIT", own.fit_check(limit, alpha)), confidence
        )

    def assert_diagnostic_coverage(self, minimum: float, *, confidence: float | None = None) -> Verdict:
        """At least this share of the dangerous faults is corrected or detected.

        Args:
            minimum: From 0 to 1.
            confidence: Of the verdict.
        """
        __tracebackhide__ = True
        limit = check_probability("minimum", minimum)

        def judge(ledger: Ledger, alpha: float) -> Judgement:
            check = check_of("dangerous faults", ledger.coverage(alpha / ledger.looks), 0, "at least", limit)
            return ledger.judgement("diagnostic coverage", check)

        return self._gate("diagnostic coverage", judge, confidence)

    def baseline(self, *, tolerance: float = 0.5) -> Entry:
        """The FIT as plain data, for `assert_baseline`. It draws trials until that is precise enough.

        Args:
            tolerance: The one that the entry will be used with. A smaller one takes more trials.
        """
        __tracebackhide__ = True
        entries = []

        def precise_enough(ledger: Ledger, alpha: float) -> Judgement:
            entries.append(baseline.entry_of(ledger, alpha))
            return baseline.judge_own_precision(ledger, alpha, tolerance)

        self._gate("baseline precision", precise_enough)
        return entries[-1]

    def assert_baseline(self, entry: Entry, *, tolerance: float = 0.5) -> Verdict:
        """The FIT has not grown, whatever has changed in the model, the hardware or the protection.

        Args:
            entry: What `baseline` gave for the earlier model.
            tolerance: The share by which it may grow.
        """
        __tracebackhide__ = True
        stored = baseline.read_fit(entry)
        return self._gate(
            "baseline", lambda own, alpha: baseline.judge_baseline(own, alpha, stored, tolerance)
        )

    def _gate(
        self, name: str, judge: Callable[[Ledger, float], Judgement], confidence: float | None = None
    ) -> Verdict:
        __tracebackhide__ = True
        for source in self._sources:
            announce(Used(source.campaign, name))
        announce(Used(self, name))
        readings = [source.reading() for source in self._sources]
        return run_gate(readings, lambda each, alpha: judge(self._ledger_of(each), alpha), confidence, name)

    def plan(
        self,
        *,
        fit: float | None = None,
        budget: float | None = None,
        using: str | Iterable[str] = MECHANISMS,
        confidence: float | None = None,
    ) -> "Plan":
        """Which sites to protect, and how. It is chosen on a third of the trials, and confirmed on the others.

        Sites that have protection keep it. A campaign with few failures first grows, up to its third stage.

        Args:
            fit: Find the protection with the fewest check bits that is confirmed to reach this FIT.
            budget: Or find the one with the least FIT whose check bits are at most this share of the stored bits.
            using: The mechanisms to choose from. Parity is the cheapest, but only "ecc" keeps the answer.
            confidence: Of the confirmation.
        """
        if (fit is None) == (budget is None):
            raise TypeError("plan takes either fit= or budget=.")
        if fit is not None:
            fit = check_positive("fit", fit)
        else:
            budget = check_probability("budget, as a share of the stored bits,", budget)
        using = [using] if isinstance(using, str) else list(using)
        for mechanism in using:
            check_choice("mechanism", mechanism, MECHANISMS)
        campaigns = [_ready_for_a_plan(source.campaign) for source in self._sources]
        if problem := why_meaningless(campaigns[0].evidence):
            raise ValueError(problem)
        sources = [Source(campaign, choosing_trials(campaign.evidence)) for campaign in campaigns]
        fresh = Safety(sources, self.hardware, self._mechanisms, self._guard)
        planner = Planner(self._accounts_of(list(map(_spent_of, sources))), fresh.ledger, using)
        alpha = self._alpha(confidence)
        mechanisms = planner.within(budget) if budget is not None else planner.reaching(fit or 0, alpha)
        return Plan(Safety(sources, self.hardware, mechanisms, self._guard), planner.curve(alpha))


def _ready_for_a_plan(campaign: Campaign) -> Campaign:
    for stages in range(2, _STAGES_FOR_A_PLAN + 1):
        if len(campaign.evidence.failures) < _FAILURES_FOR_A_PLAN:
            campaign = campaign.deepened(stages)
    return campaign


def _spent_of(source: Source) -> Evidence:
    evidence = source.campaign.evidence
    if source.spent is None or not source.spent.any():
        return evidence
    return evidence.of_trials(source.spent)


class Plan:
    """Get one from `safety.plan`.

    Args:
        safety: The figures and gates under this protection. They read none of the trials that it was chosen on.
        curve: The least FIT at each of some costs in `memory`, likewise.

    Attributes:
        protection: The mechanism of each protected site, as `assess` takes it.
        memory: Its check bits, as a share of the stored bits.
        arithmetic: The parities and comparisons that it takes to read a word, on average over all words.
    """

    def __init__(self, safety: Safety, curve: pd.DataFrame) -> None:
        self.safety = safety
        self.curve = curve
        ledger = safety.ledger
        table = safety.table()
        chosen = zip(ledger.site_index, ledger.mechanisms, strict=True)
        self.protection = {site: mechanism for site, mechanism in chosen if mechanism}
        self.memory = float(table["check_bits"].sum() / ledger.bits.sum())
        self.arithmetic = float(table["checks"].sum() / ledger.words.sum())

    def __repr__(self) -> str:
        estimate, lower, upper = self.safety.fit().iloc[0]
        return (
            f"<Plan: {len(self.protection)} sites for {self.memory:.2%} more memory leave "
            f"{estimate:.3g} [{lower:.3g}, {upper:.3g}] FIT>"
        )
