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
from ..columns import Ints
from ..data.reading import batch_of
from ..data.samples import Batch
from ..errors import check_integer, check_probability
from ..faults.sites import ACTIVATIONS
from ..subject.subject import Subject
from .guard_figures import guard_figures
from .restart import Restarter


class HardFaultError(RuntimeError):
    """A stored sample with a known answer came out wrong, so the fault is not transient."""


class SinkGuard:
    """Call it like the model. It returns the scores, computed again for answers that are in a sink.

    The second run starts at the earliest of the sites that together hold `coverage` of the probability
    of having caused that answer. After `repeats` sink answers in a row, a stored sample is run, and
    HardFaultError is raised if it comes out wrong. `classes` replaces the campaign's sinks.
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
        self._subject, self._built_from = subject, campaign.evidence
        self._repeats, self._streak = check_integer("repeats", repeats, 1), 0
        self.reruns = self.corrections = self.self_tests = 0
        self._check(self._built_from)
        names, coverage = subject.classes, check_probability("coverage", coverage)
        found = campaign.sinks()["class"].tolist() if classes is None else classes
        if classes is None and not found:
            raise ValueError(
                "The campaign shows no sink to guard. Run more trials, or name some with classes=."
            )
        sinks = sorted(names.numbers(found))
        self.sinks = [names.labels[number] for number in sinks]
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
            self._restarter = Restarter(examination.engine, adapter, likely)
        self._stored = self._stored_samples(sinks)

    @property
    def restart_sites(self) -> dict[Any, str | None]:
        """For each sink, the first site that is computed again; None stands for the whole model."""
        return {self._subject.classes.labels[sink]: site for sink, site in self._restarter.sites.items()}

    def _check(self, evidence: Evidence) -> None:
        if evidence.setting.target != ACTIVATIONS:
            raise ValueError(
                "The guard needs a campaign on activations: a second run cannot undo a weight fault."
            )
        with self._subject.examiner.examined() as examination:
            if evidence.provenance["weights"] != examination.identity.weights:
                raise ValueError("The campaign was run on other weights than the subject's.")

    def _stored_samples(self, sinks: Sequence[int]) -> list[tuple[Batch, int]]:
        """Two samples of different classes, outside the sinks if possible, whose answers are beyond doubt."""
        subject = self._subject
        numbers = subject.samples.evenly_spaced(64)
        with subject.examiner.examined() as examination:
            scores = examination.engine.forward(subject.samples.take(numbers))
            answers = self._judge.answers(scores)
            order = np.lexsort((self._judge.damage(answers, scores), np.isin(answers, sinks)))
        first_of_class = order[np.sort(np.unique(answers[order], return_index=True)[1])][:2]
        return [(subject.samples.take([numbers[row]]), int(answers[row])) for row in first_of_class]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        batch = batch_of(kwargs or args)
        with self._subject.examiner.definition.backend.inference(self._subject.model):
            scores, rerun = self._restarter.first_run(batch)
            answers = self._answers(scores)
            for sink in np.intersect1d(answers, list(self._restarter.sites)).tolist():
                rows = np.flatnonzero(answers == sink)
                again = rerun(sink, rows)
                self.reruns += len(rows)
                self.corrections += int(np.sum(self._answers(again) != sink))
                scores = self._restarter.replaced(scores, rows, again)
            self._watch(answers)
        return scores

    def _answers(self, scores: Any) -> Ints:
        return self._judge.answers(self._adapter.arrays.to_numpy(scores))

    def _watch(self, answers: Ints) -> None:
        due, self._streak = self_tests_due(
            np.isin(answers, list(self._restarter.sites)), self._streak, self._repeats
        )
        if due:
            self.self_tests += 1
            for batch, known in self._stored:
                # One wrong answer could itself be a transient fault.
                found = self._answers(self._adapter.native_outputs(batch))[0]
                if found != known and self._answers(self._adapter.native_outputs(batch))[0] != known:
                    names = self._built_from.classes
                    raise HardFaultError(
                        f"After {self._repeats} sink answers in a row, a stored sample of {names.title(known)} "
                        f"came out as {names.title(found)}, and wrong again."
                    )

    def evaluate(self, campaign: Campaign) -> pd.DataFrame:
        """The guard's figures under a campaign's transient faults, which must not be those that it was built from."""
        evidence, own = campaign.evidence, self._built_from
        self._check(evidence)
        if (
            evidence.setting.seed == own.setting.seed
            and evidence.provenance["data"] == own.provenance["data"]
        ):
            raise ValueError(
                "These may be the trials that the guard was built from. Use another seed or other data."
            )
        in_sink = np.isin(evidence.clean, list(self._restarter.sites))
        tests = self_tests_due(in_sink, 0, self._repeats)[0] * len(self._stored)
        return guard_figures(evidence, self._restarter, tests)


def self_tests_due(in_sink: Any, streak: int, repeats: int) -> tuple[int, int]:
    """How many self-tests a run of answers calls for, and the streak that it ends on."""
    due = 0
    for each in in_sink:
        streak = streak + 1 if each else 0
        if streak == repeats:
            due, streak = due + 1, 0
    return due, streak


def _likely(posterior: pd.DataFrame, coverage: float) -> list[str]:
    """The likeliest sites that together reach the coverage; all of them where no trial tells."""
    shares = posterior["estimate"].drop(NO_FAULT)
    return list(shares.index[~(shares.cumsum() - shares >= coverage)])
