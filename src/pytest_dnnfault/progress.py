"""A progress bar that appears only when work takes a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TextIO

# The plugin points this at the terminal, past pytest's output capture.
stream: ContextVar[TextIO | None] = ContextVar("stream", default=None)


@contextmanager
def progress(title: str, total: int, unit: str) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances the bar."""
    from tqdm import tqdm

    # disable=None keeps bars out of logs that are not a terminal.
    with tqdm(
        desc=title,
        total=total,
        unit=f" {unit}",
        unit_scale=True,
        delay=2,
        leave=False,
        file=stream.get(),
        disable=None,
    ) as bar:
        yield bar.update
