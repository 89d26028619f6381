"""The test process's side of a head refit: it proposes corrections, and the clients try them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..backends.learning import Learner
from ..columns import Array, Ints
from . import refit
from .clients import Clients
from .jury import Jury
from .options import RepairOptions
from .outcome import Candidate
from .replies import HeadTrial
from .requests import SumFeatures, TryHead

_STEPS_PER_ROUND = 3
_MOST_STEPS = 12


@dataclass(frozen=True)
class _Attempt:
    correction: Array
    trial: HeadTrial


@dataclass(frozen=True)
class HeadSearch:
    """`class_counts` are those of all clients together."""

    clients: Clients
    learner: Learner
    jury: Jury
    class_counts: Ints
    options: RepairOptions

    def refitted(self, candidate: Candidate) -> Candidate:
        """The candidate with a new head, if that is better."""
        self.learner.load(candidate.weights)
        head = self.learner.head()
        if head is None:
            return candidate
        counts = self.class_counts
        projection = refit.projection(head.kernel, self.options.seed)
        view = refit.FeatureView(projection, samples=int(counts.sum()), left_out=counts == 0)
        sums = self.clients.ask(SumFeatures(view), candidate.weights)

        def attempt(correction: Array) -> _Attempt:
            kept = refit.keeping_left_out(correction, head, view, sums)
            return _Attempt(kept, self.clients.ask(TryHead(kept, self.options.focus), candidate.weights))

        starts = refit.discriminants(head, view, sums, counts, refit.SHRINKAGES)
        start = self._best([attempt(each) for each in [np.zeros_like(starts[0]), *starts]])
        found = self._best(self._descent(start, refit.whitener(sums), attempt))
        self.learner.set_head(view.corrected(head, found.correction))
        # Estimates have chosen the head, but only the model's own figures leave this method.
        return self.jury.better(candidate, self.jury.validated(self.learner.weights()))

    def _descent(
        self, start: _Attempt, whitener: Array, attempt: Callable[[Array], _Attempt]
    ) -> list[_Attempt]:
        descent = refit.Descent(start.correction, whitener)
        attempts = [start]
        for _ in range(min(_STEPS_PER_ROUND * self.options.rounds, _MOST_STEPS)):
            descent.advance(attempts[-1].trial.loss)
            attempts.append(attempt(descent.trial))
        return attempts

    def _best(self, attempts: list[_Attempt]) -> _Attempt:
        return max(attempts, key=lambda each: self.jury.merit(each.trial.estimate))
