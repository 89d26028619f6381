"""The object that instrumented code calls."""

import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from ...backends.recorded import Draw
from ...backends.recording import Recording, Watcher
from ...backends.registry import backend_named, backend_of, loaded_frameworks
from .arena import Arena
from .dataflow import ProgramFlow
from .instrument import Location
from .loops import Loop, Loops

_COMPARISONS = {
    "eq",
    "ne",
    "equal",
    "not_equal",
    "accuracy_score",
    "classification_report",
    "confusion_matrix",
}
_ROUTINES = {FunctionType, MethodType, BuiltinFunctionType}


class Recorder:
    """A `location` is the number that the instrumenter gave to a call, a comparison, a subscript or a loop.

    `follow` is told the name of each module that is imported by a computed name. While the recording is paused, each
    method hands back what it is given at once: a compiler that traces the model then finds nothing to stumble over.
    """

    def __init__(self, flow: ProgramFlow, locations: list[Location], follow: Callable[[str], None]) -> None:
        self.loops = Loops()
        self.recording = Recording(self.loops, Arena().empty)
        self.script_variables: dict[str, Any] = {}
        self.module_variables: dict[str, Any] = {}
        self._flow = flow
        self._locations = locations
        self._follow = follow
        self._stopped = True
        self._module_count = 0
        self._watchers: dict[str, Watcher] = {}
        # Of the functions and methods that are worth a closer look.
        self._names = set(_COMPARISONS)

    def __reduce__(self) -> tuple[Any, ...]:
        """A function that is sent to another process by value takes its globals along, and records nothing there."""
        return Recorder, (ProgramFlow(), [], id)

    @contextmanager
    def active(self) -> Iterator[None]:
        """It records in this block alone."""
        self._stopped = False
        self.recording.paused = False
        try:
            with self.recording.cleanup:
                yield
        finally:
            self._stopped = True
            self.recording.paused = True

    def watcher_of(self, model: Any) -> Watcher:
        """The one that recorded this model's calls."""
        kind = type(backend_of(model))
        return next(each for name, each in self._watchers.items() if type(backend_named(name)) is kind)

    def callee(self, location: int, function: Any) -> Any:
        """The function that the script is about to call, or a stand-in that records the call."""
        if self.recording.paused:
            return function
        if len(sys.modules) != self._module_count:
            self._watch_new_frameworks()
        if type(function) in _ROUTINES and getattr(function, "__name__", None) not in self._names:
            return function
        for watcher in self._watchers.values():
            if (watched := watcher.watched(location, function)) is not None:
                return watched
        name = getattr(function, "__name__", None)
        if isinstance(name, str) and name in _COMPARISONS:
            return partial(self._call_comparison, location, function)
        return function

    def _watch_new_frameworks(self) -> None:
        self._module_count = len(sys.modules)
        for framework in loaded_frameworks():
            if framework not in self._watchers and (
                watcher := backend_named(framework).watcher(self.recording)
            ):
                self._watchers[framework] = watcher
                self._names |= watcher.names

    def _call_comparison(self, location: int, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._compared(location, [getattr(function, "__self__", None), *args])
        return function(*args, **kwargs)

    def comparison(self, location: int, equal: bool, left: Any, right: Any) -> Any:
        """`left == right`, or else `left != right`."""
        if not self.recording.paused:
            self._compared(location, [left, right])
        return operator.eq(left, right) if equal else operator.ne(left, right)

    def _compared(self, location: int, operands: Sequence[Any]) -> None:
        """Labels are what predictions are compared with: the operand that does not follow from the model."""
        latest = self.recording.latest_pass
        if latest is None:
            return
        from_model = self._flow.following(self._locations[latest.location].node)
        pairs = zip(operands, self._locations[location].operands, strict=False)
        arrays = [
            (value, not from_model.isdisjoint(reads)) for value, reads in pairs if hasattr(value, "__len__")
        ]
        if len(arrays) < 2:
            return
        (first, first_follows), (second, second_follows) = arrays[:2]
        # In `labels.view_as(predicted)` both follow, but the predictions usually come first.
        if first_follows:
            self.recording.offer_labels(second, compared_with=first)
        elif second_follows:
            self.recording.offer_labels(first, compared_with=second)

    def index(self, location: int, rows: Any) -> Any:
        """The script takes these rows out of something."""
        if self.recording.paused:
            return rows
        axes = getattr(rows, "ndim", None)
        # Under a tracer the number of axes may be a symbol.
        if isinstance(rows, slice | list | range) or (isinstance(axes, int) and axes == 1):
            self.recording.draws[location] = Draw(rows)
        return rows

    def loop(self, location: int) -> AbstractContextManager[None]:
        """A `for` or `while` statement runs in this block."""
        if self.recording.paused:
            return nullcontext()
        if len(sys.modules) != self._module_count:
            self._watch_new_frameworks()
        return Loop(self.loops, sys._getframe(1), location)

    def counted(self, iterable: Iterable[Any]) -> Any:
        """A `for` statement goes over these, and has no way out before their end."""
        if self.recording.paused:
            return iterable
        return self.loops.counted(iterable)

    def items(self, location: int, iterable: Iterable[Any]) -> Iterable[Any]:
        """A comprehension goes over these."""
        if self.recording.paused:
            return iterable
        return self.loops.items(location, iterable)

    def imported(self, module: Any) -> Any:
        """The script has imported this by a computed name."""
        if not self._stopped and isinstance(module, ModuleType):
            self._follow(module.__name__)
        return module

    def variable(self, in_script: bool, name: str, value: Any) -> None:
        """The script, or another module, has assigned to a name that the user asked for."""
        variables = self.script_variables if in_script else self.module_variables
        variables[name] = value
