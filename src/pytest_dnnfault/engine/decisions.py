"""From a model's scores to classes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .strikes import Ints, widened

_LARGEST_MARGIN = 1e300


@dataclass(frozen=True)
class Hints:
    """What the user told of the scores: a `threshold`, labels, or a task that was `declared`."""

    threshold: float | None
    labelled: bool
    declared: bool


@dataclass(frozen=True)
class Decider:
    """The class is the argmax, in which NaN is largest. A single score is compared with `threshold`."""

    classes: int
    threshold: float | None

    @classmethod
    def for_scores(cls, scores: NDArray[Any], last_step: str, hints: Hints) -> "Decider":
        threshold = hints.threshold
        sizes = [size for size in scores.shape[1:] if size != 1]
        if len(sizes) > 1 or scores.dtype.kind == "b":
            raise ValueError(
                f"A classifier returns one score per class, but this model returns {scores.dtype} of shape "
                f"{scores.shape[1:]} for each sample."
            )
        if sizes:
            if threshold is not None:
                raise ValueError(f"threshold is for models with one score, and this one has {sizes[0]}.")
            if last_step == "sigmoid" and not (hints.labelled or hints.declared):
                raise ValueError(
                    "The model ends in a sigmoid for each score, as a multi-label model does, and those cannot be "
                    "judged. If the largest score is its one answer, give Subject labels or task=Classification()."
                )
            return cls(sizes[0], None)
        if threshold is None and not hints.labelled:
            raise ValueError(
                "The model returns one number, as a regressor does, and those cannot be judged. If it tells two "
                "classes apart, give Subject labels of 0 and 1, or a threshold."
            )
        if threshold is None and (last_step == "other" or scores.dtype.kind in "iu"):
            raise ValueError(
                "The model returns one score, and does not end in a linear layer or a sigmoid. "
                "Give Subject a threshold: 0 for a logit, 0.5 for a probability."
            )
        return cls(2, (0.5 if last_step == "sigmoid" else 0.0) if threshold is None else threshold)

    def table(self, scores: NDArray[Any]) -> NDArray[Any]:
        """One row per sample."""
        table = scores.reshape(len(scores), -1)
        return table if table.dtype in (np.float32, np.float64) else widened(table)

    def predict(self, table: NDArray[Any]) -> Ints:
        if self.threshold is None:
            return np.asarray(table.argmax(1), np.int64)
        return np.asarray(table[:, 0] > self.threshold, np.int64)

    def damage(self, table: NDArray[Any], clean: Ints) -> NDArray[np.float64]:
        """How far the best other class leads the clean one, on a logarithmic scale that stays finite."""
        scores, rows = widened(table), np.arange(len(table))
        with np.errstate(all="ignore"):
            if self.threshold is None:
                own = scores[rows, clean]
                scores[rows, clean] = -np.inf
                lead = scores.max(1) - own
            else:
                lead = (scores[:, 0] - self.threshold) * (1 - 2 * clean)
        lead = np.nan_to_num(lead, nan=_LARGEST_MARGIN, posinf=_LARGEST_MARGIN, neginf=-_LARGEST_MARGIN)
        return np.asarray(np.arcsinh(lead))


def clean_classes(decider: Decider, scores: NDArray[Any], numbers: Ints) -> Ints:
    """The classes of fault-free scores, for the samples with these numbers."""
    broken = np.flatnonzero(np.isnan(scores).any(1) | np.isposinf(scores).any(1))
    if len(broken):
        raise ValueError(
            f"Without any fault, the model's output for sample {numbers[broken[0]]} holds NaN or infinity. "
            "Check that sample's values and the model's weights."
        )
    return decider.predict(scores)
