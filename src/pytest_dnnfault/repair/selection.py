"""ANNMD: chooses retraining samples by their likeness to differential features."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..analysis.intervals import Ints
from ..errors import check_integer
from ..frameworks.learning import Array
from .diagnosis import Diagnosis
from .observation import Observation

_TOP_SHARE = 0.3


def differential_features(
    seen: Observation, underfit: Sequence[int], overfit: Sequence[int]
) -> Iterator[Array]:
    """Each that these samples allow. A feature whose groups are empty is left out."""
    labels, predictions = seen.known_labels, seen.predictions

    def mean(rows: Array) -> Array | None:
        return seen.features[rows].mean(0) if rows.any() else None

    def extreme(candidates: list[Array], largest: bool) -> Array:
        stacked = np.array(candidates)
        chosen = np.abs(stacked).argmax(0) if largest else np.abs(stacked).argmin(0)
        return np.asarray(np.take_along_axis(stacked, chosen[None], 0)[0])

    right = {
        int(c): m for c in np.unique(labels) if (m := mean((labels == c) & (predictions == c))) is not None
    }
    for target in (each for each in underfit if each in right):
        if others := [right[target] - centre for other, centre in right.items() if other != target]:
            yield extreme(others, largest=False)
        if (mistaken := mean((predictions == target) & (labels != target))) is not None:
            yield mistaken - right[target]
    for target in (each for each in overfit if each in right):
        missed = (labels == target) & (predictions != target)
        wrong = [seen.features[missed & (predictions == k)].mean(0) for k in np.unique(predictions[missed])]
        if wrong:
            yield extreme([centre - right[target] for centre in wrong], largest=True)


def likeness(features: Array, target: Array) -> Array:
    """The sum of five measures, each scaled to [0, 1] with 1 for the most alike."""
    gaps = np.abs(features - target)
    squares, tiny = gaps * gaps, np.finfo(gaps.dtype).tiny
    distances = [
        (gaps / np.maximum(np.abs(features) + np.abs(target), tiny)).sum(1),  # Canberra
        -(features @ target) / np.maximum(np.linalg.norm(features, axis=1), tiny),  # cosine
        np.sqrt(squares.sum(1)),  # Euclidean
        gaps.sum(1),  # Manhattan
        np.cbrt(np.einsum("ij,ij->i", squares, gaps)),  # Minkowski, of order 3
    ]
    return np.asarray(sum((d.max() - d) / max(np.ptp(d), tiny) for d in distances))


def choose(
    seen: Observation, underfit: Sequence[int], overfit: Sequence[int], count: int, rng: np.random.Generator
) -> Ints:
    """Three tenths from the top of each differential feature's ranking in turn, and the rest at random."""
    order = rng.permutation(len(seen.features))
    scores = [likeness(seen.features, target) for target in differential_features(seen, underfit, overfit)]
    if not scores:
        return order[:count]
    best_rank = np.min([np.argsort(np.argsort(-score, kind="stable")) for score in scores], axis=0)
    top = np.argsort(best_rank, kind="stable")[: round(_TOP_SHARE * count)]
    return np.concatenate([top, order[~np.isin(order, top)][: count - len(top)]])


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
