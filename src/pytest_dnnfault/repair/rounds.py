"""The test process's side of a repair: a loop that asks the clients, and moves the weights."""

from collections.abc import Callable

import numpy as np

from ..analysis.classes import Classes
from ..backends.learning import Training
from ..columns import Array
from .averaging import Averaging
from .clients import Clients
from .copying import KnownAnswer, Replica
from .diagnosis import Diagnosis
from .head_search import HeadSearch
from .jury import Jury
from .options import CONTROL, METHODS, Method, RepairOptions
from .outcome import Candidate, Course, Examined, Outcome
from .requests import Examine, Measure, TakeCensus, Train
from .sampling import Focused, Ranked, Sampling, Uniform

# A layer's statistics depend on the anchors before it, so they take more than one pass to settle.
_MEASURING_PASSES = 2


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
        self._jury = Jury(clients, replica.weights, options.focus)
        self._given = self._jury.given
        self._heads = HeadSearch(clients, self._learner, self._jury, self._census.class_counts, options)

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
        exchanges = self._exchanges(method)
        averaging = Averaging(
            self._given.weights, self._learner.roles(), self._learner.norms(), method.momentum
        )
        history = [self._given.validation]
        chosen = self._given
        reserve = self._reserve(method, target)
        for number in range(rounds):
            if _reaches(chosen, target):
                break
            sampling = self._sampling(method, averaging.weights)
            for part in range(exchanges):
                request = self._training_request(method, sampling, number, part, exchanges)
                share_done = (number + part / exchanges) / rounds
                averaging.step(self._clients.ask(request, averaging.weights), 1 - share_done)
            is_last = number == rounds - 1
            candidate = self._after_round(method, averaging, number, is_last)
            if is_last and reserve is not None:
                candidate = self._jury.better(candidate, reserve)
            history.append(candidate.validation)
            chosen = self._jury.better(chosen, candidate)
            advance(1)
        return Course(history, chosen, self._clients.take_cost(exchanges * (len(history) - 1)))

    def _exchanges(self, method: Method) -> int:
        """In each round."""
        usual = int(self._census.wants_exchanges.sum()) if method.allows_for_skew else 1
        return self._options.exchanges or usual

    def _reserve(self, method: Method, target: float | None) -> Candidate | None:
        """Where training does harm, a new head on the old features still helps. The clients have those at hand now."""
        if not method.allows_for_skew or _reaches(self._given, target):
            return None
        refitted = self._heads.refitted(self._given)
        return None if refitted is self._given else refitted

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

    def _after_round(self, method: Method, averaging: Averaging, number: int, is_last: bool) -> Candidate:
        if not method.allows_for_skew:
            return self._jury.validated(averaging.weights)
        averaging.end_round()
        candidate = self._settled(averaging)
        if is_last and number > 0:
            averaging.move_to_mean()
            candidate = self._jury.better(candidate, self._settled(averaging))
        if is_last or self._options.target_accuracy is not None:
            return self._heads.refitted(candidate)
        return candidate

    def _settled(self, averaging: Averaging) -> Candidate:
        """With its own batch norm statistics. Those from training belong to the weights before the last step."""
        request = Measure(int(self._census.samples_per_round))
        for _ in range(_MEASURING_PASSES if self._learner.norms() else 0):
            averaging.take(self._clients.ask(request, averaging.weights))
        return self._jury.validated(averaging.weights)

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
