"""A campaign's fixed, seeded sequence of stages, run as they are needed."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from ..analysis.classes import Classes
from ..analysis.evidence import Evidence, Setting
from ..analysis.intervals import Ints
from ..analysis.trials import Trials
from ..engine.runner import Refuted
from ..frameworks.samples import Samples

_BUDGET = 2_000_000
# A stage pays for a clean pass over the samples, so even the first has enough trials to outweigh it.
_FIRST_TRIALS = 2048
_FIRST_PER_SAMPLE = 32
_FIRST_PER_SITE = 16


def stage_sizes(sites: int, samples: int, max_trials: int | None) -> list[int]:
    """Trials per site in each stage. They double, until the budget is spent."""
    size = max(-(-max(_FIRST_TRIALS, _FIRST_PER_SAMPLE * samples) // sites), _FIRST_PER_SITE)
    left = max(_BUDGET // sites, size) if max_trials is None else max_trials
    sizes = []
    while left:
        sizes.append(min(size, left))
        left -= sizes[-1]
        size *= 2
    return sizes


@dataclass(frozen=True)
class Stage:
    """`clean` has each sample's clean class. Without `has_values`, the trials' struck values are NaN."""

    trials: Trials
    clean: Ints
    fallback: str | None
    has_values: bool


@dataclass
class Work:
    """What this process spent on a campaign."""

    trials: int = 0
    seconds: float = 0.0


class StageSource(Protocol):
    def after(self, done: Sequence[Stage]) -> Stage:
        """The next stage. Raises Refuted where all of them must run again."""

    def with_values(self, stage: Stage) -> Stage:
        """The stage with its struck values, if the model is still the one that they were in."""


@dataclass
class Stages:
    """`source` and `samples` are None for a loaded campaign, which has only the stages that were saved."""

    setting: Setting
    classes: Classes
    labels: Ints | None
    provenance: dict[str, Any]
    planned: int
    done: list[Stage]
    source: StageSource | None
    samples: Samples | None = None
    work: Work = field(default_factory=Work)

    @property
    def available(self) -> int:
        return self.planned if self.source else len(self.done)

    def evidence(self, depth: int) -> Evidence:
        """The first `depth` stages."""
        while len(self.done) < depth and self.source is not None:
            try:
                self.done.append(self.source.after(self.done))
            except Refuted:
                self.done.clear()
        trials = Trials.joined([stage.trials for stage in self.done[:depth]])
        clean = self.done[0].clean
        return Evidence(self.setting, self.classes, clean, self.labels, trials, self.planned, self.provenance)

    def read_values(self) -> None:
        """Fill in the struck values of stages that came from a cache."""
        if self.source is not None:
            self.done[:] = [each if each.has_values else self.source.with_values(each) for each in self.done]

    def with_values(self, evidence: Evidence) -> Evidence:
        """The evidence of all stages that have run, with the value that each fault struck."""
        self.read_values()
        return replace(evidence, trials=Trials.joined([stage.trials for stage in self.done]))
