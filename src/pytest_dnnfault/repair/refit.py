"""The mathematics of refitting the head, from sums that clients can add up while encrypted.

Linear discriminant analysis offers a start in closed form. Logistic regression then improves the best start with exact
gradients of the pooled loss, which label skew cannot bias.

Each is a correction to the present head: a matrix with a row for each class, whose last column is for the bias.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.optimize import LbfgsInvHessProduct
from scipy.special import log_softmax

from ..backends.learning import DenseHead
from ..columns import Array, Ints, Mask
from .observation import Observation, offsets_without
from .transport.wire import travels

# The scatter matrix grows with the square of the width, so wider features are projected down to this.
WIDTH = 512
# The share of the mean variance that is added in every direction, so that none with little is blown up.
SHRINKAGE = 1e-2
# With few samples for their width, a discriminant needs far more.
SHRINKAGES = (SHRINKAGE, 1.0)
# Keeps divisors away from zero.
_TINY = 1e-12
# The length of a first step in whitened coordinates, before any curvature is known.
_FIRST_SCALE = 2.0


@travels
@dataclass(frozen=True)
class FeatureView:
    """The features as a correction sees them.

    Attributes:
        projection: Makes them few enough, if they are not.
        samples: Of all clients together.
        left_out: The classes that no client has. The loss would only suppress them, so they are not in it.
    """

    projection: Array | None
    samples: int
    left_out: Mask

    def of(self, seen: Observation) -> Array:
        """A row of features for each sample."""
        features = seen.features
        if self.projection is not None:
            features = features @ self.projection
        return np.asarray(features, float)

    def centred(self, head: DenseHead) -> Array:
        """The head in the form of a correction. What all classes have in common decides nothing, and is taken out."""
        kernel = head.kernel if self.projection is None else head.kernel @ self.projection
        rows = np.column_stack([kernel, head.bias])
        if len(rows) == 1:
            rows = np.vstack([np.zeros_like(rows), rows])
        return np.asarray(rows - rows[~self.left_out].mean(0))

    def corrected(self, head: DenseHead, correction: Array) -> DenseHead:
        """The layer that adds to the head's scores what `correction` makes of this view."""
        if len(head.bias) == 1:
            # A lone score is the lead of class 1 over class 0.
            correction = np.diff(correction, axis=0)
        kernel = correction[:, :-1]
        if self.projection is not None:
            kernel = kernel @ self.projection.T
        return DenseHead(head.kernel + kernel, head.bias + correction[:, -1])


@dataclass(frozen=True)
class FeatureSums:
    """Each is divided by the number of all samples. `scatter` is the upper triangle of the second moments."""

    by_class: Array
    scatter: Array

    @property
    def mean(self) -> Array:
        return np.asarray(self.by_class.sum(0))

    @cached_property
    def covariance(self) -> Array:
        upper = np.zeros((len(self.mean), len(self.mean)))
        upper[np.triu_indices(len(upper))] = self.scatter
        return np.asarray(upper + np.triu(upper, 1).T - np.outer(self.mean, self.mean))


@dataclass(frozen=True)
class LossSums:
    """The mean cross-entropy, and its gradient with respect to the correction."""

    value: Array
    gradient: Array


def projection(kernel: Array, seed: int) -> Array | None:
    """Orthonormal columns that span the present head's main directions, filled up with random ones."""
    width = kernel.shape[1]
    if width <= WIDTH:
        return None
    own = np.linalg.svd(kernel.astype(float), full_matrices=False).Vh[:WIDTH].T
    filler = np.random.default_rng(seed).normal(size=(width, WIDTH - own.shape[1]))
    return np.asarray(np.linalg.qr(np.hstack([own, filler])).Q, np.float32)


def feature_sums(seen: Observation, view: FeatureView) -> FeatureSums:
    """One client's share."""
    features = view.of(seen)
    scatter = (features.T @ features)[np.triu_indices(features.shape[1])]
    by_class = np.zeros((seen.classes, features.shape[1]))
    np.add.at(by_class, seen.known_labels, features)
    return FeatureSums(by_class / view.samples, scatter / view.samples)


