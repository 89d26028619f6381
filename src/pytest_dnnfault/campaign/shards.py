"""Runs one shard: draws its faults, and makes them into rows of the trial table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from ..analysis.evidence import MONITOR, Setting
from ..analysis.trials import Trials
from ..columns import Array, Ints, ceil_div, joined_ranges
from ..faults.kinds import FaultKind
from ..faults.strikes import Strikes
from ..subject.examination import Examination
from ..subject.identity import Identity
from ..subject.survey import Survey
from ..subject.trials import fail_unmonitored, run_trials
from ..tasks.rulings import Rulings, clean_classes
from .plan import Shard
from .sampling import Draws, draw, settled, with_strata


@dataclass(frozen=True)
class Job:
    """The faults to draw, and the subject that they are meant for, with its identity on each shape."""

    identities: tuple[Identity, ...]
    setting: Setting
    kind: FaultKind

    @classmethod
    def of(cls, survey: Survey, setting: Setting, kind: FaultKind) -> "Job":
        # A job travels with every shard, whose counts already allow for the sizes.
        return cls(survey.identities(), replace(setting, sizes=None), kind)

    def on(self, examination: Examination) -> "Job":
        """With the sites that samples of one shape have. One that their path lacks is empty."""
        own = examination.engine.site_named
        sites = tuple(own.get(site.name) or replace(site, shape=(0,)) for site in self.setting.sites)
        return replace(self, setting=replace(self.setting, sites=sites))

    def strikes(self, site: Array, index: Ints, bit: Array) -> Strikes:
        """For trials with these columns."""
        present = np.array([each.size > 0 for each in self.setting.sites])
        sites = list(compress(self.setting.sites, present))
        return Strikes.of_one_kind(self.kind, sites, (present.cumsum() - 1)[site], index, bit)

    def strikes_of(self, examination: Examination, trials: Trials) -> Strikes:
        """For trials on samples of one shape."""
        return self.on(examination).strikes(trials.site, trials.index, trials.bit)


@dataclass(frozen=True)
class ShardResult:
    """`clean` has the `clean_classes` of the shard's samples."""

    trials: Trials
    clean: Array


def rulings_of(trials: Trials) -> Rulings:
    """What the judge said of these trials."""
    return Rulings(trials.failed, trials.predicted.astype(np.int64), trials.finite, trials.events)


def run_shard(examination: Examination, job: Job, shard: Shard) -> ShardResult:
    """The examination is that of the shard's shape. Raises Refuted."""
    job = job.on(examination)
    # Part 0 of the first block must not share its seed with the plan's own.
    rng = np.random.default_rng([job.setting.seed, shard.stage, shard.first, shard.part + 1])
    numbers = shard.samples
    own = shard.own_trials
    draws = []
    earlier = 0
    for site, (starts, stops) in enumerate(zip(shard.starts, shard.stops, strict=True)):
        counts = stops - starts
        serials = joined_ranges(stops, counts)
        drawn = draw(job.setting, site, np.repeat(numbers, counts), serials, rng)
        draws.append(drawn[max(own.start - earlier, 0) : max(own.stop - earlier, 0)])
        earlier += len(serials)
    trials = run_in_chunks(examination, job, numbers, draws)
    return ShardResult(trials, clean_classes(examination.judge, examination.witness.answers(numbers)))


def run_in_chunks(examination: Examination, job: Job, numbers: Ints, draws: Sequence[Draws]) -> Trials:
    """Run each site's draws for these ascending samples. The job must be `on` their shape."""
    chunk_count = ceil_div(len(numbers), examination.engine.budget.chunk_size)
    trials = Trials.joined(
        [_run_draws(examination, job, own, draws) for own in np.array_split(numbers, chunk_count)]
    )
    if chunk_count > 1:
        return trials[np.argsort(trials.site, kind="stable")]
    return trials


def _run_draws(examination: Examination, job: Job, numbers: Ints, draws: Sequence[Draws]) -> Trials:
    """Run each site's draws for those samples that are in the range of `numbers`, which fit one chunk."""
    chunk = examination.chunks.holding(numbers)
    parts = []
    for site, drawn in enumerate(draws):
        in_range = slice(*np.searchsorted(drawn.sample, (numbers[0], numbers[-1] + 1)))
        parts.append(settled(job.setting, site, drawn[in_range], chunk))
    sample = np.concatenate([part.sample for part in parts])
    sites = np.repeat(np.arange(len(parts)), [len(part.sample) for part in parts])
    index = np.concatenate([part.index for part in parts])
    bit = np.concatenate([part.bit for part in parts])
    strikes = job.strikes(sites, index, bit)
    # An exhaustive campaign claims exact figures, so it takes no risk of a missed failure.
    pooled = job.setting.weight_cap > 0
    rulings, struck = run_trials(examination, chunk, chunk.rows_of(sample), strikes, pooled=pooled)
    dangerous = None
    if job.setting.defence == MONITOR:
        dangerous = fail_unmonitored(examination, chunk, chunk.rows_of(sample), strikes, rulings)
    trials = Trials(
        sample=sample.astype(np.int32),
        site=sites.astype(np.int32),
        index=index,
        bit=bit.astype(np.int8),
        weight=1 / np.concatenate([part.chance for part in parts]),
        failed=rulings.failed,
        predicted=rulings.predicted.astype(np.int32),
        finite=rulings.finite,
        events=rulings.events,
        dangerous=dangerous,
        before=struck.before.reshape(index.shape),
        after=struck.after.reshape(index.shape),
    )
    return with_strata(job.setting, trials, chunk)
