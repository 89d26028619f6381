"""Makes observations of the passes that were recorded."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ...backends.recording import Labels, Pass, Recording, Results, Watcher
from ...columns import Array
from ...data.conversion import to_numpy
from ...data.labels import class_numbers
from ..observation import Ints, Observation
from .positions import positions_of


def observations(watcher: Watcher, recording: Recording) -> tuple[Observation | None, Observation | None]:
    """Of the last epoch, and of the held-out data.

    That is the latest labelled evaluation whose class counts are not the training data's, else an unlabelled one.
    """
    train = _observation(watcher, recording.training) if recording.training else None
    unlabelled = None
    for recorded in reversed(recording.evaluations):
        # As where a constructor runs some layers to learn the size of their output.
        if recorded.model is not recording.model and not _has_labels(recorded):
            continue
        seen = _observation(watcher, recorded)
        if seen.labels is None:
            unlabelled = unlabelled or seen
        elif not _same_class_counts(seen, train):
            return train, seen
    return train, unlabelled


def _observation(watcher: Watcher, recorded: Pass) -> Observation:
    """Where the samples' positions are known, it has each sample once, in the data set's order."""
    results = watcher.results(recorded)
    labels = _labels(recorded, results)
    positions = positions_of(recorded, results, labels)
    if positions is None:
        return Observation.of(results.features, results.scores, labels)
    # Of a sample that was drawn twice, the later row is nearer to the final model.
    distinct, from_end = np.unique(positions[::-1], return_index=True)
    rows = len(positions) - 1 - from_end
    seen = Observation.of(
        results.features[rows], results.scores[rows], None if labels is None else labels[rows]
    )
    return replace(seen, positions=distinct)


def _has_labels(recorded: Pass) -> bool:
    return recorded.labels is not None or any(each.labels is not None for each in recorded.entries.values())


def _labels(recorded: Pass, results: Results) -> Ints | None:
    """Those of each call, else those of the whole pass."""
    shown = [each for each in results.labels if each is not None]
    if len(shown) < len(results.labels):
        if recorded.labels is None:
            return None
        shown = [recorded.labels]
    return class_numbers(_true_side(shown, results.scores.argmax(1)), len(results.scores))


def _true_side(shown: Sequence[Labels], predictions: Ints) -> Array:
    """A helper that returns both labels and predictions hides which is which, but the predictions are known."""
    values = np.concatenate([to_numpy(each.values) for each in shown])
    if any(each.compared_with is None for each in shown) or not np.array_equal(values.ravel(), predictions):
        return values
    with suppress(TypeError, ValueError):
        others = np.concatenate([to_numpy(each.compared_with) for each in shown])
        return class_numbers(others, len(predictions))
    return values


def _same_class_counts(seen: Observation, train: Observation | None) -> bool:
    if train is None or train.labels is None:
        return False
    return np.array_equal(np.bincount(seen.known_labels), np.bincount(train.labels))