def loss_sums(seen: Observation, view: FeatureView, head: DenseHead) -> LossSums:
    """One client's share."""
    logs = log_softmax(head.logits(seen.features) + offsets_without(view.left_out), axis=1)
    at_labels = (np.arange(len(logs)), seen.known_labels)
    errors = np.exp(logs)
    errors[at_labels] -= 1
    gradient = np.column_stack([errors.T @ view.of(seen), errors.sum(0)])
    return LossSums(-logs[at_labels].sum() / view.samples, gradient / view.samples)


def whitener(sums: FeatureSums) -> Array:
    """A matrix that whitens features with a 1 appended."""
    (root,) = _inverse_roots(sums.covariance, [SHRINKAGE])
    return np.block([[root, np.zeros((len(root), 1))], [-sums.mean @ root, 1]])


def _inverse_roots(covariance: Array, shrinkages: Sequence[float]) -> list[Array]:
    """Times its own transpose, each is the inverse of the covariance with that shrinkage."""
    variances, axes = np.linalg.eigh(covariance)
    variances = np.maximum(variances, 0)
    return [axes / np.sqrt(variances + each * variances.mean() + _TINY) for each in shrinkages]


def discriminants(
    head: DenseHead, view: FeatureView, sums: FeatureSums, counts: Ints, shrinkages: Sequence[float]
) -> list[Array]:
    """For each shrinkage, the correction that turns the head into that of linear discriminant analysis."""
    present = ~view.left_out
    priors = counts[present] / counts.sum()
    offsets = sums.by_class[present] / priors[:, None] - sums.mean
    given = view.centred(head)[present]
    corrections = []
    for root in _inverse_roots(sums.covariance - offsets.T * priors @ offsets, shrinkages):
        kernel = offsets @ root @ root.T
        bias = np.log(priors) - (kernel * (offsets / 2 + sums.mean)).sum(1)
        rows = np.column_stack([kernel, bias])
        correction = np.zeros((len(counts), rows.shape[1]), np.float32)
        correction[present] = rows - rows.mean(0) - given
        corrections.append(correction)
    return corrections


def keeping_left_out(correction: Array, head: DenseHead, view: FeatureView, sums: FeatureSums) -> Array:
    """A correction sharpens the scores of the classes in the loss, which would drown the others out.

    So this one sharpens those as much.
    """
    present = ~view.left_out
    if present.all() or present.sum() < 2:
        return correction
    given = view.centred(head)

    def spread(rows: Array) -> float:
        return float(np.sqrt(np.sum(rows[present, :-1] @ sums.covariance * rows[present, :-1]) + _TINY))

    growth = spread(given + correction) / spread(given) - 1
    return np.where(present[:, None], correction, growth * given).astype(correction.dtype)


class Descent:
    """L-BFGS in whitened coordinates. Each loss costs an exchange, so there is no line search.

    Find the loss of `trial`, and give it to `advance`. A step that does not help is halved, but still
    teaches the curvature.
    """

    def __init__(self, start: Array, whitener: Array) -> None:
        self.trial = start
        self._whitener = whitener
        # The best correction so far, with its loss and its whitened gradient.
        self._best = self.trial
        self._loss = np.inf
        self._slope = np.zeros(self.trial.size)
        # From that one to `trial`.
        self._step = np.zeros(self.trial.size)
        self._shrink = 1.0
        # Earlier steps, and how each changed the slope.
        self._steps = np.empty((0, self.trial.size))
        self._changes = np.empty((0, self.trial.size))
        self._scale = _FIRST_SCALE

    def advance(self, loss: LossSums) -> None:
        """Take in the loss of `trial`, and move `trial` on."""
        change = (loss.gradient @ self._whitener).ravel() - self._slope
        curvature = self._step @ change
        if curvature > _TINY:
            self._steps = np.vstack([self._steps, self._step])
            self._changes = np.vstack([self._changes, change])
            self._scale = curvature / (change @ change)
        if loss.value < self._loss:
            self._best = self.trial
            self._loss = float(loss.value)
            self._slope = self._slope + change
            self._shrink = 1.0
        else:
            self._shrink /= 2
        inverse_hessian = LbfgsInvHessProduct(self._steps, self._changes * self._scale)
        self._step = -self._shrink * self._scale * inverse_hessian.matvec(self._slope)
        step = self._step.reshape(self._best.shape) @ self._whitener.T
        self.trial = (self._best + step).astype(np.float32)
