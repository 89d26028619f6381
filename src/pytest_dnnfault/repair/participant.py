"""A client's side of a repair: it carries out a request on its own data."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ..backends.bounds import Place
from ..backends.learning import DenseHead, Training
from ..columns import Array, Ints
from ..subject.subject import Subject
from . import refit
from .copying import Replica, weight_digests
from .leaks import LeakCheck
from .observation import Observation, observe, tally
from .parties import Client
from .ranges import levels_passed
from .replies import Census, Extremes, HeadTrial, Lacking, Tallies, Validation, to_arrays
from .requests import (
    CompareWeights,
    Errand,
    Examine,
    FindRanges,
    Measure,
    Request,
    SumFeatures,
    TakeCensus,
    Train,
    TryHead,
    Validate,
)
from .schedule import MOST_EXCHANGES, exchanges_for
from .splits import Split, Splits
from .trainer import Trainer
from .transport.node import Seat


@dataclass(frozen=True)
class _Refit:
    """All that the trials of a head need, so that they do without the model."""

    view: refit.FeatureView
    head: DenseHead
    training: Observation
    validation: Observation


class Participant:
    """The clients of one process share a `replica`, so each keeps the weights, and loads them for a request."""

    # Set by the census, and by the start of a refit.
    _trainer: Trainer
    _by_client: bool
    _refit: _Refit

    def __init__(
        self,
        model: Any,
        client: Client,
        training: Training | None = None,
        replica: Replica | None = None,
        leaks: LeakCheck | None = None,
    ) -> None:
        self._own_training = training
        self._splits = Splits.of(client, model)
        if leaks is not None:
            for samples, what in zip(
                self._splits.data_sets, ["training data", "validation data"], strict=False
            ):
                leaks.refuse_in(samples, what)
        replica = replica or Replica.of(model, self._splits.training.samples)
        self._learner = replica.learner
        self._weights = list(replica.weights)
        self._seen: dict[Split, Observation] = {}

    def answer(self, errand: Errand, seat: Seat) -> dict[str, Array]:
        """This client's term of the sum of all replies."""
        for position, patch in errand.weights.items():
            self._weights[int(position)] = patch.applied(self._weights[int(position)])
            self._seen = {}
        if not isinstance(errand.request, TryHead):
            self._learner.load(self._weights)
        return to_arrays(self._reply(errand.request, seat))

    def _reply(self, request: Request[Any], seat: Seat) -> object:
        training = self._splits.training
        validation = self._splits.validation
        match request:
            case CompareWeights():
                return self._compare(request)
            case TakeCensus():
                return self._take_census(request)
            case Examine():
                return Tallies(self._on(training).tally(), self._on(validation).tally())
            case Validate():
                return self._validation(self._on(validation).predictions, request.focus, seat)
            case Train():
                return self._trainer.train(request, self._weights, seat.position)
            case Measure():
                return self._trainer.measure(request, self._weights)
            case SumFeatures():
                return self._start_refit(request.view)
            case TryHead():
                return self._try_head(request, seat)
            case FindRanges():
                return self._find_ranges(request)
        raise TypeError(f"It does not know a request of type {type(request).__name__}.")

    def _on(self, split: Split) -> Observation:
        if split not in self._seen:
            self._seen[split] = observe(self._learner, split.samples, split.rows)
        return self._seen[split]

    def _compare(self, request: CompareWeights) -> Lacking:
        if [list(each.shape) for each in self._weights] != request.shapes:
            own = sum(each.size for each in self._weights)
            others = sum(np.prod(shape, dtype=int) for shape in request.shapes)
            raise ValueError(
                f"Its model's {own:,} weights have other shapes than the federation's {others:,}. "
                "Its loader must build the same architecture."
            )
        return Lacking(np.array(weight_digests(self._weights)) != request.digests)

    def _take_census(self, request: TakeCensus) -> Census:
        if request.known_answer is not None:
            request.known_answer.confirm(self._learner)
        training = self._own_training or request.training
        if training is None:
            raise ValueError("Functions do not travel to clients. Its loader must return the Training too.")
        split = self._splits.training
        self._learner.adopt(request.roles)
        self._trainer = Trainer(self._learner, self._splits, training, partial(self._on, split))
        self._by_client = request.by_client
        # The sample with the largest label shows whether the model has all of its classes.
        classes = observe(self._learner, split.samples, split.rows[[split.labels.argmax()]]).classes
        return Census(
            class_counts=np.bincount(split.labels, minlength=classes),
            samples_per_round=np.array(self._trainer.samples_per_round),
            lacks_validation_data=np.array(self._splits.set_aside),
            wants_exchanges=np.arange(MOST_EXCHANGES)
            < exchanges_for(self._trainer.samples_per_round, training),
        )

    def _start_refit(self, view: refit.FeatureView) -> refit.FeatureSums:
        head = self._learner.head()
        if head is None:
            raise ValueError("Its model has no dense head. Its loader must build the same architecture.")
        self._refit = _Refit(view, head, self._on(self._splits.training), self._on(self._splits.validation))
        return refit.feature_sums(self._refit.training, view)

    def _try_head(self, request: TryHead, seat: Seat) -> HeadTrial:
        view = self._refit.view
        corrected = view.corrected(self._refit.head, request.correction)
        predictions = corrected.logits(self._refit.validation.features).argmax(1)
        loss = refit.loss_sums(self._refit.training, view, corrected)
        return HeadTrial(self._validation(predictions, request.focus, seat), loss)

    def _find_ranges(self, request: FindRanges) -> Extremes:
        if request.known_answer is not None:
            request.known_answer.confirm(self._learner)
        data = self._splits.data_sets
        subject = Subject(self._learner.model, data[0], plain=request.plain)
        sites = subject.sites
        if [site.kind for site in sites] != request.kinds:
            raise ValueError("Its model has other layers than the subject's. Its loader must build the same.")
        places = [Place(sites[position].name, before) for position, before in request.places]
        return Extremes(levels_passed(subject, data, places))

    def _validation(self, predictions: Ints, focus: list[int], seat: Seat) -> Validation:
        seen = self._on(self._splits.validation)
        by_class = tally(predictions, seen.known_labels, seen.classes)
        overall = by_class.sum(1)
        by_client = np.outer(overall, np.arange(seat.clients) == seat.position) if self._by_client else None
        return Validation(overall, by_class[:, focus], by_client)
