"""Sorts what a framework's watcher reports, while a script runs, into passes over its data."""

from collections import deque
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any, Protocol

import numpy as np

from ..columns import Array
from ..data.samples import Batch
from ..loaded import is_instance
from .recorded import MOST_INPUT_BYTES, Draw, Entry, Labels, LossCall, Meaning, Pass, Results

_EVALUATIONS_KEPT = 4
# As `np.empty`.
Empty = Callable[[tuple[int, ...], np.dtype[Any]], Array]


class Stack(Protocol):
    """Tells of the user's code that is making the present call."""

    def loop(self) -> object:
        """The run of the innermost loop, or None."""

    def will_run_again(self) -> bool:
        """Whether that loop lies in one that counts, as over epochs, and has not come to its last number."""

    def path(self) -> Hashable:
        """Equal whenever the same calls in the source lead here."""

    def arrays(self) -> list[Any]:
        """The script's arrays, as a new pass should remember them."""


class Recording:
    """One pass of training, and the latest few of evaluation. `empty` gives the memory for watchers' copies."""

    def __init__(self, stack: Stack, empty: Empty) -> None:
        self._stack = stack
        self.empty = empty
        # A watcher pauses it while a model runs, since the calls that a model makes are not the script's.
        self.paused = True
        self.draws: dict[Hashable, Draw] = {}
        self.training: Pass | None = None
        self.evaluations: deque[Pass] = deque(maxlen=_EVALUATIONS_KEPT)
        self._skipped_loop: object = None
        self.latest_pass: Pass | None = None
        self.latest_entry: Entry | None = None
        self.model: Any = None
        self.loss: Any = None
        self.loss_call: LossCall | None = None
        # What watchers need undone when the script ends.
        self.cleanup = ExitStack()

    @property
    def is_skipping(self) -> bool:
        """Whether the model's latest call was one that it `skips`."""
        return self.latest_pass is None and self.training is not None

    def skips(self, location: int, model: Any) -> bool:
        """Whether a call in training may go unrecorded, because a later epoch is going to replace this one.

        The script may still end before that. So an earlier epoch has to be there with all its inputs, on which the
        watcher can then run the final model.
        """
        earlier = self.training
        loop = self._stack.loop()
        if earlier is None or loop is None or loop is earlier.loop:
            return False
        if loop is not self._skipped_loop:
            same_call = earlier.location == location and earlier.model is model
            if not (same_call and self._stack.will_run_again() and earlier.has_all_inputs()):
                return False
            self._skipped_loop = loop
            earlier.followed_by_skipped = True
        self._outdate_evaluations()
        self.model = model
        # Labels and draws of this call belong to nothing that is kept.
        self.latest_pass = None
        self.latest_entry = None
        self.draws.clear()
        return True

    def has_room(self, location: int, size: int) -> bool:
        """Whether inputs of so many bytes are worth copying: not if their pass has outgrown its limit."""
        latest = self.latest_pass
        if size > MOST_INPUT_BYTES:
            return False
        if latest is None or latest.keeps_inputs:
            return True
        return latest.location != location or latest.loop is not self._stack.loop()

    def earlier_inputs(self, identity: Hashable) -> Batch | None:
        """The copy from a recent call of this identity. If it equals a new call's inputs, that needs none of its own."""
        for recorded in (self.training, self.latest_pass):
            earlier = recorded.entries.get(identity) if recorded else None
            if earlier is not None and isinstance(earlier.inputs, Batch):
                return earlier.inputs
        return None

    def add(
        self, location: int, training: bool, entry: Entry, identity: Hashable = None, whole: bool = False
    ) -> None:
        """Calls with one `identity` and the same kept inputs are on the very same samples, and replace each other.

        A `whole` call goes over a data set by itself, and so is a pass of its own.
        """
        loop = (None if whole else self._stack.loop()) or object()
        current = self._training_pass(loop, location) if training else self._evaluation_pass(loop, location)
        entry.draws = self.draws
        self.draws = {}
        current.add(entry, identity)
        self.latest_pass = current
        self.latest_entry = entry

    def offer_labels(self, values: Any, compared_with: Any = None) -> None:
        """Labels for the latest call, or for its whole pass, whichever their number fits."""
        for target in (self.latest_entry, self.latest_pass):
            if target is not None and target.labels is None and _count(values) == target.size:
                target.labels = Labels.copied(values, compared_with)
                return

    def offer_loss(self, call: LossCall) -> None:
        """A loss for regression may be a mere metric, so it never replaces a classifier's."""
        if call.takes is not Meaning.QUANTITY or self.loss_call is None:
            self.loss_call = call

    def _training_pass(self, loop: object, location: int) -> Pass:
        if self.training is None or self.training.loop is not loop:
            self.training = self._new_pass(loop, None, location)
        self._outdate_evaluations()
        return self.training

    def _outdate_evaluations(self) -> None:
        for earlier in self.evaluations:
            earlier.outdated = True

    def _evaluation_pass(self, loop: object, location: int) -> Pass:
        """A helper that evaluates is called for one data set here and for another there, so the path tells them apart."""
        path = self._stack.path()
        for earlier in [each for each in self.evaluations if each.path == path]:
            if earlier.outdated:
                self.evaluations.remove(earlier)
            elif earlier.loop is loop:
                return earlier
        self.evaluations.append(self._new_pass(loop, path, location))
        return self.evaluations[-1]

    def _new_pass(self, loop: object, path: Hashable, location: int) -> Pass:
        in_loop = self._stack.loop() is not None
        return Pass(loop, path, location, self.model, self._stack.arrays(), in_loop)


def _count(values: Any) -> int | None:
    """The length of a list or an array, and None for anything else, such as a tracer's symbol."""
    if isinstance(values, list):
        return len(values)
    shape = getattr(values, "shape", None)
    if not isinstance(shape, tuple):
        is_eager = is_instance(values, "tensorflow", "Tensor") and hasattr(values, "numpy")
        if not is_eager:
            return None
        shape = tuple(values.shape)
    # `squeeze()` leaves a batch of one without an axis.
    count = shape[0] if shape else 1
    return count if isinstance(count, int) else None


class Watcher(Protocol):
    """Recognises a framework's calls. It is built from the Recording."""

    # Of the functions and methods that it watches. It is asked about these, and about all other kinds of callable.
    names: frozenset[str]

    def watched(self, location: int, function: Any) -> Callable[..., Any] | None:
        """A stand-in that records the call, or None for a function of no interest."""

    def results(self, recorded: Pass) -> Results: ...

    def weights(self) -> dict[str, Array]: ...
