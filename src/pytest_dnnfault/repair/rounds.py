"""The test process's side of a repair: a loop that asks the clients, and moves the weights."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..analysis.classes import Classes
from ..backends.learning import Learner, Training
from ..columns import Array
from . import refit
from .clients import Clients
from .copying import KnownAnswer, load_weights, trainable_mask, weights_of
from .diagnosis import Diagnosis
from .observation import Ints
from .options import Method, RepairOptions
from .replies import Validation
from .requests import SumFeatures, TakeCensus, Train, TryHead, Validate
from .sampling import Balanced, Ranked, Sampling, Uniform

_MOST_HEAD_STEPS = 12
# A refit scales features to at most this size, at which their squares can still be encrypted.
_LARGEST_FEATURE = 8
# Keeps the noise of encryption from rounding a power of two up to the next.
_NOISE_MARGIN = 1e-4
# What the accuracy on the classes in focus counts, beside the overall one.
_FOCUS_SHARE = 0.5


@dataclass(frozen=True)
class Candidate:
    """Weights that the repair could return."""

    weights: Array
    validation: Validation


@dataclass(frozen=True)
class Course:
    """One method's run. `history` has the validation after each round, from round 0."""

    history: list[Validation]
    chosen: Candidate


class Rounds:
    """Takes a census of the clients when it is made. Every course then starts from the weights that `learner` had.

    Attributes:
        diagnosis: Of those weights.
    """

    def __init__(
        self,
        clients: Clients,
        learner: Learner,
        known_answer: KnownAnswer | None,
        training: Training,
        classes: Classes,
        options: RepairOptions,
    ) -> None:
        self._clients = clients
        self._learner = learner
        self._classes = classes
        self._options = options
        has_functions = callable(training.optimizer) or training.loss is not None
        self._training = None if has_functions else training
        weights = weights_of(learner)
        self._census = clients.ask(TakeCensus(weights, self._training, known_answer))
        _, self._class_counts = self._census.training_tally
        self._given = Candidate(weights, self._census.validation)
        self.diagnosis = self._diagnosed(self._census.training_tally, self._census.validation)

    def course(
        self, method: Method, rounds: int, target: float | None, advance: Callable[[int], object]
    ) -> Course:
        """Run so many rounds, or stop at a validation accuracy of `target`.

        One exchange validates the model of a round and trains the next from it, so n rounds take n + 1.
        """
        momentum = method.server_momentum * trainable_mask(self._learner)
        weights = self._given.weights
        velocity = np.zeros(len(weights))
        sampling = self._sampling(method, self.diagnosis)
        history = [self._given.validation]
        chosen = self._given
        for number in range(rounds + 1):
            if _reaches(chosen, target):
                break
            is_last = number == rounds
            if is_last:
                candidate = Candidate(weights, self._clients.ask(Validate(weights)))
            else:
                update = self._clients.ask(self._training_request(weights, sampling, number))
                candidate = Candidate(weights, update.validation)
                velocity = update.change + momentum * velocity
                weights = (weights + velocity).astype(weights.dtype)
                if update.training_tally is not None:
                    diagnosis = self._diagnosed(update.training_tally, update.validation)
                    sampling = self._sampling(method, diagnosis)
            # The first exchange validates the given weights, which the history already has.
            if number == 0:
                continue
            if method.refits_head and (is_last or target is not None):
                candidate = self._refitted(candidate)
            history.append(candidate.validation)
            chosen = self._better(chosen, candidate)
            advance(1)
        # Where training did harm, a new head on the old features may still help.
        if method.refits_head and chosen is self._given and not _reaches(chosen, target):
            chosen = self._refitted(chosen)
        return Course(history, chosen)

    def _training_request(self, weights: Array, sampling: Sampling, number: int) -> Train:
        return Train(
            weights,
            training=self._training,
            sampling=sampling,
            seed=[self._options.seed, number],
            samples_per_round=int(self._census.samples_per_round),
        )

    def _sampling(self, method: Method, diagnosis: Diagnosis) -> Sampling:
        if method.sampling is Balanced:
            return Balanced(self._options.focus, self._class_counts)
        if method.sampling is Ranked:
            return _ranked(diagnosis, self._options.focus)
        return Uniform()

    def _refitted(self, candidate: Candidate) -> Candidate:
        """The candidate with a new head, if that is better. A class that no client has would be lost."""
        weights = candidate.weights
        load_weights(self._learner, weights)
        head = self._learner.head()
        if head is None or not self._class_counts.all():
            return candidate
        view = refit.FeatureView(
            refit.projection(head.kernel, self._options.seed),
            scale=_feature_bound(candidate.validation) / _LARGEST_FEATURE,
            samples=int(self._class_counts.sum()),
        )
        sums = self._clients.ask(SumFeatures(weights, view))
        descent = refit.Descent(*refit.discriminant(sums, self._class_counts))
        best = candidate
        for _ in range(min(self._options.rounds, _MOST_HEAD_STEPS) + 1):
            trial = self._clients.ask(TryHead(weights, view, descent.trial))
            self._learner.set_head(view.dense(descent.trial))
            best = self._better(best, Candidate(weights_of(self._learner), trial.estimate))
            descent.advance(trial.loss)
        if best is candidate:
            return candidate
        # Estimates have chosen the head, but only the model's own figures leave this method.
        confirmed = Candidate(best.weights, self._clients.ask(Validate(best.weights)))
        return self._better(candidate, confirmed)

    def _better(self, earlier: Candidate, later: Candidate) -> Candidate:
        """Never one that is worse on the validation data than the model that was given, if there is a choice."""

        def merit(candidate: Candidate) -> tuple[bool, float]:
            accuracy = candidate.validation.accuracy
            no_worse = accuracy >= self._given.validation.accuracy
            return no_worse, accuracy + _FOCUS_SHARE * _accuracy_on(self._options.focus, candidate.validation)

        return max(earlier, later, key=merit)

    def _diagnosed(self, training_tally: Ints, validation: Validation) -> Diagnosis:
        return Diagnosis.of(
            training_tally,
            validation.tally_by_class,
            self._classes,
            unseen=int(self._census.clients_with_validation_data) == len(self._clients.names),
            gamma=self._options.gamma,
            theta=self._options.theta,
        )


def _reaches(candidate: Candidate, target: float | None) -> bool:
    return target is not None and candidate.validation.accuracy >= target


def _accuracy_on(classes: list[int], validation: Validation) -> float:
    """The mean over these classes, or zero for none."""
    if not classes:
        return 0.0
    right, total = validation.tally_by_class[:, classes]
    return float(np.mean(right / np.maximum(total, 1)))


def _feature_bound(validation: Validation) -> float:
    """The power of two at or above every feature."""
    return float(2 ** np.ceil(validation.log2_largest_feature_by_client.max() - _NOISE_MARGIN))


def _ranked(diagnosis: Diagnosis, focus: list[int]) -> Ranked:
    """A class in focus counts as underfit, unless it only overfits. With nothing diagnosed, the weakest does."""
    underfit = diagnosis.numbers(diagnosis.underfit)
    overfit = diagnosis.numbers(diagnosis.overfit)
    if focus:
        overfit = [each for each in overfit if each in focus]
        underfit = [each for each in focus if each in underfit or each not in overfit]
    elif not underfit and not overfit:
        underfit = [int(np.nanargmin(diagnosis.table["held_out"]))]
    return Ranked(underfit, overfit)
