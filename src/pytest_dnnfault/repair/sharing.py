"""Lets the tests of one pytest run share a repair, also across xdist's workers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..files import replacing
from .outcome import Outcome
from .result import Repair
from .transport.wire import decode, encode


@dataclass(frozen=True)
class SharedRepairs:
    """It must not outlast the run, since a deployment's data cannot be told from what it was.

    Attributes:
        folder: One that all workers see, or None where there are no others.
        campaign_options: The defaults of the repairs' fault campaigns.
    """

    folder: Path | None
    campaign_options: Mapping[str, Any]
    _repairs: dict[str, Repair] = field(default_factory=dict)

    def repair(self, key: str, run: Callable[[], Outcome], judge: Callable[[Outcome], Repair]) -> Repair:
        """Only the first to ask for a key runs it. Each process then judges the outcome on a model of its own."""
        if key not in self._repairs:
            self._repairs[key] = judge(self._outcome(key, run))
        return self._repairs[key]

    def _outcome(self, key: str, run: Callable[[], Outcome]) -> Outcome:
        if self.folder is None:
            return run()
        path = self.folder / f"repair-{key}.npz"
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                stored = encode(run())
                with replacing(path) as file:
                    file.write(stored)
        outcome: Outcome = decode(path.read_bytes())
        return outcome
