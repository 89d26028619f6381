"""Decides which of a repair's candidates is better, on the clients' validation data."""

import numpy as np

from ..columns import Array
from .clients import Clients
from .outcome import Candidate
from .replies import Validation
from .requests import Validate

# What the accuracy on the classes in focus counts, beside the overall one.
_FOCUS_SHARE = 0.5


class Jury:
    """Validates the weights that the model was given with, when it is made.

    Attributes:
        given: The candidate of those weights.
    """

    def __init__(self, clients: Clients, weights: list[Array], focus: list[int]) -> None:
        self._clients = clients
        self._focus = focus
        self.given = self.validated(weights)

    def validated(self, weights: list[Array]) -> Candidate:
        return Candidate(weights, self._clients.ask(Validate(self._focus), weights))

    def better(self, earlier: Candidate, later: Candidate) -> Candidate:
        """The earlier one, if they are equal."""
        return max(earlier, later, key=lambda candidate: self.merit(candidate.validation))

    def merit(self, validation: Validation) -> tuple[bool, float]:
        """What is worse on the validation data than the model that was given comes last."""
        no_worse = validation.accuracy >= self.given.validation.accuracy
        right, total = validation.in_focus
        in_focus = np.mean(right / np.maximum(total, 1)) if len(total) else 0.0
        return no_worse, validation.accuracy + _FOCUS_SHARE * float(in_focus)
