"""The time after which campaigns start no more trials."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

# Not a context variable, which the threads that a test starts would not inherit.
_deadlines: list[float] = []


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


def seconds_left() -> float:
    """Zero once a deadline has passed, and infinite without one."""
    return max(min(_deadlines, default=math.inf) - monotonic(), 0)
