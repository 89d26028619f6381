"""A client's training during a repair."""

from collections.abc import Callable, Sequence

import numpy as np

from ..backends.learning import FROZEN, Learner, Lesson, Training
from ..backends.norms import Anchor, Moments
from ..columns import Array, Ints
from . import selection
from .observation import Observation, labels_of, offsets_without
from .replies import Statistics, Update
from .requests import Measure, Train
from .sampling import Ranked, Sampling, Uniform
from .schedule import batches_by_part
from .splits import Splits

# How many seeds there are that every framework takes.
_SEEDS = 2**31
# Enough for batch norm's statistics.
_MEASURED_SAMPLES = 256
# What a class that a client lacks weighs in its softmax, against one that all clients have alike. At 0, no
# client would learn features that tell its classes from the others'.
_FOREIGN_WEIGHT = 0.5


class Trainer:
    """Each method is given the weights that `learner` has. `seen` shows that model on the training rows.

    Attributes:
        samples_per_round: This client's.
    """

    def __init__(
        self, learner: Learner, splits: Splits, training: Training, seen: Callable[[], Observation]
    ) -> None:
        self._learner = learner
        self._split = splits.training
        self._training = training
        self._seen = seen
        self._users_choice = splits.chosen
        usual = training.samples_from(len(self._split.rows))
        self.samples_per_round = usual if splits.chosen is None else len(splits.chosen)
        self._parts: list[list[Ints]] = []
        # What each batch norm last got here. The weights hold the same for all clients together.
        self._moments: Sequence[Moments | None] = [None] * len(learner.norms())

    def train(self, request: Train, weights: list[Array], position: int) -> Update:
        """`position` is the client's in the roster."""
        rng = np.random.default_rng([*request.seed, request.part, position])
        if request.part == 0:
            rows = self._split.rows[self._chosen(request.sampling, rng)]
            self._parts = batches_by_part(rows, self._training, request.parts, rng)
        samples = self._split.samples
        labels = labels_of(samples)
        lesson = Lesson(
            batches=((samples.take(rows), labels[rows]) for rows in self._parts[request.part]),
            training=self._training,
            seed=int(rng.integers(_SEEDS)),
            offsets=None if request.class_counts is None else self._offsets(request.class_counts),
            anchors=None if request.class_counts is None else self._anchors(weights),
        )
        moments = self._learner.train(lesson)
        share = self.samples_per_round / request.samples_per_round
        change = [
            _share_of_change(new, old, share)
            for new, old, role in zip(self._learner.weights(), weights, self._learner.roles(), strict=True)
            if role != FROZEN
        ]
        return Update(change, self._noted(moments, share))

    def measure(self, request: Measure, weights: list[Array]) -> Statistics:
        """On the same samples each time."""
        rng = np.random.default_rng(0)
        rows = rng.permutation(self._split.rows)[:_MEASURED_SAMPLES]
        (batches,) = batches_by_part(rows, Training(), 1, rng)
        moments = self._learner.measure(map(self._split.samples.take, batches), self._anchors(weights))
        return self._noted(moments, self.samples_per_round / request.samples_per_round)

    def _chosen(self, sampling: Sampling, rng: np.random.Generator) -> Ints:
        """Positions among the training rows."""
        count = self.samples_per_round
        # The control's samples are random, whatever the user chose.
        if isinstance(sampling, Uniform):
            return rng.permutation(len(self._split.rows))[:count]
        if self._users_choice is not None:
            return self._users_choice
        if isinstance(sampling, Ranked):
            return selection.choose(self._seen(), sampling.underfit, sampling.overfit, count, rng)
        return sampling.choose(self._split.labels, count, rng)

    def _offsets(self, class_counts: Ints) -> Array:
        """With its own class shares in the softmax, a client teaches the model little of its skew."""
        own = np.bincount(self._split.labels, minlength=len(class_counts))
        shares = own / np.maximum(class_counts, 1) + _FOREIGN_WEIGHT * own.sum() / class_counts.sum()
        return np.asarray(np.log(shares) + offsets_without(class_counts == 0))

    def _anchors(self, weights: list[Array]) -> list[Anchor | None]:
        return [
            own.anchor(norm, weights) if own else None
            for own, norm in zip(self._moments, self._learner.norms(), strict=True)
        ]

    def _noted(self, moments: list[Moments], share: float) -> Statistics:
        if moments:
            self._moments = [new or old for new, old in zip(moments, self._moments, strict=True)]
        return Statistics([each.weighing(share).sums for each in moments])


def _share_of_change(new: Array, old: Array, share: float) -> Array:
    """Zero wherever the two are equal, as at the minus infinity of an attention mask."""
    with np.errstate(invalid="ignore"):
        change = np.asarray(np.subtract(new, old, dtype=np.result_type(old, np.float32)))
    if np.isnan(change).any():
        change[new == old] = 0
    change *= share
    return change
