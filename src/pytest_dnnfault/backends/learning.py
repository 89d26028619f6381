"""What repair needs from a framework: features, weights, and an epoch of training."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ..columns import Array
from ..data.samples import Batch
from ..errors import check_choice, check_integer, check_probability
from .norms import Anchor, Moments, Norm

# What training does to a weight: nothing, an optimizer's steps, or what the model's own code does, as to a statistic.
FROZEN = "frozen"
TRAINED = "trained"
TRACKED = "tracked"

# Probabilities are raised to this before their logarithm is taken.
SMALLEST_PROBABILITY = 1e-30
# The paper's figure.
_USUAL_SAMPLES_PER_ROUND = 4000
# A client with little data still meets other samples from one round to the next.
_USUAL_ROUNDS_PER_EPOCH = 4
# Loose enough for half precision.
_ROUNDING = 1e-2
# Larger than real logits, and within the range of half precision.
_NOISE_SIZE = 1e3


@dataclass(frozen=True)
class Training:
    """How clients train. The control trains the same way.

    Args:
        optimizer: "sgd", "adam", or a function that makes one from (parameters, learning rate).
        loss: Maps (logits, class numbers) to a number, in the model's framework. By default cross-entropy.
        learning_rate: Of the optimizer.
        momentum: Of "sgd".
        batch_size: The batches of an epoch are of even size, near this one.
        local_epochs: How often a client goes over a round's samples.
        samples_per_round: For each client. By default 4,000 or a quarter of its data, whichever is less.
    """

    optimizer: str | Callable[..., Any] = "sgd"
    loss: Callable[..., Any] | None = None
    learning_rate: float = 0.02
    momentum: float = 0.0
    batch_size: int = 64
    local_epochs: int = 1
    samples_per_round: int | None = None

    def __post_init__(self) -> None:
        if not callable(self.optimizer):
            check_choice("optimizer", self.optimizer, ("sgd", "adam"))
        if not self.learning_rate > 0:
            raise ValueError(f"learning_rate must be above 0, not {self.learning_rate!r}.")
        check_probability("momentum", self.momentum)
        check_integer("batch_size", self.batch_size, 1)
        check_integer("local_epochs", self.local_epochs, 1)
        if self.samples_per_round is not None:
            check_integer("samples_per_round", self.samples_per_round, 1)

    def samples_from(self, available: int) -> int:
        """How many samples a client uses in a round.

        Args:
            available: How many training samples the client has.
        """
        usual = max(1, min(_USUAL_SAMPLES_PER_ROUND, available // _USUAL_ROUNDS_PER_EPOCH))
        return min(available, self.samples_per_round or usual)


@dataclass(frozen=True)
class DenseHead:
    """The weights of a head. The kernel is classes by features."""

    kernel: Array
    bias: Array

    def logits(self, features: Array) -> Array:
        """A row with a score for each class, for each row of features."""
        return class_scores(features @ self.kernel.T + self.bias, "linear")


@dataclass(frozen=True)
class Lesson:
    """Some steps of training.

    Attributes:
        batches: Each with its labels.
        training: The optimizer and the loss.
        seed: For dropout and the like.
        offsets: Are added to the logits.
        anchors: One for each of the learner's `norms`, or None where there is none yet. Without the list, batch
            norm works as usual.
    """

    batches: Iterable[tuple[Batch, Array]]
    training: Training
    seed: int
    offsets: Array | None = None
    anchors: Sequence[Anchor | None] | None = None


class Learner(Protocol):
    """Works on `model` in place. It is built from the model and a probe.

    The head is the layer that makes the scores, and features are its input. Outside `train` the model is in
    inference mode, and its scores depend on nothing that `load` does not set.
    """

    model: Any
    # For a model with one score, what makes it: "linear" or "sigmoid".
    last_step: str | None

    def weights(self) -> list[Array]:
        """A copy of every floating-point weight and statistic, in a fixed order."""

    def roles(self) -> list[str]:
        """FROZEN, TRAINED or TRACKED for each weight, as the model was given."""

    def adopt(self, roles: Sequence[str]) -> None:
        """Train as a model with these roles does."""

    def norms(self) -> list[Norm]:
        """The batch norms whose statistics are not frozen."""

    def load(self, weights: Iterable[Array]) -> None:
        """Set all weights, given in that order."""

    def observe(self, batch: Batch) -> tuple[Array, Array]:
        """The features and the scores, each with one row per sample."""

    def head(self) -> DenseHead | None:
        """None unless the head is a trainable dense layer with a bias, and has one output for each score."""

    def set_head(self, head: DenseHead) -> None: ...

    def train(self, lesson: Lesson) -> list[Moments]:
        """With anchors, it returns the moments of `norms`, whose stored statistics then mean nothing."""

    def measure(self, batches: Iterable[Batch], anchors: Sequence[Anchor | None]) -> list[Moments]:
        """The moments of `norms` in inference mode. Those without an anchor use their stored statistics."""


class Learning(Protocol):
    """The part of a back end that a repair needs."""

    def scores(self, model: Any, batch: Batch) -> Array:
        """The model's own answer in inference mode, with one row per sample. It leaves the model as it was."""

    def clone(self, model: Any) -> Any:
        """A copy that shares no weight with the model."""

    def learner(self, model: Any, probe: Batch, last_step: str | None) -> Learner: ...


