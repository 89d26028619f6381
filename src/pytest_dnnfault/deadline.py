"""The time after which campaigns start no more trials."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic

# Not a context variable, which the threads that a test starts would not inherit.
_deadlines: list[float] = []
_interruptible = ContextVar("interruptible", default=False)
# Work that is given up is lost, so what has begun may take this much longer.
_GRACE_SECONDS = 10


class OutOfTime(Exception):
    """Trials are needed, and the time for them is spent. The message says what to do."""


@contextmanager
def limited_to(seconds: float) -> Iterator[None]:
    """Set a deadline for all threads, this many seconds from now."""
    deadline = monotonic() + seconds
    _deadlines.append(deadline)
    try:
        yield
    finally:
        _deadlines.remove(deadline)


@contextmanager
def interruptible() -> Iterator[None]:
    """Let a `checkpoint` of this thread end the block."""
    token = _interruptible.set(True)
    try:
        yield
    finally:
        _interruptible.reset(token)


def checkpoint() -> None:
    """Raise OutOfTime in an `interruptible` block, once work that has begun must be given up."""
    if _interruptible.get() and grace_left() == 0:
        raise OutOfTime


def grace_left() -> float | None:
    """The seconds that work which has begun may still take, or None without a deadline."""
    if not _deadlines:
        return None
    return max(min(_deadlines) + _GRACE_SECONDS - monotonic(), 0)


def seconds_left() -> float:
    """Zero once a deadline has passed, and infinite without one."""
    return max(min(_deadlines, default=math.inf) - monotonic(), 0)
