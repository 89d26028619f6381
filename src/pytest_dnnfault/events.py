"""Tells whoever listens, such as the plugin, what the code inside a block did.

It imports nothing else of the package, so any layer can announce.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Used:
    """A campaign, an assessment or a repair was made, or its `gate` is being judged, and holds what `gated` says."""

    result: object
    gate: str | None = None
    gated: object = None


@dataclass(frozen=True)
class Judged:
    """A gate has reached its verdict."""

    verdict: Any


Event = Used | Judged
Listener = Callable[[Event], None]

# Not a context variable, which the threads that a block starts would not inherit.
_listeners: list[Listener] = []


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Hear the events of all threads. Of nested blocks, only the innermost hears.

    Args:
        listener: Called with each event, in the thread that announces it.
    """
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def announce(event: Event) -> None:
    """Pass an event to the listener, if there is one.

    Args:
        event: What happened.
    """
    # A slice, because another thread may end the block between a check and a read.
    for listener in _listeners[-1:]:
        listener(event)
