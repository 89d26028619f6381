"""The test process's side of a repair: a loop that asks the clients, and moves the weights."""

from collections.abc import Callable

import numpy as np

from ..analysis.classes import Classes
from ..backends.learning import Training
from ..columns import Array
from . import refit
from .averaging import Averaging
from .clients import Clients
from .copying import KnownAnswer, Replica
from .diagnosis import Diagnosis
from .options import CONTROL, METHODS, Method, RepairOptions
from .outcome import Candidate, Course, Examined, Outcome
from .replies import HeadTrial, Validation
from .requests import Examine, Measure, SumFeatures, TakeCensus, Train, TryHead, Validate
from .sampling import Focused, Ranked, Sampling, Uniform

# Averaging shrinks what each client learns about its own classes, so the steps build up speed.
_MOMENTUM = 0.9
# A layer's statistics depend on the anchors before it, so they take more than one pass to settle.
_MEASURING_PASSES = 2
_HEAD_STEPS_PER_ROUND = 3
_MOST_HEAD_STEPS = 12
# What the accuracy on the classes in focus counts, beside the overall one.
_FOCUS_SHARE = 0.5


class Rounds:
    """Takes a census of the clients when it is made. Every course then starts from the replica's weights."""

    def __init__(
        self,
        clients: Clients,
        replica: Replica,
        known_answer: KnownAnswer | None,
        training: Training,
        classes: Classes,
        options: RepairOptions,
    ) -> None:
        self._clients = clients
        self._learner = replica.learner
        self._classes = classes
        self._options = options
        has_functions = callable(training.optimizer) or training.loss is not None
        opening = TakeCensus(
            self._learner.roles(), None if has_functions else training, known_answer, options.by_client
        )
        self._census = clients.ask(opening, replica.weights)
        self._given = self._validated(replica.weights)

    def outcome(self, advance: Callable[[int], object]) -> Outcome:
        """Run the repair and its control. `advance` is told of each round."""
        options = self._options
        examined = None if options.diagnosis else self._examined(self._given.weights)
        repair = self._course(METHODS[options.method], options.rounds, options.target_accuracy, advance)
        control = self._course(CONTROL, len(repair.history) - 1, None, advance) if options.control else None
        absent = np.flatnonzero(self._census.class_counts == 0).tolist()
        return Outcome(self._clients.names, absent, examined, repair, control)

    def _course(
        self, method: Method, rounds: int, target: float | None, advance: Callable[[int], object]
    ) -> Course:
        """Run so many rounds, or stop at a validation accuracy of `target`."""
        usual_exchanges = int(self._census.wants_exchanges.sum()) if method.allows_for_skew else 1
        exchanges = self._options.exchanges or usual_exchanges
        momentum = _MOMENTUM if method.allows_for_skew else 0
        averaging = Averaging(self._given.weights, self._learner.roles(), self._learner.norms(), momentum)
        history = [self._given.validation]
        chosen = self._given
        # Where training does harm, a new head on the old features still helps. The clients have those at hand now.
        untrained = (
            self._refitted(chosen) if method.allows_for_skew and not _reaches(chosen, target) else chosen
        )
        for number in range(rounds):
            if _reaches(chosen, target):
                break
            sampling = self._sampling(method, averaging.weights)
            for part in range(exchanges):
                request = self._training_request(method, sampling, number, part, exchanges)
                share_done = (number + part / exchanges) / rounds
                averaging.step(self._clients.ask(request, averaging.weights), 1 - share_done)
            if method.allows_for_skew:
                candidate = self._after_round(averaging, number, is_last=number == rounds - 1)
                if number == rounds - 1 and untrained is not self._given:
                    candidate = self._better(candidate, untrained)
            else:
                candidate = self._validated(averaging.weights)
            history.append(candidate.validation)
            chosen = self._better(chosen, candidate)
            advance(1)
        return Course(history, chosen, self._clients.take_cost(exchanges * (len(history) - 1)))

    def _training_request(
        self, method: Method, sampling: Sampling, number: int, part: int, parts: int
    ) -> Train:
        return Train(
            sampling,
            seed=[self._options.seed, number],
            part=part,
            parts=parts,
            samples_per_round=int(self._census.samples_per_round),
            class_counts=self._census.class_counts if method.allows_for_skew else None,
        )

    def _sampling(self, method: Method, weights: list[Array]) -> Sampling:
        if method.sampling is Focused:
            return Focused(self._options.focus)
        if method.sampling is Ranked:
            diagnosis = self._options.diagnosis or self._examined(weights).diagnosis(
                self._classes, self._options
            )
            return _ranked(diagnosis, self._options.focus)
        return Uniform()

    def _after_round(self, averaging: Averaging, number: int, is_last: bool) -> Candidate:
        averaging.end_round()
        candidate = self._settled(averaging)
        if is_last and number > 0:
            averaging.move_to_mean()
            candidate = self._better(candidate, self._settled(averaging))
        if is_last or self._options.target_accuracy is not None:
            return self._refitted(candidate)
        return candidate

    def _settled(self, averaging: Averaging) -> Candidate:
        """With its own batch norm statistics. Those from training belong to the weights before the last step."""
        request = Measure(int(self._census.samples_per_round))
        for _ in range(_MEASURING_PASSES if self._learner.norms() else 0):
            averaging.take(self._clients.ask(request, averaging.weights))
        return self._validated(averaging.weights)

    def _validated(self, weights: list[Array]) -> Candidate:
        return Candidate(weights, self._clients.ask(Validate(self._options.focus), weights))

    def _refitted(self, candidate: Candidate) -> Candidate:
        """The candidate with a new head, if that is better."""
        weights = candidate.weights
        self._learner.load(weights)
        head = self._learner.head()
        if head is None:
            return candidate
        counts = self._census.class_counts
        projection = refit.projection(head.kernel, self._options.seed)
        view = refit.FeatureView(projection, samples=int(counts.sum()), left_out=counts == 0)
        sums = self._clients.ask(SumFeatures(view), weights)
        tried: list[tuple[Array, HeadTrial]] = []

        def attempt(correction: Array) -> HeadTrial:
            kept = refit.keeping_left_out(correction, head, view, sums)
            trial = self._clients.ask(TryHead(kept, self._options.focus), weights)
            tried.append((kept, trial))
            return trial

        def best() -> tuple[Array, HeadTrial]:
            return max(tried, key=lambda each: self._merit(each[1].estimate))

        starts = [refit.discriminant(head, view, sums, counts, each) for each in refit.SHRINKAGES]
        for start in [np.zeros_like(starts[0]), *starts]:
            attempt(start)
        start, trial = best()
        descent = refit.Descent(start, refit.whitener(sums))
        for _ in range(min(_HEAD_STEPS_PER_ROUND * self._options.rounds, _MOST_HEAD_STEPS)):
            descent.advance(trial.loss)
            trial = attempt(descent.trial)
        correction, _ = best()
        self._learner.set_head(view.corrected(head, correction))
        # Estimates have chosen the head, but only the model's own figures leave this method.
        return self._better(candidate, self._validated(self._learner.weights()))

    def _better(self, earlier: Candidate, later: Candidate) -> Candidate:
        return max(earlier, later, key=lambda candidate: self._merit(candidate.validation))

    def _merit(self, validation: Validation) -> tuple[bool, float]:
        """What is worse on the validation data than the model that was given comes last."""
        no_worse = validation.accuracy >= self._given.validation.accuracy
        right, total = validation.in_focus
        in_focus = np.mean(right / np.maximum(total, 1)) if len(total) else 0.0
        return no_worse, validation.accuracy + _FOCUS_SHARE * float(in_focus)

    def _examined(self, weights: list[Array]) -> Examined:
        return Examined(self._clients.ask(Examine(), weights), unseen=not self._census.lacks_validation_data)


def _reaches(candidate: Candidate, target: float | None) -> bool:
    return target is not None and candidate.validation.accuracy >= target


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
