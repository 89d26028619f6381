"""A campaign's fixed, seeded sequence of stages, run as they are needed."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..analysis.classes import Classes
from ..analysis.evidence import Evidence, Setting
from ..analysis.intervals import Ints
from ..analysis.trials import Trials
from ..faults import FaultKind
from ..frameworks.samples import Samples
from ..progress import progress
from .cache import ShardCache
from .dispatch import run_shards
from .shards import plan_stage
from .subject import Subject

_BUDGET = 2_000_000
# A stage pays for a clean pass over the samples, so even the first has enough trials to outweigh it.
_FIRST_TRIALS, _FIRST_PER_SAMPLE, _FIRST_PER_SITE = 2048, 32, 16


def stage_sizes(sites: int, samples: int, max_trials: int | None) -> list[int]:
    """Trials per site in each stage. They double, until the budget is spent."""
    size = max(-(-max(_FIRST_TRIALS, _FIRST_PER_SAMPLE * samples) // sites), _FIRST_PER_SITE)
    left = max(_BUDGET // sites, size) if max_trials is None else max_trials
    sizes = []
    while left:
        sizes.append(min(size, left))
        left, size = left - sizes[-1], 2 * size
    return sizes


@dataclass(frozen=True)
class Stage:
    """`clean` has each sample's clean class, in the first stage."""

    trials: Trials
    clean: Ints
    fallback: str | None


@dataclass
class Work:
    """What this process spent on a campaign."""

    trials: int = 0
    seconds: float = 0.0


@dataclass
class StageRunner:
    subject: Subject
    setting: Setting
    kind: FaultKind
    sizes: Sequence[int]
    cache: ShardCache
    executor: Executor | None
    identity: str
    work: Work = field(default_factory=Work)

    def __call__(self, number: int) -> Stage:
        with self.subject.running() as runner:
            if self.subject.identity != self.identity:
                raise RuntimeError("The model changed after this campaign began. Run a new campaign.")
            shards = plan_stage(
                self.setting, number, self.sizes[number], len(self.subject), runner.sample_bytes
            )
        with self.cache.locked():
            missing = [shard for shard in shards if self.cache.get(shard) is None]
            started = time.perf_counter()
            bar = progress(f"Fault campaign, stage {number + 1}", sum(map(len, missing)), "trials")
            finishing = run_shards(self.subject, self.setting, self.kind, missing, self.executor)
            # After an error, closing gives the model its own mode back at once.
            with bar as advance, closing(finishing):
                for shard, result in finishing:
                    self.cache.put(shard, result)
                    self.work.trials += len(shard)
                    advance(len(shard))
            self.work.seconds += time.perf_counter() - started
        results = [each for each in map(self.cache.get, shards) if each is not None]
        clean = [result.clean for shard, result in zip(shards, results, strict=True) if shard.part == 0]
        fallback = next((result.fallback for result in results if result.fallback), None)
        return Stage(Trials.joined([result.trials for result in results]), np.concatenate(clean), fallback)


@dataclass
class Stages:
    """`run` and `samples` are None for a loaded campaign, which has only the stages that were saved."""

    setting: Setting
    classes: Classes
    labels: Ints | None
    provenance: dict[str, Any]
    planned: int
    done: list[Stage]
    run: Callable[[int], Stage] | None
    samples: Samples | None = None
    work: Work = field(default_factory=Work)

    @property
    def available(self) -> int:
        return self.planned if self.run else len(self.done)

    def with_values(self, evidence: Evidence) -> Evidence:
        """The same evidence, with the value that each fault struck."""
        return evidence

    def evidence(self, depth: int) -> Evidence:
        """The first `depth` stages."""
        while len(self.done) < depth and self.run is not None:
            self.done.append(self.run(len(self.done)))
        trials = Trials.joined([stage.trials for stage in self.done[:depth]])
        clean = self.done[0].clean
        return Evidence(self.setting, self.classes, clean, self.labels, trials, self.planned, self.provenance)
