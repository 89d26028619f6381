"""Tells which samples of a quantized model are far enough from a failure for pools.

Each layer of an int8 model rounds. One changed value makes a few others round the other way, and those a few
more, until a noise of about one step lies on all outputs. Every trial has its own draw of that noise, and a pool
shows only one. So the noise is drawn several times first, and a sample that it takes far is not pooled.
"""

from functools import cached_property

import numpy as np

from ..columns import Floats, Ints, Mask, ceil_div
from ..engine.chunk import Chunk
from ..engine.engine import Engine
from ..faults.kinds import FLIP
from ..faults.sites import WEIGHTS, Site
from ..faults.strikes import Strikes
from ..tasks.protocol import Judge
from .rounds import strains_of

DRAWS = 8
# So many samples have draws of their own, before the loudest of those stands for others.
_FEWEST_SAMPLES = 2
# No draw may go further than this share of the way to a failure.
_LARGEST_STRAIN = 1 / 4
# A draw moves so many values of each site by one step, which is enough to set off the noise in full.
_MOVED_SHARE = 1 / 8
_MOST_MOVED = 128
# The usual size of a float that is about to be rounded, in steps.
_STEPS = 32
# Bounds the memory of the draws that run together.
_FAULTS_AT_ONCE = 2**19


class Noise:
    """Serves one model. The noise is about as large on every sample, so most need no draws of their own."""

    def __init__(self, engine: Engine, judge: Judge) -> None:
        self._engine = engine
        self._judge = judge
        stored = (site for site in engine.sites if site.target != WEIGHTS and not site.by_name_only)
        self._sites = [site for site in stored if site.name in engine.adapter.rounded_sites]
        self._is_quiet: dict[int, bool] = {}
        # The largest strain of any draw, times its sample's room.
        self._loudest = 0.0

    def are_quiet(self, chunk: Chunk, samples: Ints, rooms: Floats) -> Mask:
        """For these samples of the chunk, which have these rooms."""
        if not (self._sites and len(samples)):
            return np.zeros(len(samples), bool)
        distinct, first, slots = np.unique(samples, return_index=True, return_inverse=True)
        # The least room comes first, since those samples need their own draws in any case.
        waiting = np.argsort(rooms[first], kind="stable")
        numbers = chunk.numbers[distinct].tolist()
        waiting = waiting[[numbers[row] not in self._is_quiet for row in waiting]]
        while count := self._next_count(rooms[first[waiting]]):
            rows, waiting = np.split(waiting, [count])
            self._draw(chunk, distinct[rows], rooms[first[rows]])
        return np.array([self._is_quiet.get(number, True) for number in numbers], bool)[slots]

    def _next_count(self, rooms: Floats) -> int:
        """How many of the samples with these ascending rooms are to have their draws together."""
        doubtful = int(np.count_nonzero(self._loudest > _LARGEST_STRAIN * rooms))
        needed = max(doubtful, _FEWEST_SAMPLES - len(self._is_quiet))
        return min(needed, len(rooms), ceil_div(_FAULTS_AT_ONCE, len(self._steps)))

    def _draw(self, chunk: Chunk, samples: Ints, rooms: Floats) -> None:
        steps = self._steps
        repeated = steps[np.tile(np.arange(len(steps)), len(samples))]
        strikes = repeated.restarted(repeated.trial + DRAWS * np.arange(len(samples)).repeat(len(steps)))
        on_plain = chunk.plain_trials(DRAWS * len(samples), strikes)
        strains, _ = strains_of(chunk, self._judge, samples.repeat(DRAWS), strikes, on_plain)
        by_sample = strains.reshape(-1, DRAWS).max(1)
        for number, strain, room in zip(chunk.numbers[samples].tolist(), by_sample, rooms, strict=True):
            self._loudest = max(self._loudest, strain * room)
            self._is_quiet[number] = bool(strain <= _LARGEST_STRAIN)

    @cached_property
    def _steps(self) -> Strikes:
        """The draws, as trials. They are the same for every sample."""
        rng = np.random.default_rng(0)
        sizes = np.array([site.size for site in self._sites])
        moved = np.clip(sizes * _MOVED_SHARE, 1, _MOST_MOVED).astype(np.int64)
        site = np.tile(np.arange(len(sizes)).repeat(moved), DRAWS)
        steps = np.array([self._step_at(each) for each in self._sites])
        unused = np.zeros_like(site)
        return Strikes(
            row=np.arange(len(site)),
            trial=np.arange(DRAWS).repeat(moved.sum()),
            site=site,
            index=rng.integers(sizes[site]),
            bit=unused,
            kind=unused,
            sites=self._sites,
            kinds=[FLIP],
            offset=rng.choice([-1, 1], len(site)) * steps[site],
        )

    def _step_at(self, site: Site) -> float:
        return self._engine.scales.typical(site) / _STEPS if site.format.mantissa_bits else 1.0
