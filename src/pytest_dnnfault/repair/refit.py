"""Fits the last layer anew on all clients' features, from sums that they can add up while encrypted.

Linear discriminant analysis gives a start in closed form. Logistic regression then improves it with
exact gradients of the pooled loss, which label skew cannot bias.
"""

from collections.abc import Generator

import numpy as np
from scipy.optimize import LbfgsInvHessProduct
from scipy.special import log_softmax

from ..analysis.intervals import Ints
from ..frameworks.learning import Array

# The scatter matrix grows with the square of the width, so wider features are projected down to this.
WIDTH = 512
SHRINKAGE = 1e-2


def projection(kernel: Array, seed: int) -> Array | None:
    """Orthonormal columns that span the present head's main directions, filled up with random ones."""
    if kernel.shape[1] <= WIDTH:
        return None
    own = np.linalg.svd(kernel.astype(float), full_matrices=False)[2][:WIDTH].T
    filler = np.random.default_rng(seed).normal(size=(len(own), WIDTH - own.shape[1]))
    return np.asarray(np.linalg.qr(np.hstack([own, filler]))[0], np.float32)


def feature_sums(features: Array, labels: Ints, classes: int, total: int) -> dict[str, Array]:
    """One client's part of the class sums and the scatter matrix, over `total` samples in all."""
    wide = features.astype(float)
    sums = np.zeros((classes, wide.shape[1]))
    np.add.at(sums, labels, wide)
    return {"sums": sums / total, "scatter": (wide.T @ wide)[np.triu_indices(wide.shape[1])] / total}


def loss_sums(features: Array, labels: Ints, head: Array, total: int) -> dict[str, Array]:
    """One client's part of the mean cross-entropy and its gradient. A head's last column is its bias."""
    logs, rows = log_softmax(features @ head[:, :-1].T + head[:, -1], axis=1), np.arange(len(labels))
    errors = np.exp(logs)
    errors[rows, labels] -= 1
    gradient = np.column_stack([errors.T @ features, errors.sum(0)])
    return {"loss": -logs[rows, labels].sum(keepdims=True) / total, "gradient": gradient / total}


def discriminant(sums: Array, scatter: Array, counts: Ints) -> tuple[Array, Array]:
    """The head of linear discriminant analysis, and a matrix that whitens features with a 1 appended.

    Every class needs samples.
    """
    priors, width = counts / counts.sum(), sums.shape[1]
    means, moments = sums / priors[:, None], np.zeros((width, width))
    moments[np.triu_indices(width)] = scatter
    variances, axes = np.linalg.eigh(moments + np.triu(moments, 1).T - means.T @ sums)
    variances = np.maximum(variances, 0)
    root, centre = axes / np.sqrt(variances + SHRINKAGE * variances.mean() + 1e-12), priors @ means
    kernel = (means - centre) @ root @ root.T
    bias = np.log(priors) - (kernel * (means + centre)).sum(1) / 2
    whitener = np.block([[root, np.zeros((width, 1))], [-centre @ root, 1]])
    return np.column_stack([kernel, bias]), whitener


def descent(head: Array, whitener: Array) -> Generator[Array, tuple[float, Array], None]:
    """L-BFGS in whitened coordinates, without end: it yields heads, and is sent each one's loss and gradient."""
    loss, gradient = yield head
    slope, scale, shrink = (gradient @ whitener).ravel(), 2.0, 1.0
    steps, changes = np.empty((0, slope.size)), np.empty((0, slope.size))
    while True:
        step = -shrink * scale * LbfgsInvHessProduct(steps, changes * scale).matvec(slope)
        trial = head + step.reshape(head.shape) @ whitener.T
        new_loss, gradient = yield trial
        change = (gradient @ whitener).ravel() - slope
        if step @ change > 1e-12:
            steps, changes = np.vstack([steps, step]), np.vstack([changes, change])
            scale = step @ change / (change @ change)
        if new_loss < loss:
            head, loss, slope, shrink = trial, new_loss, slope + change, 1.0
        else:
            shrink /= 2
