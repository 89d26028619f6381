"""The key holder's side of a repair. It yields orders, and is sent the clients' sums."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from ..analysis.classes import Classes
from ..analysis.intervals import Ints
from ..frameworks.learning import Array, DenseHead, Learner, Training
from . import refit
from .copying import KnownAnswer, load_weights
from .diagnosis import Diagnosis
from .messages import Request, Sums, counted
from .participant import ANNMD, BALANCED, CONTROL
from .vectors import flattened

# Averaging shrinks what each client learns about its own classes, so the default method builds up speed.
_SERVER_MOMENTUM = 0.8
_MOST_HEAD_STEPS = 12


@dataclass(frozen=True)
class Settings:
    method: str
    rounds: int
    focus: list[int]
    target_accuracy: float | None
    gamma: float
    theta: float
    seed: int
    control: bool


@dataclass(frozen=True)
class Candidate:
    """Weights with their validation tallies (right, all): by class, and by client."""

    weights: Array
    by_class: Ints
    by_client: Ints
    feature_size: float

    @property
    def accuracy(self) -> float:
        return float(self.by_class[0].sum() / self.by_class[1].sum())


@dataclass
class Course:
    """One method's run: the clients' tallies after each round, from round 0, and the best model."""

    history: list[Ints]
    chosen: Candidate


@dataclass
class Rounds:
    learner: Learner
    classes: Classes
    training: Training
    settings: Settings
    roster: Sequence[str]
    advance: Callable[[int], object]
    known_answer: KnownAnswer | None
    diagnosis: Diagnosis | None = None
    courses: dict[str, Course] = field(default_factory=dict)
    # Whose exchanges are under way, for the accounts of time and bytes.
    phase: str = "repair"

    def run(self) -> Generator[Request, Sums, None]:
        start = flattened(self.learner.weights())
        sums = yield self._request(start, diagnose=True, known_answer=self.known_answer)
        self._class_counts = counted(sums["train"])[1]
        self._samples_per_round, self._with_validation = counted(sums["census"]).tolist()
        self.diagnosis, self._first = self._diagnosis(sums), self._candidate(sums, start)
        course = yield from self._course(self.settings.method, self.settings.rounds)
        self.courses["repair"] = course
        if self.settings.control:
            self.phase = CONTROL
            self.courses[CONTROL] = yield from self._course(CONTROL, len(course.history) - 1)

    def _course(self, method: str, rounds: int) -> Generator[Request, Sums, Course]:
        """An exchange validates one round's model and trains the next from it."""
        target = None if method == CONTROL else self.settings.target_accuracy
        names = self.learner.trainable()
        trainable = flattened({n: np.full(w.shape, n in names) for n, w in self.learner.weights().items()})
        chosen, diagnosis = self._first, self.diagnosis
        history, weights, velocity = [chosen.by_client], chosen.weights, np.zeros(len(chosen.weights))
        for number in range(rounds + 1):
            if target is not None and chosen.accuracy >= target:
                break
            task = {} if number == rounds else {"train": self._task(method, number, diagnosis)}
            sums = yield self._request(weights, diagnose=method == ANNMD, **task)
            if number:
                candidate = self._candidate(sums, weights)
                if method == BALANCED and (number == rounds or target is not None):
                    candidate = yield from self._refitted(candidate)
                history.append(candidate.by_client)
                chosen = self._best([chosen, candidate])
                self.advance(1)
            if task:
                diagnosis = self._diagnosis(sums) if method == ANNMD else diagnosis
                velocity = sums["update"] + _SERVER_MOMENTUM * (method == BALANCED) * trainable * velocity
                weights = (weights + velocity).astype(weights.dtype)
        # Where training did harm, a new head on the old features may still help.
        if method == BALANCED and chosen is self._first and (target is None or chosen.accuracy < target):
            chosen = yield from self._refitted(chosen)
        return Course(history, chosen)

    def _task(self, method: str, number: int, diagnosis: Diagnosis | None) -> dict[str, Any]:
        assert diagnosis is not None
        focus = self.settings.focus
        underfit, overfit = diagnosis.numbers(diagnosis.underfit), diagnosis.numbers(diagnosis.overfit)
        if focus:
            overfit = [each for each in overfit if each in focus]
            underfit = [each for each in focus if each in underfit or each not in overfit]
        elif not underfit and not overfit:
            underfit = [int(np.nanargmin(diagnosis.table["held_out"]))]
        return {
            "method": method,
            "seed": [self.settings.seed, number],
            "total": self._samples_per_round,
            "class_counts": self._class_counts.tolist(),
            "focus": focus,
            "underfit": underfit,
            "overfit": overfit,
        }

    def _refitted(self, candidate: Candidate) -> Generator[Request, Sums, Candidate]:
        """The candidate with a new head, if that is better. A class that no client has would be lost."""
        load_weights(self.learner, candidate.weights)
        if (head := self.learner.head()) is None or not self._class_counts.all():
            return candidate
        projection, scale = refit.projection(head.kernel, self.settings.seed), candidate.feature_size / 8
        task = {"scale": scale, "total": int(self._class_counts.sum())}
        arrays = {} if projection is None else {"projection": projection}
        sums = yield self._request(candidate.weights, arrays, refit=task)
        descent = refit.descent(*refit.discriminant(sums["sums"], sums["scatter"], self._class_counts))
        fitted, best = next(descent), candidate
        for _ in range(min(self.settings.rounds, _MOST_HEAD_STEPS) + 1):
            sums = yield self._request(candidate.weights, {**arrays, "head": fitted}, refit=task)
            kernel = fitted[:, :-1] if projection is None else fitted[:, :-1] @ projection.T
            self.learner.set_head(DenseHead(kernel / scale, fitted[:, -1]))
            best = self._best([best, self._candidate(sums, flattened(self.learner.weights()))])
            fitted = descent.send((sums["loss"][0], sums["gradient"]))
        if best is candidate:
            return candidate
        # Those tallies came from features and a matrix. Only the model's own count.
        sums = yield self._request(best.weights)
        return self._best([candidate, self._candidate(sums, best.weights)])

    def _best(self, candidates: Sequence[Candidate]) -> Candidate:
        """Never one that is worse on the validation data than the model that was given, if there is a choice."""

        def merit(candidate: Candidate) -> tuple[bool, float]:
            right, count = candidate.by_class[:, self.settings.focus]
            focus = float(np.mean(right / np.maximum(count, 1))) if self.settings.focus else 0.0
            return candidate.accuracy >= self._first.accuracy, candidate.accuracy + focus / 2

        return max(candidates, key=merit)

    def _request(self, weights: Array, arrays: dict[str, Array] | None = None, **task: Any) -> Request:
        training = self.training
        travels = isinstance(training.optimizer, str) and training.loss is None
        fields = {"training": asdict(training) if travels else None, **task}
        return Request(fields, {"weights": weights, **(arrays or {})})

    def _candidate(self, sums: Sums, weights: Array) -> Candidate:
        size = float(2 ** np.ceil(sums["feature_sizes"].max() - 1e-4))
        return Candidate(weights, counted(sums["validation"]), counted(sums["clients"]), size)

    def _diagnosis(self, sums: Sums) -> Diagnosis:
        train, held_out, settings = counted(sums["train"]), counted(sums["validation"]), self.settings
        unseen = self._with_validation == len(self.roster)
        return Diagnosis.of(train, held_out, self.classes, unseen, settings.gamma, settings.theta)