@dataclass(frozen=True)
class LayerCall:
    """A dense or convolution layer that has run, and what it returned."""

    layer: Any
    output: Array


# Makes values of a given shape.
Filler = Callable[[Sequence[int]], Array]
# Gives the model's scores when a layer returns a filler's values instead of its own.
Rerun = Callable[[Any, Filler], Array]


def find_head(calls: Sequence[LayerCall], scores: Array, rerun: Rerun | None = None) -> LayerCall:
    """The layer that makes the scores. The last to run may be an auxiliary head or a gate instead.

    A layer whose output equals the scores, up to a softmax, comes before the others, and a later one before an
    earlier one. With `rerun`, a layer also has to show that it can change the predicted class.
    """
    if not calls:
        raise ValueError(
            "The model has no linear or convolution layer whose input could serve as its features."
        )
    latest_first = calls[::-1]
    candidates = sorted(latest_first, key=lambda call: not _gives(call.output, scores))
    for call in candidates:
        if rerun is None or _decides(call.layer, rerun):
            return call
    return candidates[0]


def class_scores(scores: Array, last_step: str | None) -> Array:
    """One for each class. A lone score is that of class 1, as a logit or a probability."""
    if scores.shape[1] > 1 or last_step is None:
        return scores
    other = 1 - scores if last_step == "sigmoid" else np.zeros_like(scores)
    return np.hstack([other, scores])


def are_probabilities(scores: Array) -> bool:
    """Whether each row looks like the result of a softmax."""
    return bool((scores >= 0).all() and (abs(scores.sum(1) - 1) < _ROUNDING).all())


def _gives(output: Array, scores: Array) -> bool:
    if output.size != scores.size:
        return False
    output = output.reshape(scores.shape)
    return bool(np.allclose(_probabilities(output), _probabilities(scores), rtol=_ROUNDING))


def _probabilities(scores: Array) -> Array:
    wide = scores.astype(float)
    if are_probabilities(wide):
        return wide
    with np.errstate(invalid="ignore"):
        powers = np.exp(wide - wide.max(1, keepdims=True))
    return np.asarray(powers / powers.sum(1, keepdims=True))


def _decides(layer: Any, rerun: Rerun) -> bool:
    """Whether opposite outputs of the layer lead to different classes."""

    def noise(shape: Sequence[int]) -> Array:
        return np.random.default_rng(0).normal(0, _NOISE_SIZE, tuple(shape))

    one = rerun(layer, noise)
    opposite = rerun(layer, lambda shape: -noise(shape))
    return bool((one.argmax(1) != opposite.argmax(1)).any())
