"""What is kept of a script's calls of its model, in bounded memory."""

import copy
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from ..columns import Array
from ..data.samples import Batch
from ..loaded import is_instance

MOST_SAMPLES = 200_000
# For the copies of the inputs of one pass.
MOST_INPUT_BYTES = 2**30


@dataclass(frozen=True)
class Missing:
    """Stands in for inputs that were not kept. `cause` is a part of an error's sentence."""

    cause: str


Inputs = Batch | Missing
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
