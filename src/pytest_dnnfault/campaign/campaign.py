"""The results of a campaign, with their estimates and gates."""

from collections.abc import Callable, Iterable
from os import PathLike
from pathlib import Path

import pandas as pd
from numpy.typing import ArrayLike

from ..analysis import gates
from ..analysis.accuracy import class_accuracy, judge_accuracy, overall_accuracy
from ..analysis.baseline import Entry, entry_of, judge_baseline, judge_own_precision
from ..analysis.classes import ClassChoice, ClassRef, Threshold
from ..analysis.evidence import Evidence
from ..analysis.explanation import Judgement, explained
from ..analysis.network import Network, Part
from ..analysis.probability import PerInference, Probability, site_probabilities
from ..analysis.sinks import SinkEvidence, SinkLine
from ..analysis.verdict import Verdict, enforce
from ..errors import check_choice
from ..events import Used, announce
from .stages import Stages
from .storage import load_stages, save_stages


class Campaign:
    """Get one from `run_campaign`, `load_campaign` or the `fault_campaign` fixture.

    Estimates use the stages that have run. A gate reads stages from the first, and runs more as needed.
    Every `confidence` defaults to the campaign's.
    """

    def __init__(self, stages: Stages) -> None:
        self.stages = stages
        self._gated_at: dict[str, Probability] = {}
        depth = max(len(stages.done), 1)
        self._latest = depth, stages.evidence(depth)

    def __repr__(self) -> str:
        setting = self.evidence.setting
        return f"<Campaign: {len(self.evidence.trials):,} {setting.sampling} trials at {len(setting.sites)} sites>"

    @property
    def evidence(self) -> Evidence:
        return self._first_stages(len(self.stages.done))

    def _first_stages(self, depth: int) -> Evidence:
        if self._latest[0] != depth:
            self._latest = depth, self.stages.evidence(depth)
        return self._latest[1]

    @property
    def trials(self) -> pd.DataFrame:
        """One row per fault, with `replay`'s columns and `weight`.

        Guided trials are not equally likely, so a plain mean over rows is wrong: weigh them. The
        weights of a site's trials add up to about 1. Rows that share a `trial` share one weight.
        """
        return self.stages.with_values(self.evidence).table()

    @property
    def fallback(self) -> str | None:
        """Why trials ran on the plain executor, or None when none did."""
        reasons = [stage.fallback for stage in self.stages.done if stage.fallback]
        return reasons[0] if reasons else self.stages.provenance["partial_fallback"]

    def accuracy(self, by: str | None = None, *, confidence: float | None = None) -> pd.DataFrame:
        """Accuracy without faults: overall, or `by="class"`."""
        check_choice("value of by", by, (None, "class"))
        evidence = self.evidence
        clean, labels, alpha = evidence.clean, evidence.required_labels(), evidence.alpha(confidence)
        if by is None:
            return overall_accuracy(clean, labels, alpha).frame(["all classes"])
        return class_accuracy(clean, labels, len(evidence.classes), alpha).frame(evidence.classes.index)

    def failure_rate(self, by: str | None = None, *, confidence: float | None = None) -> pd.DataFrame:
        """How often a fault changes the prediction: `by` "site" or "bit", or with sites counted equally."""
        return self.evidence.failure_rate(by, self.evidence.alpha(confidence))

    def network(
        self, p: Probability, *, image_weights: ArrayLike | None = None, confidence: float | None = None
    ) -> Network:
        """The Bayesian network at fault probability `p`."""
        part = Part(self.evidence, site_probabilities(p, self.evidence.setting))
        return Network([part], self.evidence.alpha(confidence), image_weights)

    def sweep(
        self, ps: Iterable[Probability], *, against: str = "clean", confidence: float | None = None
    ) -> pd.DataFrame:
        """Trustworthiness of each class that has samples, at each `p`. `total` is the chance of any fault."""
        tables = []
        for p in ps:
            network = self.network(p, confidence=confidence)
            table = network.trustworthiness(against)[network.present(against)]
            tables.append(table.assign(p=[p] * len(table), total=network.total))
        if not tables:
            raise ValueError("ps is empty.")
        return pd.concat(tables)

    def sinks(
        self, *, floor: float = 0.05, factor: float = 3.0, confidence: float | None = None
    ) -> pd.DataFrame:
        """The sinks of every site, largest share first. `nonfinite` is the part that came as NaN or infinity."""
        return SinkEvidence(self.evidence, SinkLine(floor, factor)).table(self.evidence.alpha(confidence))

    def assert_trustworthy(
        self,
        minimum: Threshold,
        *,
        p: Probability,
        classes: ClassChoice = None,
        against: str = "clean",
        confidence: float | None = None,
    ) -> Verdict:
        """When the model answers one of these classes, the sample belongs to it at least this often."""
        __tracebackhide__ = True
        classes, self._gated_at[repr(p)] = _reusable(classes), p
        announce(Used(self, p))
        return self.gate(lambda e, a: gates.judge_trustworthy(e, a, minimum, p, classes, against), confidence)

    def assert_confusion(
        self,
        actual: ClassRef,
        predicted: ClassRef | None,
        maximum: float,
        *,
        p: Probability,
        against: str = "clean",
        confidence: float | None = None,
    ) -> Verdict:
        """A sample of `actual` is taken for `predicted` (None: any other class) at most this often."""
        __tracebackhide__ = True
        self._gated_at[repr(p)] = p
        announce(Used(self, p))
        return self.gate(
            lambda e, a: gates.judge_confusion(e, a, actual, predicted, maximum, p, against), confidence
        )

    def assert_no_sinks(
        self,
        *,
        classes: ClassChoice = None,
        floor: float = 0.05,
        factor: float = 3.0,
        negligible: float = 1e-4,
        confidence: float | None = None,
    ) -> Verdict:
        """At every site, each class's share of failures is below the line, or its chance is negligible."""
        __tracebackhide__ = True
        classes, line = _reusable(classes), SinkLine(floor, factor)
        return self.gate(lambda e, a: gates.judge_sinks(e, a, classes, line, negligible), confidence)

    def assert_failure_rate(self, maximum: float, *, confidence: float | None = None) -> Verdict:
        """A fault changes the prediction at most this often, with sites counted equally."""
        __tracebackhide__ = True
        return self.gate(lambda e, a: gates.judge_failure_rate(e, a, maximum), confidence)

    def assert_accuracy(
        self, minimum: Threshold, *, classes: ClassChoice = None, confidence: float | None = None
    ) -> Verdict:
        """Without faults, the model is right at least this often: overall, or on each of `classes`."""
        __tracebackhide__ = True
        announce(Used(self))
        evidence = self.evidence
        labels, alpha = evidence.required_labels(), evidence.alpha(confidence)
        return enforce(judge_accuracy(evidence.clean, labels, evidence.classes, minimum, classes, alpha))

    def baseline(self, *, tolerance: float = 0.5, ps: Iterable[Probability] | None = None) -> Entry:
        """These results as plain data, for `assert_baseline`. It runs stages until they are precise enough.

        Trustworthiness is kept at each of `ps`: by default those of this campaign's gates so far, or else
        PerInference(0.01).
        """
        __tracebackhide__ = True
        ps = self._baseline_probabilities(ps)
        self.gate(lambda e, a: judge_own_precision(e, a, ps, tolerance))
        return entry_of(self._latest[1], ps)

    def assert_baseline(
        self, entry: Entry, *, tolerance: float = 0.5, ps: Iterable[Probability] | None = None
    ) -> Verdict:
        """Neither the failure rate nor any class's risk grew by more than this share, and no sink is new."""
        __tracebackhide__ = True
        ps = self._baseline_probabilities(ps)
        return self.gate(lambda e, a: judge_baseline(e, a, entry, ps, tolerance))

    def _baseline_probabilities(self, ps: Iterable[Probability] | None) -> list[Probability]:
        return list(self._gated_at.values() if ps is None else ps) or [PerInference(0.01)]

    def gate(self, judge: Callable[[Evidence, float], Judgement], confidence: float | None = None) -> Verdict:
        """Enforce a gate on the shortest run of stages that decides it."""
        __tracebackhide__ = True
        announce(Used(self))
        for depth in range(1, self.stages.available + 1):
            evidence = self._first_stages(depth)
            judgement = judge(evidence, evidence.alpha(confidence))
            if judgement.verdict.status != "undecided" or judgement.needs_samples:
                break
        return enforce(explained(judgement, evidence))

    def refine(self, precision: float) -> None:
        """Run stages until the failure rate's interval is at most `precision` times its value."""
        for depth in range(1, self.stages.available + 1):
            evidence = self._first_stages(depth)
            rate = evidence.failure_estimate(False, evidence.alpha(None))
            if rate.upper[0] - rate.lower[0] <= precision * rate.estimate[0]:
                return
        raise RuntimeError(
            f"The budget of {evidence.counts.max():,} trials per site was spent before precision={precision} was "
            f"reached: the failure rate is {rate.estimate[0]:.3g} [{rate.lower[0]:.3g}, {rate.upper[0]:.3g}]. "
            "Raise max_trials."
        )

    def save(self, path: str | PathLike[str], *, values: bool = False) -> None:
        """Write the stages that have run to a versioned file.

        With `values`, it holds the struck values, `before` and `after`, which can reveal the samples.
        """
        save_stages(self.stages, Path(path), values)


def load_campaign(path: str | PathLike[str]) -> Campaign:
    """Open a saved campaign. It needs no framework, and cannot run more trials."""
    return Campaign(load_stages(Path(path)))


def _reusable(classes: ClassChoice) -> ClassChoice:
    """A gate reads its classes at every look, which would exhaust an iterator."""
    return list(classes) if isinstance(classes, Iterable) and not isinstance(classes, str) else classes
