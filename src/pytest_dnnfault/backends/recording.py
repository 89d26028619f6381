"""What a framework's watcher reports while a script runs, kept in bounded memory."""

import copy
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..columns import Array
from ..data.samples import Batch
from ..loaded import is_instance

MOST_SAMPLES = 200_000
# For the copies of the inputs of one pass.
MOST_INPUT_BYTES = 2**30
_EVALUATIONS_KEPT = 4


@dataclass(frozen=True)
class Missing:
    """Stands in for inputs that were not kept. `cause` is a part of an error's sentence."""

    cause: str


Inputs = Batch | Missing
# As `np.empty`.
Empty = Callable[[tuple[int, ...], np.dtype[Any]], Array]
TOO_LARGE = Missing("the model's inputs take more than the 1 GiB that a capture keeps of one pass")


class Draw(NamedTuple):
    """Some rows were taken out of something, which may have been the script's data set.

    `rows` is a slice, or a list or array of positions. `columns` are the parts of a loader's batch that
    may be its labels.
    """

    rows: Any
    columns: Sequence[Any] = ()


class Labels(NamedTuple):
    """What the script showed as true classes. If it did so in a comparison, they may be the other side instead."""

    values: Any
    compared_with: Any = None

    @classmethod
    def copied(cls, values: Any, compared_with: Any = None) -> "Labels":
        """The script may fill the same buffers again."""
        return cls(_snapshot(values), None if compared_with is None else _snapshot(compared_with))


class Meaning(Enum):
    """Of a model's only output."""

    LOGIT = auto()
    PROBABILITY = auto()
    # As in regression.
    QUANTITY = auto()


@dataclass(frozen=True)
class LossCall:
    """A loss that `takes` values of some meaning was `given` these, after a model with one output returned `scores`.

    Both are None where the framework itself hands the one to the other.
    """

    takes: Meaning
    given: Any = None
    scores: Any = None


@dataclass(slots=True)
class Entry:
    """One call of the model. Only the framework's watcher reads `payload`.

    `draws` has those since the call before, by the location in the script or the data set that made them.
    """

    payload: Any
    size: int
    inputs: Inputs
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
    # Whether later epochs were skipped, and no other has been recorded since.
    followed_by_skipped: bool = False
    # Whether its earliest entries had to go.
    shortened: bool = False
    # Once they have outgrown their limit, it keeps none of its inputs.
    keeps_inputs: bool = True
    _input_bytes: int = 0

    def add(self, entry: Entry, identity: Hashable) -> None:
        earlier = self.entries.get(identity)
        if earlier is not None and (earlier.inputs is entry.inputs or isinstance(entry.inputs, Missing)):
            self._drop(identity)
        elif earlier is not None or identity is None:
            identity = object()
        self.entries[identity] = entry
        self.size += entry.size
        while self.size > MOST_SAMPLES and len(self.entries) > 1:
            self._drop(next(iter(self.entries)))
            self.shortened = True
        self._limit_inputs(entry)

    def has_all_inputs(self) -> bool:
        return all(isinstance(entry.inputs, Batch) for entry in self.entries.values())

    def merge_repeats(self) -> None:
        """A loop such as `for epoch in ...: model(inputs / 255)` gives equal inputs each time. The last call is enough."""
        *earlier, last = self.entries
        inputs = self.entries[last].inputs
        if (
            earlier
            and self.labels is None
            and all(are_equal(self.entries[each].inputs, inputs) for each in earlier)
        ):
            for each in earlier:
                self._drop(each)
            self.shortened = False

    def _drop(self, identity: Hashable) -> None:
        entry = self.entries.pop(identity)
        self.size -= entry.size
        self._input_bytes -= byte_count(entry.inputs)

    def _limit_inputs(self, new: Entry) -> None:
        if not self.keeps_inputs:
            new.inputs = TOO_LARGE
            return
        self._input_bytes += byte_count(new.inputs)
        if self._input_bytes > MOST_INPUT_BYTES:
            self.keeps_inputs = False
            for entry in self.entries.values():
                entry.inputs = TOO_LARGE


@dataclass(frozen=True)
class Results:
    """What a watcher makes of a pass. `labels` has one item for each entry, which may be None.

    `inputs` has the same rows as the scores, in batches of any size.
    `in_order` is set where the watcher has read a whole data set itself: were its samples read in their own order?
    `head_outputs` are, for a model with one output, those of its head before any activation.
    """

    features: Array
    scores: Array
    labels: list[Labels | None]
    inputs: list[Inputs]
    in_order: bool | None = None
    head_outputs: Array | None = None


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


def byte_count(inputs: Inputs) -> int:
    """Of the memory that they take."""
    if isinstance(inputs, Missing):
        return 0
    return sum([array.nbytes for array in inputs.arrays])


def are_equal(one: Inputs, other: Inputs) -> bool:
    """Whether both were kept, and have the same names and values."""
    if isinstance(one, Missing) or isinstance(other, Missing):
        return False
    if one.keys != other.keys or len(one.arrays) != len(other.arrays):
        return False
    return all(map(np.array_equal, one.arrays, other.arrays))


def _snapshot(values: Any) -> Any:
    if is_instance(values, "torch", "Tensor"):
        return (values.detach() if values.requires_grad else values).clone()
    if is_instance(values, "tensorflow", "Tensor"):
        return values
    return copy.copy(values)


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
