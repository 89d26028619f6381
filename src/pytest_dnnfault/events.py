"""Tells whoever listens, such as the plugin, what the code inside a block did.

It imports nothing else of the package, so any layer can announce.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass


@dataclass(frozen=True)
class Used:
    """A campaign or a repair was made, or one of its gates is about to be judged at `p`."""

    result: object
    p: object = None


Listener = Callable[[Used], None]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def announce(event: Used) -> None:
    listener = _listener.get()
    if listener is not None:
        listener(event)
