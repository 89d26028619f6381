"""Shows how far long work has come: as a bar in a terminal, and as a line every half minute in a log."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from time import monotonic
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from tqdm import tqdm

# Work that ends sooner would only make the terminal flicker.
_QUIET_SECONDS = 2
# Often enough for CI services, which end a job that prints nothing for some minutes.
_LOG_SECONDS = 30


@dataclass(frozen=True)
class _Display:
    stream: TextIO
    bars: bool


# Not a context variable, which the threads that a test starts would not inherit.
_displays: list[_Display] = []


@contextmanager
def shown_on(stream: TextIO, *, bars: bool) -> Iterator[None]:
    """Send the progress of all threads to a stream other than standard error, as bars or as lines."""
    _displays.append(_Display(stream, bars))
    try:
        yield
    finally:
        _displays.pop()


class Progress:
    """Call it with each number of units done. The time left follows from their pace."""

    def __init__(self, title: str, total: int, unit: str, bar: "tqdm") -> None:
        self._title = title
        self._total = total
        self._unit = unit
        self._bar = bar
        self._done = 0
        self._started = monotonic()

    def __call__(self, units: int) -> None:
        self._done += units
        self._bar.total = self._total
        self._bar.update(units)

    def expect(self, units: int) -> None:
        """Revise how many units are still to come."""
        self._total = self._done + units

    def expect_at_least(self, units: int) -> None:
        """The same, unless more are expected already."""
        self.expect(max(units, self._total - self._done))

    def skip(self, units: int) -> None:
        """These need no work, and so say nothing of the pace."""
        self._total -= units

    def line(self) -> str:
        """Such as "Gate 'no sinks': 8,000 of about 24,000 trials in 00:30, about 01:00 left"."""
        clock = self._bar.format_interval
        spent = monotonic() - self._started
        line = f"{self._title}: {self._done:,} of about {self._total:,} {self._unit} in {clock(spent)}"
        if self._done:
            line += f", about {clock(spent * (self._total - self._done) / self._done)} left"
        return line


@contextmanager
def progress(title: str, total: int, unit: str) -> Iterator[Progress]:
    """Show the progress of a block, if it takes a while.

    Args:
        title: The text before the figures.
        total: How many units the work has, as far as is known.
        unit: What is counted, such as "trials".
    """
    from tqdm import tqdm

    display = _displays[-1] if _displays else _Display(sys.stderr, bool(sys.stderr and sys.stderr.isatty()))
    with tqdm(
        desc=title,
        total=total,
        unit=f" {unit}",
        unit_scale=True,
        delay=_QUIET_SECONDS,
        leave=False,
        # The mean pace, since shards finish in bursts.
        smoothing=0,
        file=display.stream,
        disable=not display.bars,
    ) as bar:
        state = Progress(title, total, unit, bar)
        if display.bars or display.stream is None:
            yield state
        else:
            with _logged(state, display.stream):
                yield state


@contextmanager
def _logged(state: Progress, stream: TextIO) -> Iterator[None]:
    """A thread writes the lines, since one unit of work can take longer than their interval."""
    finished = threading.Event()
    # pytest sets this to the test's id and its phase, which tells parallel workers' lines apart.
    test, _, _ = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")
    suffix = f" ({test})" if test else ""

    def log() -> None:
        # A closed stream is no reason to disturb the work.
        with suppress(OSError, ValueError):
            while not finished.wait(_LOG_SECONDS):
                stream.write(f"{state.line()}{suffix}\n")
                stream.flush()

    thread = threading.Thread(target=log, name="dnnfault progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
