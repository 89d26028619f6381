"""A client's side of a repair: it carries out a request on its own data."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..backends.learning import Learner, Training
from ..columns import Array
from ..data.samples import Batch, Samples
from ..digests import arrays_digest
from . import refit, selection
from .copying import load_weights, new_learner, weights_of
from .federation import Client, labelled
from .observation import Ints, Observation, labels_of, observe, tally
from .replies import Census, HeadTrial, Update, Validation, to_arrays
from .requests import Request, SumFeatures, TakeCensus, Train, TryHead, Validate
from .sampling import Balanced, Ranked, Uniform
from .transport.node import Seat

# One sample in so many is set aside, where a client gives no validation data.
_SET_ASIDE = 5
# Keeps the logarithm of features that are all zero finite.
_TINY_FEATURE = 1e-30
# How many seeds there are that every framework takes.
_SEEDS = 2**31


@dataclass
class Split:
    """Some rows of a data set. Successive requests often bring the same weights, so it keeps what it last saw."""

    samples: Samples
    rows: Ints
    _seen: dict[str, Observation] = field(default_factory=dict)

    def observed(self, learner: Learner, weights: Array) -> Observation:
        """`learner` has these weights."""
        digest = arrays_digest([("weights", weights)])
        if digest not in self._seen:
            self._seen = {digest: observe(learner, self.samples, self.rows)}
        return self._seen[digest]


class Participant:
    """`learner` may be shared by the clients of one process, since every request brings its weights."""

    def __init__(
        self, model: Any, client: Client, training: Training | None = None, learner: Learner | None = None
    ) -> None:
        self._own_training = training
        self._has_validation_data = client.validation is not None
        self._train_split, self._validation_split = _splits(client, model)
        self._learner = learner or new_learner(model, self._train_split.samples)

    def answer(self, request: Request[Any], seat: Seat) -> dict[str, Array]:
        """This client's term of the sum of all replies."""
        load_weights(self._learner, request.weights)
        return to_arrays(self._reply(request, seat))

    def _reply(self, request: Request[Any], seat: Seat) -> object:
        match request:
            case TakeCensus():
                return self._take_census(request, seat)
            case Validate():
                return self._validate(request, seat)
            case Train():
                return self._train(request, seat)
            case SumFeatures():
                return refit.feature_sums(self._on_training_data(request), request.view)
            case TryHead():
                return self._try_head(request, seat)
        raise TypeError(f"It does not know a request of type {type(request).__name__}.")

    def _take_census(self, request: TakeCensus, seat: Seat) -> Census:
        if request.known_answer is not None:
            request.known_answer.confirm(self._learner)
        training = self._training(request.training)
        return Census(
            validation=self._validate(request, seat),
            training_tally=self._on_training_data(request).tally(),
            samples_per_round=np.array(training.samples_from(len(self._train_split.rows))),
            clients_with_validation_data=np.array(int(self._has_validation_data)),
        )

    def _validate(self, request: Request[Any], seat: Seat) -> Validation:
        seen = self._validation_split.observed(self._learner, request.weights)
        return _validation(seen, seen.predictions, seat)

    def _try_head(self, request: TryHead, seat: Seat) -> HeadTrial:
        seen = self._validation_split.observed(self._learner, request.weights)
        predictions = refit.logits(request.view.of(seen), request.head).argmax(1)
        loss = refit.loss_sums(self._on_training_data(request), request.view, request.head)
        return HeadTrial(_validation(seen, predictions, seat), loss)

    def _train(self, request: Train, seat: Seat) -> Update:
        validation = self._validate(request, seat)
        training = self._training(request.training)
        rng = np.random.default_rng([*request.seed, seat.position])
        rows = self._train_split.rows
        count = training.samples_from(len(rows))
        offsets = None
        training_tally = None
        match sampling := request.sampling:
            case Uniform():
                chosen = rng.permutation(len(rows))[:count]
            case Ranked():
                seen = self._on_training_data(request)
                chosen = selection.choose(seen, sampling.underfit, sampling.overfit, count, rng)
                training_tally = seen.tally()
            case Balanced():
                labels = labels_of(self._train_split.samples)[rows]
                chosen = sampling.choose(labels, count, rng)
                offsets = sampling.offsets(labels)
        seed = int(rng.integers(_SEEDS))
        self._learner.train(self._batches(rows[chosen], training, rng), training, offsets, seed)
        change = weights_of(self._learner).astype(float) - request.weights
        share_of_round = count / request.samples_per_round
        return Update(validation, change * share_of_round, training_tally)

    def _batches(
        self, rows: Ints, training: Training, rng: np.random.Generator
    ) -> Iterator[tuple[Batch, Array]]:
        """Of even size: a last one of a few samples would jolt the weights just before they are sent."""
        samples = self._train_split.samples
        labels = labels_of(samples)
        steps = max(1, round(len(rows) / training.batch_size))
        for _ in range(training.local_epochs):
            for batch in np.array_split(rng.permutation(rows), steps):
                yield samples.take(batch), labels[batch]

    def _on_training_data(self, request: Request[Any]) -> Observation:
        return self._train_split.observed(self._learner, request.weights)

    def _training(self, sent: Training | None) -> Training:
        training = self._own_training or sent
        if training is None:
            raise ValueError("Functions do not travel to clients. Its loader must return the Training too.")
        return training


def _splits(client: Client, model: Any) -> tuple[Split, Split]:
    """For training, and for validation."""
    data = labelled(client.train, model, "Its training data")
    if client.validation is not None:
        validation = labelled(client.validation, model, "Its validation data")
        return Split(data, np.arange(len(data))), Split(validation, np.arange(len(validation)))
    if len(data) < 2:
        raise ValueError("It needs at least two samples, to set some aside for validation.")
    rows = np.random.default_rng(0).permutation(len(data))
    aside = max(1, len(data) // _SET_ASIDE)
    return Split(data, rows[aside:]), Split(data, rows[:aside])


def _validation(seen: Observation, predictions: Ints, seat: Seat) -> Validation:
    by_class = tally(predictions, seen.known_labels, seen.classes)
    own_column = np.arange(seat.clients) == seat.position
    return Validation(
        tally_by_class=by_class,
        tally_by_client=np.outer(by_class.sum(1), own_column),
        log2_largest_feature_by_client=own_column * np.log2(np.abs(seen.features).max() + _TINY_FEATURE),
    )
