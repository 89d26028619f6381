"""The sink guard: checks suspicious answers at inference time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..analysis.classes import ClassChoice
from ..analysis.evidence import Evidence
from ..analysis.network import NO_FAULT
from ..analysis.probability import PerInference
from ..backends.protocol import NativeAdapter
from ..campaign.campaign import Campaign
from ..columns import Ints, Mask, finite_rows
from ..data.conversion import batch_of
from ..data.samples import Batch
from ..errors import check_integer, check_probability
from ..faults.sites import ACTIVATIONS
from ..subject.subject import Subject
from ..tasks.rulings import gives_one_class
from .guard_figures import guard_figures
from .restart import Restarter

# The self-test picks its samples from so many.
_CANDIDATES = 64
# A model that is stuck on one answer gets at least one of two classes wrong.
_STORED_SAMPLES = 2
# Stands for the class of an inference that is flagged.
_FLAGGED = -1


class HardFaultError(RuntimeError):
    """A stored sample with a known answer came out wrong, so the fault is not transient."""


class SinkGuard:
    """Call it like the model. It returns the scores, computed again for answers that are flagged or in a sink.

    An inference is flagged by NaN or infinity in its scores, as a monitor leaves them. If it is flagged again,
    the stored samples are run. It is returned as it is if they come out right.

    Args:
        subject: The model to guard, and the samples from which two are stored for self-tests.
        campaign: One on the subject's activations. It tells the sinks, and which sites cause them.
        classes: The classes to guard; by default the campaign's sinks.
        coverage: The second run starts at the earliest of the sites that together hold this much of the
            probability of having caused the answer.
        repeats: After so many sink answers in a row the stored samples are run, and HardFaultError is
            raised if one comes out wrong.

    Attributes:
        sinks: The guarded classes.
        reruns: How many answers were computed again.
        corrections: How many of those then changed.
        self_tests: How often the stored samples were run.
    """

    def __init__(
        self,
        subject: Subject,
        campaign: Campaign,
        *,
        classes: ClassChoice = None,
        coverage: float = 0.95,
        repeats: int = 3,
    ) -> None:
        self._subject = subject
        self._built_from = campaign.evidence
        self._repeats = check_integer("repeats", repeats, 1)
        # The sink answers in a row since the last self-test. Always below `_repeats`.
        self._streak = 0
        self.reruns = 0
        self.corrections = 0
        self.self_tests = 0
        self._check(self._built_from)
        coverage = check_probability("coverage", coverage)
        if classes is None:
            classes = campaign.sinks()["class"].tolist()
            if not classes and not self._built_from.setting.detects_nonfinite:
                raise ValueError(
                    "The campaign shows no sink to guard. Run more trials, or name some with classes=."
                )
        sinks = sorted(subject.classes.numbers(classes)) if classes != [] else []
        self.sinks = [subject.classes.labels[number] for number in sinks]
        network = campaign.network(PerInference(1))
        likely = {sink: _likely(network.locate(sink, wrong=True), coverage) for sink in sinks}
        with subject.examiner.examined() as examination:
            adapter = examination.engine.adapter
            if not isinstance(adapter, NativeAdapter):
                raise ValueError(
                    "This model's back end does not hand out its tensors, which the guard needs."
                )
            self._adapter = adapter
            self._judge = examination.judge
            # With minus infinity, which is then no flag.
            self._rules_classes_out = not finite_rows(examination.engine.probe_outputs).all()
            self._restarter = Restarter(examination.engine, adapter, likely)
        self._stored = self._stored_samples(sinks)

    @property
    def restart_sites(self) -> dict[Any, str | None]:
        """For each sink, the first site that is computed again; None stands for the whole model."""
        return {self._subject.classes.labels[sink]: site for sink, site in self._restarter.sites.items()}

    def _check(self, evidence: Evidence) -> None:
        if not evidence.gives_one_class:
            raise ValueError(
                f"The sink guard needs one class for each sample, which {evidence.setting.task_title} does not "
                "give. Use harden, which works for every task."
            )
        if evidence.setting.target != ACTIVATIONS:
            raise ValueError(
                "The guard needs a campaign on activations: a second run cannot undo a weight fault."
            )
        with self._subject.examiner.examined() as examination:
            if not gives_one_class(examination.judge):
                raise ValueError("The campaign was run under another task than the subject's.")
            if evidence.provenance["weights"] != examination.identity.weights:
                raise ValueError("The campaign was run on other weights than the subject's.")

    def _stored_samples(self, sinks: Sequence[int]) -> list[tuple[Batch, int]]:
        """Two samples of different classes, outside the sinks if possible, whose answers are beyond doubt."""
        subject = self._subject
        numbers = subject.samples.evenly_spaced(_CANDIDATES)
        with subject.examiner.examined() as examination:
            batches = subject.samples.batches_among(numbers, _CANDIDATES)
            scores = np.concatenate([examination.engine.forward(batch) for _, batch in batches])
            answers = self._judge.answers(scores)
            damage = self._judge.damage(answers, scores)
        # The last key leads: samples outside the sinks come first, and among them the safest.
        best_first = np.lexsort((damage, np.isin(answers, sinks)))
        _, first_of_class = np.unique(answers[best_first], return_index=True)
        rows = best_first[np.sort(first_of_class)][:_STORED_SAMPLES]
        return [(subject.samples.take([numbers[row]]), int(answers[row])) for row in rows]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The scores for a batch, which is given as the model takes it."""
        batch = batch_of(kwargs or args)
        with self._subject.examiner.definition.backend.inference(self._subject.model):
            scores, rerun = self._restarter.first_run(batch)
            answers = self._answers(scores)
            for sink in np.intersect1d(answers, list(self._restarter.sites)).tolist():
                rows = np.flatnonzero(answers == sink)
                scores = self._with_second_run(scores, answers, rows, rerun(sink, rows))
            # A second run from the middle can meet the NaN of the first, so flagged ones run from the start.
            flagged = np.flatnonzero(self._answers(scores) == _FLAGGED)
            if len(flagged):
                again = self._adapter.native_outputs(batch[flagged])
                scores = self._with_second_run(scores, np.full(len(answers), _FLAGGED), flagged, again)
                if _FLAGGED in self._answers(again):
                    self._self_test("an inference was flagged twice")
            self._watch(answers)
        return scores

    def _with_second_run(self, scores: Any, answers: Ints, rows: Ints, again: Any) -> Any:
        self.reruns += len(rows)
        self.corrections += int(np.sum(self._answers(again) != answers[rows]))
        return self._restarter.replaced(scores, rows, again)

    def _answers(self, scores: Any) -> Ints:
        values = self._adapter.arrays.to_numpy(scores)
        finite = finite_rows(np.maximum(values, 0) if self._rules_classes_out else values)
        return np.where(finite, self._judge.answers(values), _FLAGGED)

    def _in_sink(self, answers: Ints) -> Mask:
        return np.isin(answers, list(self._restarter.sites))

    def _watch(self, answers: Ints) -> None:
        due, self._streak = _self_tests_due(self._in_sink(answers), self._streak, self._repeats)
        if due:
            self._self_test(f"{self._repeats} sink answers in a row")

    def _self_test(self, occasion: str) -> None:
        self.self_tests += 1
        for batch, known in self._stored:
            found = self._answer_to(batch)
            # One wrong answer could itself be a transient fault.
            if found != known and self._answer_to(batch) != known:
                names = self._built_from.classes
                result = "flagged" if found == _FLAGGED else f"as {names.title(found)}"
                raise HardFaultError(
                    f"After {occasion}, a stored sample of {names.title(known)} came out {result}, and wrong again."
                )

    def _answer_to(self, sample: Batch) -> int:
        return int(self._answers(self._adapter.native_outputs(sample))[0])

    def evaluate(self, campaign: Campaign) -> pd.DataFrame:
        """The shares of errors `caught` and `missed`, the `extra_compute` and the `false_alarms`, with bounds.

        Args:
            campaign: Transient faults in the same model, with another seed or other data than the campaign
                that the guard was built from.
        """
        evidence = campaign.evidence
        self.check_fresh(evidence)
        due, _ = _self_tests_due(self._in_sink(evidence.clean), streak=0, repeats=self._repeats)
        self_test_runs = due * len(self._stored)
        return guard_figures(evidence, self._restarter, self.corrects(evidence), self_test_runs)

    def check_fresh(self, evidence: Evidence) -> None:
        """Raise unless these trials can judge the guard.

        Args:
            evidence: A campaign's.
        """
        self._check(evidence)
        if evidence.setting.defence != self._built_from.setting.defence:
            raise ValueError("The campaign's model is hardened in another way than the guard's.")
        same_seed = evidence.setting.seed == self._built_from.setting.seed
        same_data = evidence.provenance["data"] == self._built_from.provenance["data"]
        if same_seed and same_data:
            raise ValueError(
                "These may be the trials that the guard was built from. Use another seed or other data."
            )

    def corrects(self, evidence: Evidence) -> Mask:
        """Which trials it computes again, from their fault's site or an earlier one.

        Args:
            evidence: A campaign's, of transient faults.
        """
        repaired = np.zeros((len(evidence.classes), len(evidence.counts)), bool)
        for sink in self._restarter.sites:
            repaired[sink] = [self._restarter.repairs(sink, site) for site in evidence.site_index]
        trials = evidence.trials
        flagged = ~trials.finite & (not self._rules_classes_out)
        return np.asarray(repaired[trials.predicted, trials.site] | flagged)


def _self_tests_due(in_sink: Mask, streak: int, repeats: int) -> tuple[int, int]:
    """How many self-tests a run of answers calls for, and the streak that it ends on."""
    due = 0
    for each in in_sink:
        streak = streak + 1 if each else 0
        if streak == repeats:
            due += 1
            streak = 0
    return due, streak


def _likely(posterior: pd.DataFrame, coverage: float) -> list[str]:
    """The likeliest sites that together reach the coverage; all of them where no trial tells."""
    shares = posterior["estimate"].drop(NO_FAULT)
    # The likeliest come first. Where no trial tells, the shares are NaN, and so never reach the coverage.
    reached_before = shares.cumsum() - shares >= coverage
    return list(shares.index[~reached_before])
