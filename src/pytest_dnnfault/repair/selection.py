"""ANNMD: chooses retraining samples by their likeness to differential features."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..columns import Array, Ints
from ..errors import check_integer
from .diagnosis import Diagnosis
from .observation import Observation

# The paper's mix of top-scored and random samples.
_TOP_SHARE = 0.3


def differential_features(
    seen: Observation, underfit: Sequence[int], overfit: Sequence[int]
) -> Iterator[Array]:
    """Each that these samples allow. A feature whose groups are empty is left out."""
    labels = seen.known_labels
    predictions = seen.predictions
    # The mean features of the samples of each class that are predicted rightly.
    centres = _means_by(labels, seen.features, where=predictions == labels)
    for target in (each for each in underfit if each in centres):
        others = [centres[target] - centre for other, centre in centres.items() if other != target]
        if others:
            yield _extreme(others, np.argmin)
        intruders = (predictions == target) & (labels != target)
        if intruders.any():
            yield seen.features[intruders].mean(0) - centres[target]
    for target in (each for each in overfit if each in centres):
        missed = _means_by(predictions, seen.features, where=(labels == target) & (predictions != target))
        if missed:
            yield _extreme([centre - centres[target] for centre in missed.values()], np.argmax)


def _means_by(classes: Ints, features: Array, where: Array) -> dict[int, Array]:
    return {int(each): features[where & (classes == each)].mean(0) for each in np.unique(classes[where])}


def _extreme(candidates: list[Array], pick: Callable[..., Any]) -> Array:
    """For each feature, the candidate's value that is smallest or largest in size."""
    stacked = np.array(candidates)
    chosen = pick(np.abs(stacked), axis=0, keepdims=True)
    return np.asarray(np.take_along_axis(stacked, chosen, axis=0)[0])


def likeness(features: Array, target: Array) -> Array:
    """The sum of five measures, each scaled to [0, 1] with 1 for the most alike."""
    gaps = np.abs(features - target)
    squares = gaps * gaps
    tiny = np.finfo(gaps.dtype).tiny
    distances = [
        (gaps / np.maximum(np.abs(features) + np.abs(target), tiny)).sum(1),  # Canberra
        -(features @ target) / np.maximum(np.linalg.norm(features, axis=1), tiny),  # cosine
        np.sqrt(squares.sum(1)),  # Euclidean
        gaps.sum(1),  # Manhattan
        np.cbrt(np.einsum("ij,ij->i", squares, gaps)),  # Minkowski, of order 3
    ]
    return np.asarray(sum((each.max() - each) / max(np.ptp(each), tiny) for each in distances))


def choose(
    seen: Observation, underfit: Sequence[int], overfit: Sequence[int], count: int, rng: np.random.Generator
) -> Ints:
    """Three tenths from the top of each differential feature's ranking in turn, and the rest at random."""
    order = rng.permutation(len(seen.features))
    scores = [likeness(seen.features, target) for target in differential_features(seen, underfit, overfit)]
    if not scores:
        return order[:count]
    # Sorting an order again gives each sample's rank in it.
    ranks = [np.argsort(np.argsort(-score, kind="stable")) for score in scores]
    top = np.argsort(np.min(ranks, axis=0), kind="stable")[: round(_TOP_SHARE * count)]
    others = order[~np.isin(order, top)]
    return np.concatenate([top, others[: count - len(top)]])


def select_samples(seen: Observation, diagnosis: Diagnosis, count: int, *, seed: int = 0) -> Ints:
    """The positions in the script's data set of the samples that ANNMD would retrain on, top-scored first.

    Args:
        seen: `train` or `held_out` of a capture.
        diagnosis: From that capture's `diagnose()`.
        count: How many samples to choose.
        seed: For the share that is chosen at random.
    """
    count = check_integer("count", count, 1, len(seen.known_labels))
    if seen.positions is None:
        raise ValueError(
            "It is not known where in the script's data set these samples came from. Let the script take its "
            "batches from a DataLoader, or as inputs[rows] and labels[rows] from arrays that it leaves as they are."
        )
    underfit = diagnosis.numbers(diagnosis.underfit)
    overfit = diagnosis.numbers(diagnosis.overfit)
    return seen.positions[choose(seen, underfit, overfit, count, np.random.default_rng(seed))]
