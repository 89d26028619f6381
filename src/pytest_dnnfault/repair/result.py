"""The outcome of a repair, with its gates."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ..analysis.accuracy import class_accuracy, judge_accuracy, paired_gain
from ..analysis.classes import ClassChoice, Classes, Threshold, check_of
from ..analysis.explanation import with_samples_needed
from ..analysis.intervals import Ints, alpha_of
from ..analysis.verdict import Verdict, enforce
from ..errors import check_choice, check_probability
from ..events import Used, announce
from .diagnosis import Diagnosis


@dataclass(frozen=True)
class Evaluation:
    """One model on the test set. `per_class` has `estimate`, `lower` and `upper` by class."""

    predictions: Ints
    labels: Ints
    classes: Classes

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.predictions == self.labels))

    @property
    def per_class(self) -> pd.DataFrame:
        return class_accuracy(self.predictions, self.labels, len(self.classes), 0.05).frame(
            self.classes.index
        )


@dataclass
class Cost:
    """`bytes_sent` counts what clients sent and received."""

    seconds: float = 0.0
    bytes_sent: int = 0


@dataclass(frozen=True)
class Repair:
    """`history` has validation accuracy by round, for the "server" (all clients' data) and each client."""

    model: Any
    method: str
    diagnosis: Diagnosis
    history: pd.DataFrame
    before: Evaluation
    after: Evaluation
    control: Evaluation | None
    control_history: pd.DataFrame | None
    costs: dict[str, Cost]

    def __repr__(self) -> str:
        return f"<Repair: {self.before.accuracy:.1%} to {self.after.accuracy:.1%}>"

    def assert_gain(
        self, minimum: float, *, over: str = "before", classes: ClassChoice = None, confidence: float = 0.95
    ) -> Verdict:
        """Accuracy rose by at least this much over "before" or "control": overall, or on each of `classes`."""
        __tracebackhide__ = True
        announce(Used(self))
        check_probability("The size of minimum", abs(minimum))
        return enforce(self._gain(f"gain over {over}", minimum, over, classes, confidence))

    def assert_no_class_worse(
        self, tolerance: float, *, classes: ClassChoice = None, confidence: float = 0.95
    ) -> Verdict:
        """No class lost more than `tolerance` of its accuracy."""
        __tracebackhide__ = True
        announce(Used(self))
        chosen = range(len(self.after.classes)) if classes is None else classes
        return enforce(
            self._gain(
                "no class worse", -check_probability("tolerance", tolerance), "before", chosen, confidence
            )
        )

    def assert_accuracy(
        self, minimum: Threshold, *, classes: ClassChoice = None, confidence: float = 0.95
    ) -> Verdict:
        """The repaired model is right at least this often: overall, or on each of `classes`."""
        __tracebackhide__ = True
        announce(Used(self))
        after = self.after
        return enforce(
            judge_accuracy(
                after.predictions, after.labels, after.classes, minimum, classes, alpha_of(confidence)
            )
        )

    def _gain(self, gate: str, minimum: float, over: str, choice: ClassChoice, confidence: float) -> Verdict:
        check_choice("value of over", over, ("before", "control"))
        other = self.before if over == "before" else self.control
        if other is None:
            raise ValueError("This repair ran with control=False, so there is no control to compare with.")
        labels, names, alpha = other.labels, other.classes, alpha_of(confidence)
        was_right, is_right = other.predictions == labels, self.after.predictions == labels
        if choice is None:
            gain = paired_gain(was_right, is_right, np.zeros_like(labels), 1, alpha)
            verdict = Verdict(gate, (check_of("all classes", gain, 0, "at least", minimum),))
        else:
            gain = paired_gain(was_right, is_right, labels, len(names), alpha)
            selection = names.select(choice, np.bincount(labels, minlength=len(names)) > 0)
            checks = tuple(check_of(names.title(n), gain, n, "at least", minimum) for n in selection.numbers)
            verdict = Verdict(gate, checks, selection.problems, selection.notes)
        note = f"Test accuracy is {self.after.accuracy:.2%}, against {other.accuracy:.2%} ({over})."
        return with_samples_needed(replace(verdict, notes=(*verdict.notes, note)), len(labels))
