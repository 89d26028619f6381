"""Gets a stage's trials from the cache, the workers or this process, and has the witness confirm them."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace

import numpy as np

from ..analysis.evidence import Setting
from ..analysis.trials import Trials
from ..engine.runner import Refuted, Runner
from ..faults import FaultKind
from ..progress import progress
from .cache import ShardCache
from .confirmation import confirm_trials, with_values
from .dispatch import Job, run_shards
from .shards import Shard, ShardResult, plan_stage
from .stages import Stage, Work
from .subject import Subject


class SubjectChangedError(RuntimeError):
    def __init__(self, what: str) -> None:
        super().__init__(f"The {what} changed after this campaign began. Run a new campaign.")


class StageRunner:
    """Make it while the subject is running. `cache` is None where trials cannot be reused safely.

    Once the witness has refuted anything, every stage runs here, on the plain executor, and is not kept.
    """

    def __init__(
        self,
        subject: Subject,
        setting: Setting,
        kind: FaultKind,
        sizes: Sequence[int],
        cache: ShardCache | None,
        executor: Executor | None,
    ) -> None:
        self.work = Work()
        self._subject = subject
        self._job = Job(subject.examination.identity, setting, kind)
        self._sites = subject.examination.runner.sites
        self._sizes = sizes
        self._cache = cache
        self._executor = executor
        self._refutation = subject.examination.runner.refutation

    def after(self, done: Sequence[Stage]) -> Stage:
        try:
            # Workers may be threads of this process, which need the model themselves.
            with self._running() if self._executor is None else nullcontext():
                return self._stage(done)
        except Refuted as refutation:
            self._refutation = str(refutation)
            self._executor = None
            if self._cache is not None:
                self._cache.discard()
            self._cache = None
            raise

    def with_values(self, stage: Stage) -> Stage:
        with suppress(SubjectChangedError, Refuted), self._running():
            trials = with_values(self._subject.examination, self._job.setting, self._job.kind, stage.trials)
            return replace(stage, trials=trials, has_values=True)
        return stage

    @contextmanager
    def _running(self) -> Iterator[Runner]:
        with self._subject.running() as runner:
            examination = self._subject.examination
            if changed := examination.identity.change_from(self._job.identity):
                raise SubjectChangedError(changed)
            if examination.missed_a_path or runner.sites != self._sites:
                raise SubjectChangedError("model")
            if self._refutation is not None:
                runner.refuted(self._refutation)
            elif runner.refutation is not None:
                # Another campaign has shown meanwhile that the engine cannot be trusted with this model.
                raise Refuted(runner.refutation)
            yield runner

    def _stage(self, done: Sequence[Stage]) -> Stage:
        number = len(done)
        with self._running() as runner:
            if done and self._cache is None:
                self._confirm_unchanged(done[-1])
            self._subject.examination.witness.owe(1)
            shards = plan_stage(
                self._job.setting, number, self._sizes[number], len(self._subject), runner.sample_bytes
            )
        with nullcontext() if self._cache is None else self._cache.locked():
            results = {shard.name: self._cache and self._cache.get(shard) for shard in shards}
            cached = [shard for shard in shards if results[shard.name]]
            missing = [shard for shard in shards if not results[shard.name]]
            found = {name: result for name, result in results.items() if result}
            self._confirm(cached, found, "the cache")
            found.update(self._compute(missing, number))
            if self._executor is not None:
                self._confirm(missing, found, "a worker")
        ordered = [found[shard.name] for shard in shards]
        clean = [found[shard.name].clean for shard in shards if shard.part == 0]
        return Stage(
            trials=Trials.joined([result.trials for result in ordered]),
            clean=done[0].clean if done else np.concatenate(clean),
            fallback=runner.fallback,
            has_values=all(result.has_values for result in ordered),
        )

    def _compute(self, shards: Sequence[Shard], stage: int) -> dict[str, ShardResult]:
        results = {}
        started = time.perf_counter()
        bar = progress(f"Fault campaign, stage {stage + 1}", sum(map(len, shards)), "trials")
        with (
            bar as advance,
            closing(run_shards(self._subject, self._job, shards, self._executor)) as finishing,
        ):
            for shard, result in finishing:
                results[shard.name] = result
                if self._cache is not None:
                    self._cache.put(shard, result)
                self.work.trials += len(shard)
                advance(len(shard))
        self.work.seconds += time.perf_counter() - started
        return results

    def _confirm(self, shards: Sequence[Shard], results: dict[str, ShardResult], source: str) -> None:
        if not shards:
            return
        with self._running():
            examination = self._subject.examination
            examination.witness.begin()
            for shard in shards:
                result = results[shard.name]
                examination.witness.confirm_stored_clean(shard.samples, result.clean, source)
                confirm_trials(examination, self._job.setting, self._job.kind, result.trials, source)

    def _confirm_unchanged(self, earlier: Stage) -> None:
        """Where the identity does not show every edit, the model must still bear out its earlier trials."""
        examination = self._subject.examination
        if not examination.identity.computation.complete:
            examination.forget_answers()
        elif not callable(self._job.kind):
            return
        examination.witness.begin()
        try:
            examination.witness.confirm_stored_clean(
                np.arange(len(earlier.clean)), earlier.clean, "an earlier stage"
            )
            confirm_trials(examination, self._job.setting, self._job.kind, earlier.trials, "an earlier stage")
        except Refuted as refutation:
            raise SubjectChangedError("model") from refutation
