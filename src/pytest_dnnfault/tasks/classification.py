"""Classification: a trial fails when the class changes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import listing
from ..frameworks.outputs import OutputChoice, named_outputs, pick_scores, usual_choice
from ..frameworks.samples import Batch, Samples, to_numpy

# Enough labelled samples to tell class scores from features, in batches that any model can hold.
_JUDGED_SAMPLES = 128
_BATCH = 8
# Another output must be right on this share of the samples more, and by this many standard errors.
_CLEAR_LEAD = 0.1
_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class Classification:
    """The model gives one score for each class, and the largest wins. One lone score means two classes.

    Args:
        output: The name or position of the scores, where the model returns several outputs.
    """

    output: OutputChoice = None

    def __post_init__(self) -> None:
        if isinstance(self.output, bool) or not isinstance(self.output, str | int | None):
            raise TypeError(f"output must be an output's name or position, not {self.output!r}.")


def check_output(call: Callable[[Batch], Any], returned: Any, samples: Samples, choice: OutputChoice) -> None:
    """Refuse to guess among the outputs that a model `returned`, unless the labels bear the guess out."""
    if choice is not None or len(list(_arrays_in(returned))) < 2:
        return
    parts = named_outputs(returned)
    if samples.labels is None:
        raise ValueError(
            f"The model has several outputs ({listing(parts)}), and nothing tells which holds class scores. "
            "Give Subject labels, or task=Classification(output=...). Only classifiers can be judged."
        )
    usual = usual_choice(returned)
    tables = [name for name, part in parts.items() if len(getattr(part, "shape", ())) == 2]
    if usual not in tables or len(tables) < 2 or parts[usual].shape[1] == 1:
        return
    right = _right_answers(call, samples, tables)
    for name in tables:
        won = np.sum(right[name] & ~right[usual])
        lost = np.sum(right[usual] & ~right[name])
        if won - lost > max(_CLEAR_LEAD * len(right[name]), _STANDARD_ERRORS * np.sqrt(won + lost)):
            raise ValueError(
                f"The model's output {usual!r} matches {right[usual].mean():.0%} of the labels, and {name!r} "
                f"matches {right[name].mean():.0%}. Choose the class scores with task=Classification(output=...)."
            )


def _arrays_in(output: Any) -> Iterator[Any]:
    for part in named_outputs(output).values():
        if part is not output:
            yield from _arrays_in(part)
        elif len(getattr(part, "shape", ())):
            yield part


def _right_answers(call: Callable[[Batch], Any], samples: Samples, names: list[str | int]) -> dict[Any, Any]:
    assert samples.labels is not None
    numbers = samples.evenly_spaced(_JUDGED_SAMPLES)
    answers: dict[str | int, list[Any]] = {name: [] for name in names}
    for start in range(0, len(numbers), _BATCH):
        rows = numbers[start : start + _BATCH]
        returned = call(samples.take(rows))
        for name in names:
            # An output that has no row for each sample matches no label.
            scores = to_numpy(pick_scores(returned, name))
            answers[name].append(scores.argmax(1) if len(scores) == len(rows) else np.full(len(rows), -1))
    return {name: np.concatenate(found) == samples.labels[numbers] for name, found in answers.items()}
