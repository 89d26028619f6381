"""What a framework's watcher reports while a script runs, kept in bounded memory."""

from collections import deque
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..columns import Array
from ..loaded import is_instance

MOST_SAMPLES = 200_000
_EVALUATIONS_KEPT = 4


@dataclass(frozen=True)
class Draw:
    """Some rows were taken out of something, which may have been the script's data set.

    `rows` is a slice, or a list or array of positions. `columns` are the parts of a loader's batch that
    may be its labels.
    """

    rows: Any
    columns: list[Any] = field(default_factory=list)


@dataclass(frozen=True)
class Labels:
    """What the script showed as true classes. If it did so in a comparison, they may be the other side instead."""

    values: Any
    compared_with: Any = None


@dataclass
class Entry:
    """One call of the model. Only the framework's watcher reads `payload`.

    `draws` has those since the call before, by the location in the script or the data set that made them.
    """

    payload: Any
    size: int
    labels: Labels | None = None
    draws: dict[Hashable, Draw] = field(default_factory=dict)


@dataclass(eq=False)
class Pass:
    """The model's calls from one place in the script during one run of a loop, which is usually an epoch.

    `variables` are the script's arrays from before all loops that were under way.
    """

    loop: object
    path: Hashable
    location: int
    model: Any
    variables: list[Any]
    in_loop: bool
    entries: dict[Hashable, Entry] = field(default_factory=dict)
    size: int = 0
    labels: Labels | None = None
    # Whether the model has been trained since.
    outdated: bool = False

    def add(self, entry: Entry, identity: Hashable) -> None:
        if identity in self.entries:
            self._drop(identity)
        self.entries[identity] = entry
        self.size += entry.size
        while self.size > MOST_SAMPLES and len(self.entries) > 1:
            self._drop(next(iter(self.entries)))

    def _drop(self, identity: Hashable) -> None:
        self.size -= self.entries.pop(identity).size


@dataclass(frozen=True)
class Results:
    """What a watcher makes of a pass. `labels` has one item for each entry, which may be None.

    `in_order` is set where the watcher has read a whole data set itself: were its samples read in their own order?
    """

    features: Array
    scores: Array
    labels: list[Labels | None]
    in_order: bool | None = None


class Stack(Protocol):
    """Tells of the user's code that is making the present call."""

    def loop(self) -> object:
        """The run of the innermost loop, or None."""

    def path(self) -> Hashable:
        """Equal whenever the same calls in the source lead here."""

    def arrays(self) -> list[Any]:
        """The script's arrays, as a new pass should remember them."""


class Recording:
    """One pass of training, and the latest few of evaluation."""

    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        # A watcher pauses it while a model runs, since the calls that a model makes are not the script's.
        self.paused = True
        self.draws: dict[Hashable, Draw] = {}
        self.training: Pass | None = None
        self.evaluations: deque[Pass] = deque(maxlen=_EVALUATIONS_KEPT)
        self.latest_pass: Pass | None = None
        self.latest_entry: Entry | None = None
        self.model: Any = None
        self.loss: Any = None
        # What watchers need undone when the script ends.
        self.cleanup = ExitStack()

    def add(
        self, location: int, training: bool, entry: Entry, identity: Hashable = None, whole: bool = False
    ) -> None:
        """Calls with one `identity` are on the very same samples, and replace each other.

        A `whole` call goes over a data set by itself, and so is a pass of its own.
        """
        loop = (None if whole else self._stack.loop()) or object()
        current = self._training_pass(loop, location) if training else self._evaluation_pass(loop, location)
        entry.draws = self.draws
        self.draws = {}
        current.add(entry, identity or object())
        self.latest_pass = current
        self.latest_entry = entry

    def offer_labels(self, values: Any, compared_with: Any = None) -> None:
        """Labels for the latest call, or for its whole pass, whichever their number fits."""
        for target in (self.latest_entry, self.latest_pass):
            if target is not None and target.labels is None and _count(values) == target.size:
                target.labels = Labels(values, compared_with)
                return

    def _training_pass(self, loop: object, location: int) -> Pass:
        if self.training is None or self.training.loop is not loop:
            self.training = self._new_pass(loop, None, location)
        for earlier in self.evaluations:
            earlier.outdated = True
        return self.training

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
    if is_instance(shape, "tensorflow", "TensorShape") and hasattr(values, "numpy"):
        shape = tuple(values.shape)
    if isinstance(shape, tuple) and shape and isinstance(shape[0], int):
        return shape[0]
    return None


class Watcher(Protocol):
    """Recognises a framework's calls. It is built from the Recording."""

    # Of the functions and methods that it watches. It is asked about these, and about all other kinds of callable.
    names: frozenset[str]

    def watched(self, location: int, function: Any) -> Callable[..., Any] | None:
        """A stand-in that records the call, or None for a function of no interest."""

    def results(self, recorded: Pass) -> Results: ...

    def weights(self) -> dict[str, Array]: ...
