"""A progress bar that appears only when work takes a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TextIO

# The plugin points this at the terminal, past pytest's output capture.
stream: ContextVar[TextIO | None] = ContextVar("stream", default=None)
# Work that ends sooner would only make the terminal flicker.
_QUIET_SECONDS = 2


@contextmanager
def progress(title: str, total: int, unit: str) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances the bar by a number of units.

    Args:
        title: The text before the bar.
        total: How many units the work has.
        unit: What is counted, such as "trials".
    """
    from tqdm import tqdm

    # disable=None keeps bars out of logs that are not a terminal.
    with tqdm(
        desc=title,
        total=total,
        unit=f" {unit}",
        unit_scale=True,
        delay=_QUIET_SECONDS,
        leave=False,
        file=stream.get(),
        disable=None,
    ) as bar:
        yield bar.update
