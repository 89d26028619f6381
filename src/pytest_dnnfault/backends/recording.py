"""What a framework's watcher reports while a script runs, kept in bounded memory."""

from collections import deque
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..columns import Array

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


@dataclass
class Entry:
    """One call of the model. Only the framework's watcher reads `payload`.

    `draws` has those since the call before, by the location in the script or the data set that made them.
    """

    payload: Any
    size: int
    labels: Any = None
    draws: dict[Hashable, Draw] = field(default_factory=dict)


@dataclass
class Pass:
    """The model's calls from one location in the script during one run of a loop, which is usually an epoch.

    `variables` are the script's arrays from before all loops that were under way.
    """

    loop: object
    location: int
    variables: list[Any]
    in_loop: bool
    entries: dict[Hashable, Entry] = field(default_factory=dict)
    size: int = 0
    labels: Any = None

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
    labels: list[Any]
    in_order: bool | None = None


class Recording:
    """`variables` returns the script's arrays as a new pass should remember them."""

    def __init__(self, variables: Callable[[], list[Any]]) -> None:
        self._variables = variables
        self.loops: list[object] = []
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
        loop = self.loops[-1] if self.loops and not whole else object()
        current = self._training_pass(loop, location) if training else self._evaluation_pass(loop, location)
        entry.draws = self.draws
        self.draws = {}
        current.add(entry, identity or object())
        self.latest_pass = current
        self.latest_entry = entry

    def offer_labels(self, values: Any) -> None:
        """Labels for the latest call, or for its whole pass, whichever their number fits."""
        shape: Any = (len(values),) if isinstance(values, list) else getattr(values, "shape", ())
        if self.latest_pass is None or self.latest_entry is None or not len(shape):
            return
        if shape[0] == self.latest_entry.size and self.latest_entry.labels is None:
            self.latest_entry.labels = values
        elif shape[0] == self.latest_pass.size and self.latest_pass.labels is None:
            self.latest_pass.labels = values

    def _training_pass(self, loop: object, location: int) -> Pass:
        if self.training is None or self.training.loop is not loop:
            self.training = self._new_pass(loop, location)
        # Evaluations of an earlier model stay, until new ones replace them, but do not grow.
        for earlier in self.evaluations:
            earlier.loop = None
        return self.training

    def _evaluation_pass(self, loop: object, location: int) -> Pass:
        for earlier in self.evaluations:
            if earlier.loop is loop and earlier.location == location:
                return earlier
        self.evaluations.append(self._new_pass(loop, location))
        return self.evaluations[-1]

    def _new_pass(self, loop: object, location: int) -> Pass:
        return Pass(loop, location, self._variables(), in_loop=bool(self.loops))


class Watcher(Protocol):
    """Recognises a framework's calls. It is built from the Recording."""

    def watched(self, location: int, function: Any) -> Callable[..., Any] | None:
        """A stand-in that records the call, or None for a function of no interest."""

    def results(self, recorded: Pass) -> Results: ...

    def weights(self) -> dict[str, Array]: ...
