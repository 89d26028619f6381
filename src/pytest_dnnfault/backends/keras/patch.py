"""Replaces one of TensorFlow's functions for a while."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Patch:
    """The replacement holds, in every thread, for as long as any thread is inside `applied`."""

    def __init__(self, owner: Any, name: str, replacement: Any) -> None:
        self._owner = owner
        self._name = name
        self._replacement = replacement
        self.original = getattr(owner, name)
        self._lock = threading.Lock()
        self._open_blocks = 0

    @contextmanager
    def applied(self) -> Iterator[None]:
        with self._lock:
            self._open_blocks += 1
            setattr(self._owner, self._name, self._replacement)
        try:
            yield
        finally:
            with self._lock:
                self._open_blocks -= 1
                if not self._open_blocks:
                    setattr(self._owner, self._name, self.original)
