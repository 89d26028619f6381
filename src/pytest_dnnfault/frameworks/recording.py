"""What a framework's probe reports while a script runs, kept in bounded memory."""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Protocol

from .learning import Array

MOST_SAMPLES = 200_000
_EVALUATIONS_KEPT = 4


@dataclass
class Entry:
    """One call of the model. Only the framework's probe reads `payload`."""

    payload: Any
    size: int
    labels: Any = None


@dataclass
class Pass:
    """The model's calls from one place during one run of a loop, which is usually an epoch."""

    loop: object
    site: int
    entries: dict[Hashable, Entry] = field(default_factory=dict)
    size: int = 0
    labels: Any = None


class Recording:
    def __init__(self) -> None:
        self.loops: list[object] = []
        self.training: Pass | None = None
        self.evaluations: deque[Pass] = deque(maxlen=_EVALUATIONS_KEPT)
        self.latest: tuple[Pass, Entry] | None = None
        self.model: Any = None
        self.loss: Any = None

    def add(
        self, site: int, training: bool, entry: Entry, identity: Hashable = None, whole: bool = False
    ) -> None:
        """Calls with one `identity` are on the very same samples, and replace each other."""
        loop = self.loops[-1] if self.loops and not whole else object()
        if training:
            if self.training is None or self.training.loop is not loop:
                self.training = Pass(loop, site)
            current = self.training
            # Evaluations of an earlier model stay, until new ones replace them, but do not grow.
            for earlier in self.evaluations:
                earlier.loop = None
        else:
            current = next(
                (p for p in self.evaluations if p.loop is loop and p.site == site), Pass(loop, site)
            )
            if not current.entries:
                self.evaluations.append(current)
        key = identity or object()
        if key in current.entries:
            current.size -= current.entries.pop(key).size
        current.entries[key] = entry
        current.size += entry.size
        while current.size > MOST_SAMPLES and len(current.entries) > 1:
            current.size -= current.entries.pop(next(iter(current.entries))).size
        self.latest = current, entry

    def offer_labels(self, values: Any) -> None:
        """Labels for the latest call, or for its whole pass, whichever their number fits."""
        shape: Any = getattr(values, "shape", None) or ((len(values),) if isinstance(values, list) else ())
        if self.latest is not None and len(shape):
            current, entry = self.latest
            if shape[0] == entry.size and entry.labels is None:
                entry.labels = values
            elif shape[0] == current.size and current.labels is None:
                current.labels = values


class Probe(Protocol):
    """Recognises a framework's calls. It is built from the Recording."""

    def watched(self, site: int, function: Any) -> Callable[..., Any] | None:
        """A stand-in that records the call, or None for a function of no interest."""

    def results(self, recorded: Pass) -> tuple[Array, Array, list[Any]]:
        """The features, the scores, and each entry's labels."""

    def weights(self) -> dict[str, Array]: ...
