"""The mathematics of fitting the head anew, from sums that clients can add up while encrypted.

Linear discriminant analysis gives a start in closed form. Logistic regression then improves it with
exact gradients of the pooled loss, which label skew cannot bias.

Here a head is one matrix with a row for each class, whose last column is the bias.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import LbfgsInvHessProduct
from scipy.special import log_softmax

from ..backends.learning import DenseHead
from ..columns import Array
from .observation import Ints, Observation
from .transport.wire import travels

# The scatter matrix grows with the square of the width, so wider features are projected down to this.
WIDTH = 512
# The share of the mean variance that is added in every direction, so that none with little is blown up.
SHRINKAGE = 1e-2
# Keeps divisors away from zero.
_TINY = 1e-12
# The length of a first step in whitened coordinates, before any curvature is known.
_FIRST_SCALE = 2.0


@travels
@dataclass(frozen=True)
class FeatureView:
    """The features as a refit sees them: few enough, and small enough to encrypt their sums."""

    projection: Array | None
    scale: float
    # Of all clients together. Sums are divided by it, which keeps them small too.
    samples: int

    def of(self, seen: Observation) -> Array:
        """A row of features for each sample."""
        features = seen.features
        if self.projection is not None:
            features = features @ self.projection
        return np.asarray(features.astype(float) / self.scale)

    def dense(self, head: Array) -> DenseHead:
        """The layer that does to the features themselves what `head` does to this view."""
        kernel = head[:, :-1]
        if self.projection is not None:
            kernel = kernel @ self.projection.T
        return DenseHead(kernel / self.scale, head[:, -1])


@dataclass(frozen=True)
class FeatureSums:
    """`scatter` is the upper triangle of the features' second moments."""

    by_class: Array
    scatter: Array


@dataclass(frozen=True)
class LossSums:
    """The mean cross-entropy, and its gradient with respect to the head."""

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


def logits(features: Array, head: Array) -> Array:
    """A row of the head's scores for each row of features."""
    return np.asarray(features @ head[:, :-1].T + head[:, -1])


def feature_sums(seen: Observation, view: FeatureView) -> FeatureSums:
    """One client's share."""
    features = view.of(seen)
    width = features.shape[1]
    by_class = np.zeros((seen.classes, width))
    np.add.at(by_class, seen.known_labels, features)
    scatter = (features.T @ features)[np.triu_indices(width)]
    return FeatureSums(by_class / view.samples, scatter / view.samples)


def loss_sums(seen: Observation, view: FeatureView, head: Array) -> LossSums:
    """One client's share."""
    features = view.of(seen)
    logs = log_softmax(logits(features, head), axis=1)
    at_labels = (np.arange(len(features)), seen.known_labels)
    errors = np.exp(logs)
    errors[at_labels] -= 1
    gradient = np.column_stack([errors.T @ features, errors.sum(0)])
    return LossSums(-logs[at_labels].sum() / view.samples, gradient / view.samples)


def discriminant(sums: FeatureSums, counts: Ints) -> tuple[Array, Array]:
    """The head of linear discriminant analysis, and a matrix that whitens features with a 1 appended.

    Every class needs samples.
    """
    priors = counts / counts.sum()
    means = sums.by_class / priors[:, None]
    centre = priors @ means
    width = len(centre)

    upper = np.zeros((width, width))
    upper[np.triu_indices(width)] = sums.scatter
    within_classes = upper + np.triu(upper, 1).T - means.T @ sums.by_class
    variances, axes = np.linalg.eigh(within_classes)
    variances = np.maximum(variances, 0)
    # root @ root.T is the inverse of the covariance.
    root = axes / np.sqrt(variances + SHRINKAGE * variances.mean() + _TINY)

    kernel = (means - centre) @ root @ root.T
    bias = np.log(priors) - (kernel * (means + centre)).sum(1) / 2
    whitener = np.block([[root, np.zeros((width, 1))], [-centre @ root, 1]])
    return np.column_stack([kernel, bias]), whitener


class Descent:
    """L-BFGS in whitened coordinates. Each loss costs an exchange, so there is no line search.

    Find the loss of `trial`, and give it to `advance`. A step that does not help is halved, but still
    teaches the curvature.
    """

    def __init__(self, head: Array, whitener: Array) -> None:
        self.trial = head
        self._whitener = whitener
        # The best head so far, with its loss and its whitened gradient.
        self._head = head
        self._loss = np.inf
        self._slope = np.zeros(head.size)
        # From that head to `trial`.
        self._step = np.zeros(head.size)
        self._shrink = 1.0
        # Earlier steps, and how each changed the slope.
        self._steps = np.empty((0, head.size))
        self._changes = np.empty((0, head.size))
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
            self._head = self.trial
            self._loss = float(loss.value)
            self._slope = self._slope + change
            self._shrink = 1.0
        else:
            self._shrink /= 2
        inverse_hessian = LbfgsInvHessProduct(self._steps, self._changes * self._scale)
        self._step = -self._shrink * self._scale * inverse_hessian.matvec(self._slope)
        self.trial = self._head + self._step.reshape(self._head.shape) @ self._whitener.T
