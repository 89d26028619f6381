"""Knows which of the script's loops a call is made from, by the frames on its stack.

So a loop in a suspended generator, or in another thread, has no say in where an epoch starts.
"""

import sys
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from itertools import islice
from types import CodeType, FrameType
from typing import Any

from ...loaded import is_instance
from .instrument import RECORDER
from .positions import Variable

# A loop that has run so often without calling a model is taken for a helper's, where a look around costs too much.
_IDLE_RUNS = 20


class Loop:
    """One run of a loop statement or a comprehension, as a context manager."""

    def __init__(self, loops: "Loops", frame: FrameType, location: int) -> None:
        self._loops = loops
        self.frame = frame
        self.location = location
        self.outer: Loop | None = None
        # How many items follow the present one. It is known only where nothing in sight can end the loop early.
        self.remaining: int | None = None
        # The data set is among what the script had before the outermost loop.
        self.arrays: list[Variable] = []

    def count_down(self, iterable: Iterable[Any], length: int) -> Iterator[Any]:
        """The same items."""
        for number, item in enumerate(iterable, 1):
            self.remaining = length - number
            yield item

    def __enter__(self) -> None:
        self._loops.start(self)

    def __exit__(self, *error: object) -> None:
        self._loops.end(self)
        # A pass remembers its loop, and must not keep that function's variables alive.
        del self.frame


class Loops:
    """The `Stack` of a recording. `namespaces` are the globals of the modules that are followed."""

    def __init__(self) -> None:
        self.namespaces: list[dict[str, Any]] = []
        # The loops under way in each frame, from the outside in.
        self._open: dict[FrameType, list[Loop]] = {}
        self._idle_runs: Counter[int] = Counter()
        self._places: dict[tuple[int, int], Hashable] = {}

    def start(self, loop: Loop) -> None:
        loop.outer = self._around(loop.frame)
        if loop.outer is not None:
            loop.arrays = loop.outer.arrays
        elif self._idle_runs[loop.location] < _IDLE_RUNS:
            self._idle_runs[loop.location] += 1
            loop.arrays = self._arrays_in_scope()
        self._open.setdefault(loop.frame, []).append(loop)

    def end(self, loop: Loop) -> None:
        self._open[loop.frame].remove(loop)
        if not self._open[loop.frame]:
            del self._open[loop.frame]

    def items(self, location: int, iterable: Iterable[Any]) -> Iterator[Any]:
        """The same items, for a comprehension. Its own frame asks for them."""
        with Loop(self, sys._getframe(1), location):
            yield from iterable

    def counted(self, iterable: Any) -> Any:
        """The same items, for the `for` statement that has just started. A range is counted, even under tqdm."""
        plain = iterable.iterable if is_instance(iterable, "tqdm.std", "tqdm") else iterable
        loop = self.loop()
        if loop is None or type(plain) is not range or plain.stop > sys.maxsize:
            return iterable
        return loop.count_down(iterable, len(plain))

    def is_open_in(self, namespace: dict[str, Any]) -> bool:
        return any(frame.f_globals is namespace for frame in list(self._open))

    def loop(self) -> Loop | None:
        return self._around(sys._getframe(1))

    def will_run_again(self) -> bool:
        loop = self.loop()
        while loop is not None and (loop := loop.outer) is not None:
            if loop.remaining is not None:
                return loop.remaining > 0
        return False

    def path(self) -> Hashable:
        return tuple(self._place(frame.f_code, frame.f_lasti) for frame in _followed_frames())

    def arrays(self) -> list[Variable]:
        self._idle_runs.clear()
        loop = self.loop()
        return self._arrays_in_scope() if loop is None else loop.arrays

    def _place(self, code: CodeType, offset: int) -> Hashable:
        """In the source. The offset itself changes as the interpreter tunes a call."""
        # Hashing code takes long. The program keeps all of its code alive, so an id will do.
        key = id(code), offset
        if key not in self._places:
            # An instruction has two bytes.
            self._places[key] = code.co_filename, next(islice(code.co_positions(), offset // 2, None))
        return self._places[key]

    def _around(self, frame: FrameType | None) -> Loop | None:
        while frame is not None:
            if loops := self._open.get(frame):
                return loops[-1]
            frame = frame.f_back
        return None

    def _arrays_in_scope(self) -> list[Variable]:
        """Of the running functions and the followed modules, and those that objects of the user's classes hold."""
        scopes = [*(frame.f_locals for frame in _followed_frames()), *self.namespaces]
        values = {id(value): value for scope in scopes for value in list(scope.values())}
        modules = {namespace.get("__name__") for namespace in self.namespaces}
        for owner in list(values.values()):
            if type(owner).__module__ in modules:
                values |= {id(value): value for value in getattr(owner, "__dict__", {}).values()}
        return [Variable(value) for value in values.values() if Variable.may_be(value)]


def _followed_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if RECORDER in frame.f_globals:
            yield frame
        frame = frame.f_back
