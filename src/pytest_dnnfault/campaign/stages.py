"""A campaign's stages: it runs them as they are needed, and gives the evidence of the first few."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from ..analysis.evidence import Evidence
from ..engine.engine import Refuted
from ..progress import Progress, progress
from .results import Results
from .runner import Runner


class Stages:
    """All views of one campaign share it. A saved campaign has no `runner`.

    Attributes:
        while_gating: Gives a context that every gate runs in.
    """

    def __init__(self, results: Results, runner: Runner | None) -> None:
        self.results = results
        self.runner = runner
        self.while_gating: Callable[[], AbstractContextManager[object]] = nullcontext
        # The evidence that was last asked to be kept, and the latest other.
        self._evidence: dict[int, Evidence] = {}
        self._kept_depth = 0

    @property
    def available(self) -> int:
        """How many there can be."""
        return len(self.results.stages) if self.runner is None else self.results.planned

    def ensure(self, depth: int, shown: Progress | None = None) -> None:
        """Have the first stages run. Where a later one refutes the engine, they all run again."""
        stages = self.results.stages
        if len(stages) >= depth or self.runner is None:
            return
        with nullcontext(shown) if shown else progress("Fault campaign", 0, "trials") as shown:
            while len(stages) < depth:
                with self._dropping_refuted():
                    stages.append(self.runner.stage_after(stages, shown))

    def evidence(self, depth: int, *, keep: bool = False) -> Evidence:
        """Of the first stages. With `keep`, it outlasts those that gates look at."""
        self.ensure(depth)
        if keep:
            self._kept_depth = depth
        if depth not in self._evidence:
            for other in self._evidence.keys() - {self._kept_depth}:
                del self._evidence[other]
            self._evidence[depth] = self.results.evidence(depth)
        return self._evidence[depth]

    def growth_left(self, depth: int) -> float:
        """How many times the trials of the first stages the budget allows."""
        if depth == self.available:
            return 1.0
        if self.runner is None:
            # Whatever a saved campaign has is free to look at.
            return math.inf
        planned = self.runner.planned_trials
        return float(planned[-1] / planned[depth - 1])

    def expect_growth(self, depth: int, growth: float, shown: Progress) -> None:
        """Show the trials up to the first stage that has `growth` times those of the first `depth`."""
        if self.runner is not None:
            planned = self.runner.planned_trials
            enough = planned[planned >= growth * planned[depth - 1]].min(initial=planned[-1])
            done = sum(len(stage.trials) for stage in self.results.stages)
            shown.expect(max(int(enough) - done, 0))

    def read_values(self, depth: int) -> None:
        """Fill in the struck values of stages that came from a cache."""
        stages = self.results.stages
        for number, stage in enumerate(stages[:depth]):
            if stage.trials.before is None and self.runner is not None:
                stages[number] = self.runner.with_values(stage)

    def check_unchanged(self) -> None:
        """A verdict on a model that is no longer there would pass for one on the model that is."""
        if self.runner is not None and self.results.stages:
            with self._dropping_refuted():
                self.runner.check_unchanged(self.results.stages[-1])

    @contextmanager
    def _dropping_refuted(self) -> Iterator[None]:
        try:
            yield
        except Refuted:
            self.results.stages.clear()
            self._evidence.clear()


class Reading:
    """One gate's way through a campaign's stages. It starts again if those are replaced."""

    def __init__(self, stages: Stages, start: int = 1) -> None:
        self.stages = stages
        self.depth = start
        self._start = start
        self._first: object = None

    @property
    def is_at_end(self) -> bool:
        return self.depth >= self.stages.available

    @property
    def is_stale(self) -> bool:
        """Whether nothing has been read yet, or what was read has been refuted since."""
        stages = self.stages.results.stages
        return not stages or stages[0] is not self._first

    def read(self, shown: Progress) -> Evidence:
        self.stages.ensure(self.depth, shown)
        if self.is_stale:
            self._first = self.stages.results.stages[0]
            self.depth = self._start
        return self.stages.evidence(self.depth)
