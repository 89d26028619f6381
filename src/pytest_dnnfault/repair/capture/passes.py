"""Makes observations of the passes that were recorded."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from ...backends.recorded import Labels, LossCall, Meaning, Missing, Pass, Results
from ...backends.recording import Recording, Watcher
from ...columns import Array
from ...data.conversion import to_numpy
from ...data.labels import class_numbers
from ..observation import Ints, Observation
from .binary import two_columns
from .given import GivenData, given_data
from .positions import positions_of


@dataclass(frozen=True)
class Outcome:
    """Of one pass. Both have the same rows."""

    seen: Observation
    data: GivenData | Missing


def outcomes(watcher: Watcher, recording: Recording) -> tuple[Outcome | None, Outcome | None]:
    """Of the last epoch, and of the held-out data.

    That is the latest labelled evaluation whose class counts are not the training data's, else an unlabelled one.
    """
    train = _outcome(watcher, recording.training, recording.loss_call) if recording.training else None
    unlabelled = None
    for recorded in reversed(recording.evaluations):
        # As where a constructor runs some layers to learn the size of their output.
        if recorded.model is not recording.model and not _has_labels(recorded):
            continue
        outcome = _outcome(watcher, recorded, recording.loss_call)
        if outcome.seen.labels is None:
            unlabelled = unlabelled or outcome
        elif train is None or not _same_class_counts(outcome.seen, train.seen):
            return train, outcome
    return train, unlabelled


def _outcome(watcher: Watcher, recorded: Pass, loss: LossCall | None) -> Outcome:
    """Where the samples' positions are known, it has each sample once, in the data set's order."""
    recorded.merge_repeats()
    results = watcher.results(recorded)
    is_binary = results.scores.shape[1] == 1
    if is_binary:
        results = replace(results, scores=two_columns(results, loss))
    soft = is_binary and loss is not None and loss.takes is not Meaning.QUANTITY
    labels = _labels(recorded, results, soft)
    positions = positions_of(recorded, results, labels)
    rows = np.arange(len(results.scores))
    complete = not recorded.shortened
    if positions is not None:
        # Of a sample that was drawn twice, the later row is nearer to the final model.
        positions, from_end = np.unique(positions[::-1], return_index=True)
        # A loop that went round its data set more than once has lost only repeats.
        complete = complete or len(rows) > len(positions) == positions[-1] + 1
        rows = len(rows) - 1 - from_end
    labels = None if labels is None else labels[rows]
    seen = Observation.of(results.features[rows], results.scores[rows], labels)
    return Outcome(replace(seen, positions=positions), given_data(results.inputs, rows, labels, complete))


def _has_labels(recorded: Pass) -> bool:
    return recorded.labels is not None or any(each.labels is not None for each in recorded.entries.values())


def _labels(recorded: Pass, results: Results, soft: bool) -> Ints | None:
    """Those of each call, else those of the whole pass. A `soft` label is the chance of class 1, as after smoothing."""
    shown = [each for each in results.labels if each is not None]
    if len(shown) < len(results.labels):
        if recorded.labels is None:
            return None
        shown = [recorded.labels]
    values = _true_side(shown, results.scores.argmax(1))
    if soft and values.dtype.kind == "f":
        values = values.round()
    return class_numbers(values, len(results.scores))


def _true_side(shown: Sequence[Labels], predictions: Ints) -> Array:
    """A helper that returns both labels and predictions hides which is which, but the predictions are known."""
    values = _joined(each.values for each in shown)
    if any(each.compared_with is None for each in shown) or not np.array_equal(values.ravel(), predictions):
        return values
    with suppress(TypeError, ValueError):
        return class_numbers(_joined(each.compared_with for each in shown), len(predictions))
    return values


def _joined(batches: Iterable[object]) -> Array:
    """With one row for each sample. `squeeze()` leaves a batch of one without an axis."""
    arrays = (np.atleast_1d(to_numpy(each)) for each in batches)
    return np.concatenate([array.reshape(len(array), -1) for array in arrays])


def _same_class_counts(seen: Observation, train: Observation) -> bool:
    if train.labels is None:
        return False
    return np.array_equal(np.bincount(seen.known_labels), np.bincount(train.labels))
