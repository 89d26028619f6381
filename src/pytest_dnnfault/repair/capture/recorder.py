"""The object that an instrumented script calls."""

import sys
from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from types import FrameType
from typing import Any

from ...backends.recording import Draw, Recording, Watcher
from ...backends.registry import backend_named, backend_of, loaded_frameworks
from .dataflow import ScriptFlow
from .instrument import RECORDER, Instrumenter
from .positions import Variable

_COMPARISONS = {
    "eq",
    "ne",
    "equal",
    "not_equal",
    "accuracy_score",
    "classification_report",
    "confusion_matrix",
}


class Recorder:
    """A `location` is the number that the instrumenter gave to a call, a comparison or a subscript."""

    def __init__(self, flow: ScriptFlow, instrumenter: Instrumenter) -> None:
        self.recording = Recording(self._arrays_before_loops)
        self.variables: dict[str, Any] = {}
        self._watchers: dict[str, Watcher | None] = {}
        self._flow = flow
        self._locations = instrumenter.locations
        self._following: dict[int, set[Hashable]] = {}
        self._depth = 0
        self._arrays: list[Variable] = []

    def watcher_of(self, model: Any) -> Watcher:
        """The one that recorded this model's calls."""
        kind = type(backend_of(model))
        return next(
            each for name, each in self._watchers.items() if each and type(backend_named(name)) is kind
        )

    def callee(self, location: int, function: Any) -> Any:
        """The function that the script is about to call, or a stand-in that records the call."""
        for framework in loaded_frameworks():
            if framework not in self._watchers:
                self._watchers[framework] = backend_named(framework).watcher(self.recording)
        for watcher in filter(None, self._watchers.values()):
            if (watched := watcher.watched(location, function)) is not None:
                return watched
        name = getattr(function, "__name__", None)
        if isinstance(name, str) and name in _COMPARISONS:
            return partial(self._compare, location, function)
        return function

    def _compare(self, location: int, function: Any, *args: Any, **kwargs: Any) -> Any:
        operands = [getattr(function, "__self__", None), *args]
        for number, value in enumerate(operands[: len(self._locations[location].operands)]):
            self.operand(location, number, value)
        return function(*args, **kwargs)

    def operand(self, location: int, number: int, value: Any) -> Any:
        """Labels are what predictions are compared with: the operand that does not follow from the model."""
        if self.recording.latest_pass is None:
            return value
        from_model = self._following_from(self.recording.latest_pass.location)
        predicted = [not from_model.isdisjoint(reads) for reads in self._locations[location].operands]
        # In `labels.view_as(predicted)` both follow, but the predictions still come first.
        if any(predicted) and number != predicted.index(True) and hasattr(value, "__len__"):
            self.recording.offer_labels(value)
        return value

    def _following_from(self, location: int) -> set[Hashable]:
        if location not in self._following:
            self._following[location] = self._flow.following([self._locations[location].node])
        return self._following[location]

    def index(self, location: int, rows: Any) -> Any:
        """The script takes these rows out of something."""
        if isinstance(rows, slice | list | range) or getattr(rows, "ndim", 0) == 1:
            self.recording.draws[location] = Draw(rows)
        return rows

    def loop(self, iterable: Iterable[Any]) -> Iterator[Any]:
        """The same items. Meanwhile, the recording knows that this loop is running."""
        token = object()
        self.recording.loops.append(token)
        try:
            yield from iterable
        finally:
            self.recording.loops.remove(token)

    def variable(self, name: str, value: Any) -> None:
        """The script has assigned to a name that the user asked for."""
        self.variables[name] = value

    def __enter__(self) -> None:
        """A `for` or `while` statement starts. The data set is what the script has before the outermost one."""
        if not self._depth:
            self._arrays = _arrays_in_scope()
        self._depth += 1

    def __exit__(self, *error: object) -> None:
        self._depth -= 1

    def _arrays_before_loops(self) -> list[Variable]:
        return self._arrays if self._depth else _arrays_in_scope()


def _arrays_in_scope() -> list[Variable]:
    """Of the script, and of those of its functions that are running."""
    values: dict[int, Any] = {}
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if RECORDER in frame.f_globals:
            values |= {id(value): value for value in frame.f_locals.values()}
        frame = frame.f_back
    return [Variable(value) for value in values.values() if Variable.may_be(value)]
