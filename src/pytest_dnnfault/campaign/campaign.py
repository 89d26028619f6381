"""The results of a campaign, with their estimates and gates."""

from collections.abc import Callable, Iterable, Iterator
from operator import is_
from os import PathLike
from pathlib import Path

import pandas as pd
from numpy.typing import ArrayLike

from ..analysis import gates
from ..analysis.accuracy import class_accuracy, judge_accuracy, overall_accuracy
from ..analysis.baseline import judge_baseline, judge_own_precision
from ..analysis.classes import ClassChoice, ClassRef, Threshold
from ..analysis.evidence import Evidence
from ..analysis.explanation import Judgement, explained
from ..analysis.meaning import why_meaningless
from ..analysis.network import Network, Part
from ..analysis.probability import PerInference, Probability, site_probabilities
from ..analysis.release import Entry, entry_of, read_release
from ..analysis.sinks import SinkEvidence, SinkLine
from ..analysis.verdict import Verdict, enforce
from ..errors import check_choice
from ..events import Used, announce
from .stages import Stage, Stages
from .storage import load_stages, save_stages

# A baseline keeps the classes' risks at this p when no gate has named one.
_BASELINE_P = PerInference(0.01)

Judge = Callable[[Evidence, float], Judgement]


class Campaign:
    """Get one from `run_campaign`, `load_campaign` or the `fault_campaign` fixture.

    Estimates use the stages that have run. A gate reads stages from the first, and runs more as needed.
    Every `confidence` defaults to the campaign's.
    """

    def __init__(self, stages: Stages) -> None:
        self.stages = stages
        self._gated_at: dict[str, Probability] = {}
        self._read(max(len(stages.done), 1))

    def __repr__(self) -> str:
        setting = self.evidence.setting
        return f"<Campaign: {len(self.evidence.trials):,} {setting.sampling} trials at {len(setting.sites)} sites>"

    @property
    def evidence(self) -> Evidence:
        """The trials of all stages that have run."""
        return self._first_stages(len(self.stages.done))

    def _first_stages(self, depth: int) -> Evidence:
        if len(self._latest_stages) != depth or not self._are_current(self._latest_stages):
            self._read(depth)
        return self._latest

    def _read(self, depth: int) -> None:
        self._latest = self.stages.evidence(depth)
        self._latest_stages = self.stages.done[:depth]

    def _are_current(self, stages: list[Stage]) -> bool:
        """Running a stage replaces the earlier ones, if it shows that their trials cannot be trusted."""
        return len(stages) <= len(self.stages.done) and all(map(is_, stages, self.stages.done))

    def _looks(self) -> Iterator[Evidence]:
        """The evidence of the first stage, of the first two, and so on. It starts again if those are replaced."""
        seen: list[Stage] = []
        while len(seen) < self.stages.available:
            evidence = self._first_stages(len(seen) + 1)
            if self._are_current(seen):
                seen = self._latest_stages
                yield evidence
            else:
                seen = []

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
        """Accuracy without faults.

        Args:
            by: None for all samples together, or "class".
            confidence: Of each row's interval.
        """
        check_choice("value of by", by, (None, "class"))
        evidence = self.evidence
        clean = evidence.clean
        labels = evidence.required_labels()
        alpha = evidence.alpha(confidence)
        if by is None:
            return overall_accuracy(clean, labels, alpha).frame(["all classes"])
        return class_accuracy(clean, labels, len(evidence.classes), alpha).frame(evidence.classes.index)

    def failure_rate(self, by: str | None = None, *, confidence: float | None = None) -> pd.DataFrame:
        """How often a fault changes the prediction, when every selected stored bit has the same chance of one.

        Args:
            by: None for all faults together, or "site" or "bit" for the faults at each.
            confidence: Of each row's interval.
        """
        return self.evidence.failure_rate(by, self.evidence.alpha(confidence))

    def network(
        self, p: Probability, *, image_weights: ArrayLike | None = None, confidence: float | None = None
    ) -> Network:
        """The Bayesian network of sample, fault site and answer.

        Args:
            p: How likely an inference is to meet a fault: `PerBit`, `PerInference`, or the probability at
                each site as a number or a mapping.
            image_weights: How common each sample is in use; by default all are equally so.
            confidence: Of the network's intervals.
        """
        part = Part(self.evidence, site_probabilities(p, self.evidence.setting))
        return Network([part], self.evidence.alpha(confidence), image_weights)

    def sweep(
        self, ps: Iterable[Probability], *, against: str = "clean", confidence: float | None = None
    ) -> pd.DataFrame:
        """Trustworthiness of each class that has samples, at each `p`.

        `total` is the chance of any fault. `risk` is one minus the estimate, and keeps its digits at any `p`.

        Args:
            ps: Fault probabilities, each as for `network`.
            against: A sample belongs to its fault-free answer ("clean"), or to its label ("labels").
            confidence: Of each row's interval.
        """
        tables = []
        for p in ps:
            network = self.network(p, confidence=confidence)
            risks = network.risk_curve(against)(1.0)
            table = risks.complement().frame(network.classes.index)
            table = table.assign(p=[p] * len(table), total=network.total, risk=risks.estimate)
            tables.append(table[network.present(against)])
        if not tables:
            raise ValueError("ps is empty.")
        return pd.concat(tables)

    def sinks(
        self, *, floor: float = 0.05, factor: float = 3.0, confidence: float | None = None
    ) -> pd.DataFrame:
        """The sinks of every site, largest share first. `nonfinite` is the part that came as NaN or infinity.

        Args:
            floor: The least share of a site's failures that makes a sink.
            factor: A sink also has this many times its usual share of the answers.
            confidence: Of the bounds, which hold for all sites and classes at once.
        """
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
        """When the model answers one of these classes, the sample belongs to it at least this often.

        Args:
            minimum: A probability, or a mapping of them by class.
            p: The fault probability, as for `network`.
            classes: One class, several, or "present" for those with samples. By default all, or the mapping's.
            against: A sample belongs to its fault-free answer ("clean"), or to its label ("labels").
            confidence: Of the verdict.
        """
        __tracebackhide__ = True
        classes = _reusable(classes)
        self._gated_at[repr(p)] = p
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
        """A sample of one class is taken for another at most this often.

        Args:
            actual: The sample's class, by name or number.
            predicted: The answer, or None for any other class.
            maximum: A probability per inference on a sample of `actual`.
            p: The fault probability, as for `network`.
            against: A sample belongs to its fault-free answer ("clean"), or to its label ("labels").
            confidence: Of the verdict.
        """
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
        """At every site, each class's share of failures is below the line, or its chance is negligible.

        Args:
            classes: One class, several, or "present" for those with samples. By default all.
            floor: The least share of a site's failures that makes a sink.
            factor: A sink also has this many times its usual share of the answers.
            negligible: A class is no sink at a site where a fault ends in it less often than this.
            confidence: Of the verdict.
        """
        __tracebackhide__ = True
        classes = _reusable(classes)
        line = SinkLine(floor, factor)
        return self.gate(lambda e, a: gates.judge_sinks(e, a, classes, line, negligible), confidence)

    def assert_failure_rate(self, maximum: float, *, confidence: float | None = None) -> Verdict:
        """A fault changes the prediction at most this often. Every selected stored bit has the same chance.

        Args:
            maximum: A probability per fault.
            confidence: Of the verdict.
        """
        __tracebackhide__ = True
        return self.gate(lambda e, a: gates.judge_failure_rate(e, a, maximum), confidence)

    def assert_accuracy(
        self, minimum: Threshold, *, classes: ClassChoice = None, confidence: float | None = None
    ) -> Verdict:
        """Without faults, the model is right at least this often: overall, or on each of `classes`.

        Args:
            minimum: A probability, or a mapping of them by class.
            classes: One class, several, or "present" for those with samples.
            confidence: Of the verdict.
        """
        __tracebackhide__ = True
        announce(Used(self))
        evidence = self.evidence
        labels = evidence.required_labels()
        alpha = evidence.alpha(confidence)
        return enforce(judge_accuracy(evidence.clean, labels, evidence.classes, minimum, classes, alpha))

    def baseline(self, *, tolerance: float = 0.5, ps: Iterable[Probability] | None = None) -> Entry:
        """These results as plain data, for `assert_baseline`. It runs stages until they are precise enough.

        Args:
            tolerance: The one that the entry will be used with. A smaller one takes more trials.
            ps: Where to keep the classes' risks: by default at the `p` of this campaign's gates so far, or
                else at PerInference(0.01).
        """
        __tracebackhide__ = True
        ps = self._baseline_probabilities(ps)
        self.gate(lambda e, a: judge_own_precision(e, a, ps, tolerance))
        return entry_of(self._latest, ps)

    def assert_baseline(
        self, entry: Entry, *, tolerance: float = 0.5, ps: Iterable[Probability] | None = None
    ) -> Verdict:
        """Neither the failure rate nor any class's risk has grown, and no sink is new.

        Args:
            entry: What `baseline` gave for the earlier model.
            tolerance: The share by which a rate or a risk may grow.
            ps: As for `baseline`. They must be those of the entry.
        """
        __tracebackhide__ = True
        release = read_release(entry)
        ps = self._baseline_probabilities(ps)
        return self.gate(lambda e, a: judge_baseline(e, a, release, ps, tolerance))

    def _baseline_probabilities(self, ps: Iterable[Probability] | None) -> list[Probability]:
        return list(self._gated_at.values() if ps is None else ps) or [_BASELINE_P]

    def gate(self, judge: Judge, confidence: float | None = None) -> Verdict:
        """Enforce a fault gate on the shortest run of stages that decides it.

        Args:
            judge: Gives the judgement on some evidence, with a chance of error.
            confidence: Of the verdict.
        """
        __tracebackhide__ = True
        announce(Used(self))
        for evidence in self._looks():
            alpha = evidence.alpha(confidence)
            # Judging comes first, so that a mistake in the gate's arguments is reported as one.
            judgement = judge(evidence, alpha)
            if problem := why_meaningless(evidence):
                judgement = Judgement(Verdict(judgement.verdict.gate, (), (problem,)))
            if judgement.verdict.status != "undecided" or judgement.needs_samples:
                break
        return enforce(explained(judgement, evidence, alpha))

    def refine(self, precision: float) -> None:
        """Run stages until the interval of `failure_rate()` is narrow enough.

        Args:
            precision: The widest interval, as a share of the estimate.
        """
        for evidence in self._looks():
            estimate, lower, upper = evidence.failure_rate(None, evidence.alpha(None)).iloc[0]
            if upper - lower <= precision * estimate:
                return
        raise RuntimeError(
            f"The budget of {evidence.counts.max():,} trials per site was spent before precision={precision} was "
            f"reached: the failure rate is {estimate:.3g} [{lower:.3g}, {upper:.3g}]. Raise max_trials."
        )

    def save(self, path: str | PathLike[str], *, values: bool = False) -> None:
        """Write the stages that have run to a versioned file.

        Args:
            path: The file, an `.npz`.
            values: Keep the struck values, `before` and `after`, which can reveal the samples.
        """
        save_stages(self.stages, Path(path), values)


def load_campaign(path: str | PathLike[str]) -> Campaign:
    """Open a saved campaign. It needs no framework, and cannot run more trials.

    Args:
        path: A file that `Campaign.save` wrote.
    """
    return Campaign(load_stages(Path(path)))


def _reusable(classes: ClassChoice) -> ClassChoice:
    """A gate reads its classes at every look, which would exhaust an iterator."""
    return list(classes) if isinstance(classes, Iterable) and not isinstance(classes, str) else classes
