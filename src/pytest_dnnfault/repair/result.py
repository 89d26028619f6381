"""The outcome of a repair, with its gates."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ..analysis.accuracy import class_accuracy, judge_accuracy, paired_gain
from ..analysis.classes import ClassChoice, Classes, Threshold, check_of
from ..analysis.comparison import Comparison
from ..analysis.explanation import with_samples_needed
from ..analysis.intervals import alpha_of
from ..analysis.probability import Probability
from ..analysis.verdict import Verdict, enforce
from ..columns import Ints
from ..errors import check_choice, check_probability
from ..events import Used, announce
from .clients import Cost
from .diagnosis import Diagnosis
from .risks import Risks

_TABLE_CONFIDENCE = 0.95


@dataclass(frozen=True)
class Evaluation:
    """One model on the test set."""

    predictions: Ints
    labels: Ints
    classes: Classes

    @property
    def accuracy(self) -> float:
        """The share of the samples that it predicts rightly."""
        return float(np.mean(self.predictions == self.labels))

    @property
    def per_class(self) -> pd.DataFrame:
        """The accuracy by class: `estimate`, and the 95% bounds `lower` and `upper`."""
        bounds = class_accuracy(self.predictions, self.labels, len(self.classes), alpha_of(_TABLE_CONFIDENCE))
        return bounds.frame(self.classes.index)


@dataclass(frozen=True)
class Repair:
    """What `run_repair` returns.

    Attributes:
        model: The repaired copy, in inference mode.
        method: As it was given.
        hardened: Whether `model` has bounds.
        classes: Those that it was aimed at.
        diagnosis: Of the model that was given.
        history: Validation accuracy by round, for the "server" (all clients' data), and with `by_client` for each.
        before: The model that was given, on the test set.
        after: `model` on the test set.
        control: The control's model on the test set, unless it was switched off.
        control_history: As `history`, for the control.
        costs: Of the "repair" and the "control".
        clients: How many took part.
        notes: What limited it, for people.
        risks: Runs the campaigns of `compare`, and keeps its results for the reports.
    """

    model: Any
    method: str
    hardened: bool
    classes: list[Any]
    diagnosis: Diagnosis
    history: pd.DataFrame
    before: Evaluation
    after: Evaluation
    control: Evaluation | None
    control_history: pd.DataFrame | None
    costs: dict[str, Cost]
    clients: int
    notes: list[str]
    risks: Risks

    def __repr__(self) -> str:
        return f"<Repair: {self.before.accuracy:.1%} to {self.after.accuracy:.1%}>"

    def assert_gain(
        self, minimum: float, *, over: str = "before", classes: ClassChoice = None, confidence: float = 0.95
    ) -> Verdict:
        """Test accuracy rose by at least this much.

        Args:
            minimum: The gain, where 0.05 is five points.
            over: "before" or "control".
            classes: Names or numbers of classes, each of which must gain. By default the gain is over all samples.
            confidence: With which it must be shown.
        """
        __tracebackhide__ = True
        announce(Used(self, "accuracy"))
        check_probability("The size of minimum", abs(minimum))
        return enforce(self._gain(f"gain over {over}", minimum, over, classes, confidence))

    def assert_no_class_worse(
        self, tolerance: float, *, classes: ClassChoice = None, confidence: float = 0.95
    ) -> Verdict:
        """No class lost more test accuracy than this.

        Args:
            tolerance: The loss, where 0.05 is five points.
            classes: Names or numbers of the classes to check. By default all.
            confidence: With which it must be shown.
        """
        __tracebackhide__ = True
        announce(Used(self, "accuracy"))
        minimum = -check_probability("tolerance", tolerance)
        chosen = range(len(self.after.classes)) if classes is None else classes
        return enforce(self._gain("no class worse", minimum, "before", chosen, confidence))

    def assert_accuracy(
        self, minimum: Threshold, *, classes: ClassChoice = None, confidence: float = 0.95
    ) -> Verdict:
        """The repaired model is right at least this often on the test set.

        Args:
            minimum: An accuracy, or a dict of them by class.
            classes: Names or numbers of classes, each of which must reach it. By default it is over all samples.
            confidence: With which it must be shown.
        """
        __tracebackhide__ = True
        announce(Used(self, "accuracy"))
        after = self.after
        alpha = alpha_of(confidence)
        return enforce(
            judge_accuracy(after.predictions, after.labels, after.classes, minimum, classes, alpha)
        )

    def compare(self, *, p: Probability, against: str = "clean", **options: Any) -> Comparison:
        """How the risks under faults differ, from a campaign on the test set before the repair and one after.

        Args:
            p: The fault probability, for both.
            against: A sample belongs to its fault-free answer ("clean"), or to its label ("labels").
            **options: Those of `run_campaign`.
        """
        announce(Used(self))
        return self.risks.compare(p, against, options)

    def assert_no_less_trustworthy(
        self,
        tolerance: float,
        *,
        p: Probability,
        classes: ClassChoice = None,
        against: str = "clean",
        **options: Any,
    ) -> Verdict:
        """No class's risk under faults grew by more than this share of itself. It draws trials as it needs them.

        Args:
            tolerance: 0.5 allows half as much again. Below 0 it demands less risk: -0.5 is at most half.
            p: The fault probability, before and after.
            classes: One class, several, or "present" for those with samples. By default all.
            against: A sample belongs to its fault-free answer ("clean"), or to its label ("labels").
            **options: Those of `run_campaign`, with `confidence`.
        """
        __tracebackhide__ = True
        announce(Used(self))
        return self.risks.gate(tolerance, p, classes, against, options)

    def _gain(self, gate: str, minimum: float, over: str, choice: ClassChoice, confidence: float) -> Verdict:
        check_choice("value of over", over, ("before", "control"))
        other = self.before if over == "before" else self.control
        if other is None:
            raise ValueError("This repair ran with control=False, so there is no control to compare with.")
        labels = other.labels
        names = other.classes
        alpha = alpha_of(confidence)
        was_right = other.predictions == labels
        is_right = self.after.predictions == labels
        if choice is None:
            gain = paired_gain(was_right, is_right, np.zeros_like(labels), 1, alpha)
            verdict = Verdict(gate, (check_of("all classes", gain, 0, "at least", minimum),))
        else:
            gain = paired_gain(was_right, is_right, labels, len(names), alpha)
            chosen = names.select(choice, np.bincount(labels, minlength=len(names)) > 0)
            checks = [check_of(names.title(each), gain, each, "at least", minimum) for each in chosen.numbers]
            verdict = Verdict(gate, tuple(checks), chosen.problems, chosen.notes)
        note = f"Test accuracy is {self.after.accuracy:.2%}, against {other.accuracy:.2%} ({over})."
        return with_samples_needed(replace(verdict, notes=(*verdict.notes, note, *self.notes)), len(labels))
