"""The results of a campaign, with their estimates and gates."""

import copy
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ..analysis import gates
from ..analysis.accuracy import class_accuracy, judge_accuracy, overall_accuracy
from ..analysis.baseline import judge_baseline, judge_own_precision
from ..analysis.classes import ClassChoice, ClassRef, Threshold
from ..analysis.evidence import Evidence
from ..analysis.explanation import Judgement
from ..analysis.gated import Gated, by_probability
from ..analysis.probability import Probability, part_at
from ..analysis.quality import judge_quality, measure_of
from ..analysis.release import Entry, entry_of, read_release
from ..analysis.sinks import SinkEvidence, SinkLine
from ..analysis.verdict import Verdict, enforce
from ..deadline import OutOfTime
from ..errors import check_choice, check_integer
from ..events import Used, announce
from ..progress import progress
from .gating import run_gate, undecided_when_out_of_time
from .network import Network, NetworkGates, Origin, reusable
from .results import Results
from .runner import Runner
from .stages import Reading, Stages
from .storage import load_results, save_results

# Gives the judgement on some evidence, with a chance of error.
Gate = Callable[[Evidence, float], Judgement]


class Campaign:
    """Get one from `run_campaign`, `load_campaign` or the `fault_campaign` fixture.

    Trials come in stages. Estimates read the stages that the campaign's options asked for. A gate reads
    stages from the first, and has more run as it needs them, which alters no estimate.
    Every `confidence` defaults to the campaign's.

    Args:
        results: The stages so far.
        runner: Runs further stages. A saved campaign has none.
        depth: How many stages estimates read.
    """

    def __init__(self, results: Results, runner: Runner | None, depth: int) -> None:
        self.results = results
        self.runner = runner
        self.stages = Stages(results, runner)
        self.depth = depth
        self._gated: list[Gated] = []
        # Without its first stage, a campaign has no estimates, and all of its gates are undecided.
        with suppress(OutOfTime):
            self.stages.ensure(depth)

    def __repr__(self) -> str:
        if not self.results.stages:
            return "<Campaign: unfinished>"
        setting = self.evidence.setting
        return f"<Campaign: {len(self.evidence.trials):,} {setting.sampling} trials at {len(setting.sites)} sites>"

    @property
    def evidence(self) -> Evidence:
        """The trials that estimates read."""
        __tracebackhide__ = True
        self.require_estimates()
        return self.stages.evidence(self.depth, keep=True)

    def require_estimates(self) -> None:
        """Have the stages that estimates read. Where the run's time is spent first, that is an undecided gate."""
        __tracebackhide__ = True
        with undecided_when_out_of_time("campaign"):
            self.stages.ensure(self.depth)

    def so_far(self) -> "Campaign":
        """The same campaign, with estimates that also read all the trials that gates have drawn up to now."""
        return self.deepened(len(self.results.stages))

    def deepened(self, stages: int) -> "Campaign":
        """The same campaign, with estimates that read at least so many stages, as far as its budget has them.

        Args:
            stages: Each doubles the trials. They run when an estimate first needs them.
        """
        deeper = copy.copy(self)
        deeper.depth = max(min(check_integer("stages", stages, 0), self.stages.available), self.depth)
        return deeper

    def only_gated(self, gated: Iterable[Gated]) -> "Campaign":
        """The same campaign, whose baseline has these in place of what all of its gates have held.

        Args:
            gated: What some of its gates have announced.
        """
        narrower = copy.copy(self)
        narrower._gated = list(gated)
        return narrower

    @property
    def trials(self) -> pd.DataFrame:
        """One row per fault, with `replay`'s columns and `weight`.

        `weight` is a trial's part of the probability at its site, so a site's weights add up to about 1.
        Rows that share a `trial` share one weight. Under class sets, `lost` and `gained` have tuples of class
        numbers, in place of `clean` and `predicted`.
        """
        self.require_estimates()
        self.stages.read_values(self.depth)
        return self.results.evidence(self.depth).table()

    @property
    def coverage(self) -> float:
        """The share of the model's stored bits, of this campaign's target, that its faults are drawn from."""
        return self.results.setting.coverage

    @property
    def fallback(self) -> str | None:
        """Why trials ran on the plain executor, or None when none did."""
        reasons = [stage.fallback for stage in self.results.stages if stage.fallback]
        return reasons[0] if reasons else self.results.provenance["partial_fallback"]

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

    def quality(self, *, confidence: float | None = None) -> pd.DataFrame:
        """The task's usual measure of the clean answers against the labels, in one row under its name.

        That is accuracy, micro F1, mean absolute error, mean IoU, token accuracy or mAP.

        Args:
            confidence: Of the interval.
        """
        name, figure = measure_of(self.evidence, self.evidence.alpha(confidence))
        return figure.frame([name])

    def failure_rate(self, by: str | None = None, *, confidence: float | None = None) -> pd.DataFrame:
        """How often a fault makes the model fail, when every selected stored bit has the same chance of one.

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
        part = part_at(p, self.evidence)
        return Network([self._origin(p)], [part], self.evidence.alpha(confidence), image_weights)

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
        """The sinks of every site, largest share first, each with its `remedy`.

        `nonfinite` is the part that came as NaN or infinity. Without it, one that is `only_through_nan` would be none.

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

        Under class sets, as a detector's: of the inferences whose answer holds the class, at least this share has
        no ghost of it. Any answer of a class without samples is a ghost, so `assert_no_sinks` is the gate for those.

        Args:
            minimum: A probability, or a mapping of them by class.
            p: The fault probability, as for `network`.
            classes: One class, several, or "present" for those with samples. By default all, or the mapping's.
            against: A sample belongs to its fault-free answer ("clean"), or to its label ("labels").
            confidence: Of the verdict.
        """
        __tracebackhide__ = True
        return NetworkGates([self._origin(p)]).trustworthy(minimum, classes, against, confidence)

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

        Under class sets, as a detector's: an inference whose clean answer holds `actual` misses one at most this
        often. With `predicted`, only those count that also gain a ghost of that class.

        Args:
            actual: The sample's class, by name or number.
            predicted: The answer, or None for any other class or any miss.
            maximum: A probability per inference on a sample of `actual`.
            p: The fault probability, as for `network`.
            against: A sample belongs to its fault-free answer ("clean"), or to its label ("labels").
            confidence: Of the verdict.
        """
        __tracebackhide__ = True
        return NetworkGates([self._origin(p)]).confusion(actual, predicted, maximum, against, confidence)

    def _origin(self, p: Probability) -> Origin:
        return Origin(self.stages, p, self._note_gate)

    def _note_gate(self, gate: str, gated: Gated | None) -> None:
        if gated is not None:
            self._gated[:] = by_probability([*self._gated, gated])
        announce(Used(self, gate, gated))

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
        classes = reusable(classes)
        line = SinkLine(floor, factor)
        return self.gate(
            lambda e, a: gates.judge_sinks(e, a, classes, line, negligible), confidence, name="no sinks"
        )

    def assert_failure_rate(self, maximum: float, *, confidence: float | None = None) -> Verdict:
        """A fault makes the model fail at most this often. Every selected stored bit has the same chance.

        Args:
            maximum: A probability per fault.
            confidence: Of the verdict.
        """
        __tracebackhide__ = True
        return self.gate(
            lambda e, a: gates.judge_failure_rate(e, a, maximum), confidence, name="failure rate"
        )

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
        evidence = self._evidence_for("accuracy")
        labels = evidence.required_labels()
        alpha = evidence.alpha(confidence)
        return enforce(judge_accuracy(evidence.clean, labels, evidence.classes, minimum, classes, alpha))

    def assert_quality(
        self, *, minimum: float | None = None, maximum: float | None = None, confidence: float | None = None
    ) -> Verdict:
        """Without faults, the measure of `quality` is at least this good. The limit on the wrong side is an error.

        Args:
            minimum: For a score from 0 to 1, such as F1, mean IoU or mAP.
            maximum: For an error, such as a regressor's, in the units of its output.
            confidence: Of the verdict.
        """
        __tracebackhide__ = True
        evidence = self._evidence_for("quality")
        return enforce(judge_quality(evidence, evidence.alpha(confidence), minimum, maximum))

    def _evidence_for(self, gate: str) -> Evidence:
        """For a gate on the clean answers, which no further trials could help."""
        __tracebackhide__ = True
        announce(Used(self, gate))
        self.stages.check_unchanged()
        with undecided_when_out_of_time(gate):
            return self.stages.evidence(self.depth, keep=True)

    def baseline(self, *, tolerance: float = 0.5, ps: Iterable[Probability] | None = None) -> Entry:
        """These results as plain data, for `assert_baseline`. It runs stages until they are precise enough.

        Args:
            tolerance: The one that the entry will be used with. A smaller one takes more trials.
            ps: Keep the risk of every class with samples at each of these. By default, the entry has the
                classes and confusions of this campaign's gates so far, at their `p`.
        """
        __tracebackhide__ = True
        gated = self._gated_for_baseline(ps)
        looked_at: list[Evidence] = []

        def precise_enough(evidence: Evidence, alpha: float) -> Judgement:
            looked_at[:] = [evidence]
            return judge_own_precision(evidence, alpha, gated, tolerance)

        self.gate(precise_enough, name="baseline precision")
        return entry_of(looked_at[0], gated)

    def assert_baseline(
        self, entry: Entry, *, tolerance: float = 0.5, ps: Iterable[Probability] | None = None
    ) -> Verdict:
        """Neither the failure rate nor a gated class or confusion has grown, and no large sink is new.

        Args:
            entry: What `baseline` gave for the earlier model.
            tolerance: The share by which a rate or a risk may grow.
            ps: As for `baseline`. They must be those of the entry.
        """
        __tracebackhide__ = True
        release = read_release(entry)
        gated = self._gated_for_baseline(ps)
        return self.gate(lambda e, a: judge_baseline(e, a, release, gated, tolerance), name="baseline")

    def _gated_for_baseline(self, ps: Iterable[Probability] | None) -> list[Gated]:
        if ps is None:
            return by_probability(self._gated)
        present = frozenset(np.flatnonzero(self.evidence.clean_counts).tolist())
        return by_probability(Gated(p, present) for p in ps)

    def gate(self, judge: Gate, confidence: float | None = None, *, name: str = "gate") -> Verdict:
        """Enforce a fault gate on the shortest run of stages that decides it, or shows that none will.

        Args:
            judge: Gives the judgement on some evidence, with a chance of error.
            confidence: Of the verdict.
            name: For the progress, and for the verdict if there is no time for a first look.
        """
        __tracebackhide__ = True
        announce(Used(self, name))
        return run_gate([Reading(self.stages)], lambda own, alpha: judge(own[0], alpha), confidence, name)

    def refine(self, precision: float) -> None:
        """Let estimates read as many stages as make the interval of `failure_rate()` narrow enough.

        Args:
            precision: The widest interval, as a share of the estimate.
        """
        __tracebackhide__ = True
        with progress("Fault campaign", 0, "trials") as shown, undecided_when_out_of_time("precision"):
            reading = Reading(self.stages)
            while True:
                evidence = reading.read(shown)
                estimate, lower, upper = evidence.failure_rate(None, evidence.alpha(None)).iloc[0]
                if upper - lower <= precision * estimate:
                    self.depth = reading.depth
                    return
                if reading.is_at_end:
                    break
                if estimate:
                    growth = ((upper - lower) / (precision * estimate)) ** 2
                    self.stages.expect_growth(reading.depth, growth, shown)
                reading.depth += 1
        raise RuntimeError(
            f"The budget of {math.ceil(evidence.counts.mean()):,} trials per site was spent before "
            f"precision={precision} was reached: the failure rate is {estimate:.3g} [{lower:.3g}, {upper:.3g}]. "
            "Raise max_trials."
        )

    def save(self, path: str | PathLike[str], *, values: bool = False) -> None:
        """Write the stages that have run to a versioned file.

        Args:
            path: The file, an `.npz`.
            values: Keep the struck values, `before` and `after`, which can reveal the samples.
        """
        self.require_estimates()
        if values:
            self.stages.read_values(len(self.results.stages))
        save_results(self.results, self.depth, Path(path), values)


def load_campaign(path: str | PathLike[str]) -> Campaign:
    """Open a saved campaign. It needs no framework, and cannot run more trials.

    Args:
        path: A file that `Campaign.save` wrote.
    """
    results, depth = load_results(Path(path))
    return Campaign(results, None, depth)
