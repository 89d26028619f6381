"""Splits a stage into seeded shards, and runs one. Neither depends on memory, workers or batch size."""

from dataclasses import dataclass

import numpy as np

from ..analysis.evidence import Setting
from ..analysis.trials import Trials
from ..engine.chunk import Chunk
from ..engine.strikes import Ints, Strikes
from ..faults import FaultKind
from .replay import checked_strikes
from .sampling import EXHAUSTIVE, Draws, draw, settle
from .subject import Subject

SHARD_TRIALS = 2**16
SHARD_BYTES = 384 * 1024**2


@dataclass(frozen=True)
class Shard:
    """For each site and each sample from `first` on, the trials numbered `starts` to `stops`."""

    stage: int
    first: int
    part: int
    starts: Ints
    stops: Ints

    def __len__(self) -> int:
        return int((self.stops - self.starts).sum())

    @property
    def name(self) -> str:
        return f"{self.stage}-{self.first}-{self.part}"

    @property
    def samples(self) -> Ints:
        return self.first + np.arange(self.starts.shape[1])


@dataclass(frozen=True)
class ShardResult:
    """`clean` has the clean class of each of the shard's samples."""

    trials: Trials
    clean: Ints
    has_values: bool


def plan_stage(setting: Setting, stage: int, trials: int, samples: int, sample_bytes: int) -> list[Shard]:
    """Spread `trials` per site evenly over the samples; a random subset of them gets one more."""
    if setting.sampling == EXHAUSTIVE:
        each = [site.size * len(bits) for site, bits in zip(setting.sites, setting.bits, strict=True)]
        counts = np.repeat(np.array(each)[:, None], samples, axis=1)
    else:
        rng = np.random.default_rng([setting.seed, stage])
        counts = np.full((len(setting.sites), samples), trials // samples)
        for row in counts:
            row[rng.choice(samples, trials % samples, replace=False)] += 1
    shards = []
    step = max(1, SHARD_BYTES // sample_bytes)
    for first in range(0, samples, step):
        block = counts[:, first : first + step]
        # The first stage visits even samples without trials, for their clean classes.
        parts = max(-(-int(block.sum()) // SHARD_TRIALS), stage == 0)
        shards += [Shard(stage, first, n, block * n // parts, block * (n + 1) // parts) for n in range(parts)]
    return shards


def run_shard(subject: Subject, setting: Setting, kind: FaultKind, shard: Shard) -> ShardResult:
    rng = np.random.default_rng([setting.seed, shard.stage, shard.first, shard.part + 1])
    numbers = shard.samples
    draws = []
    for site, (starts, stops) in enumerate(zip(shard.starts, shard.stops, strict=True)):
        counts = stops - starts
        serials = np.arange(counts.sum()) + np.repeat(stops - counts.cumsum(), counts)
        draws.append(draw(setting, site, np.repeat(numbers, counts), serials, rng))
    with subject.running() as runner:
        parts = [
            run_chunk(subject.chunk(own), own, setting, kind, draws)
            for own in np.array_split(numbers, -(-len(numbers) // runner.chunk_size))
        ]
        trials = Trials.joined([trials for trials, _ in parts])
        if len(parts) > 1:
            trials = trials[np.argsort(trials.site, kind="stable")]
        return ShardResult(trials, np.concatenate([clean for _, clean in parts]), has_values=True)


def run_chunk(
    chunk: Chunk, numbers: Ints, setting: Setting, kind: FaultKind, draws: list[Draws]
) -> tuple[Trials, Ints]:
    columns = []
    for site, drawn in enumerate(draws):
        own = drawn[slice(*np.searchsorted(drawn.sample, (numbers[0], numbers[-1] + 1)))]
        rows = np.searchsorted(chunk.numbers, own.sample)
        columns.append((rows, np.full(len(rows), site), *settle(setting, site, own, chunk, rows)))
    rows, sites, index, bit, weight = (np.concatenate(column) for column in zip(*columns, strict=True))
    faults = index.shape[1]
    trial = np.repeat(np.arange(len(rows)), faults)
    strikes: Strikes = checked_strikes(
        chunk.runner,
        (trial, sites[trial], index.ravel(), bit.ravel(), np.zeros_like(trial)),
        [site.name for site in setting.sites],
        [kind],
    )
    outcomes = chunk.run(rows, strikes)
    trials = Trials(
        chunk.numbers[rows].astype(np.int32),
        sites.astype(np.int32),
        index,
        bit.astype(np.int8),
        strikes.values[:, 0].reshape(index.shape),
        strikes.values[:, 1].reshape(index.shape),
        outcomes.predicted.astype(np.int32),
        outcomes.finite,
        weight,
    )
    return trials, chunk.clean[np.searchsorted(chunk.numbers, numbers)]
