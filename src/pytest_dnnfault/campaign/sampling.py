"""Draws the faults of trials at one site.

Guided sampling draws a small pool of values, looks at them, and picks one value and bit with a lean
towards large changes. The chance of that pick is known exactly, so its inverse keeps estimates unbiased.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..analysis.evidence import Setting
from ..analysis.intervals import Floats
from ..engine.chunk import Chunk
from ..engine.strikes import Ints, strike, widened
from ..formats import FORMATS
from ..sites import WEIGHTS, Site

GUIDED, UNIFORM, EXHAUSTIVE = SAMPLINGS = ("guided", "uniform", "exhaustive")
# Bounds must allow for failures that no trial showed, at the largest weight. Leaving most picks to
# chance keeps that weight near 1, so guided sampling is never much worse than uniform.
_EVEN_SHARE = 0.7
_POOL = 8
WEIGHT_CAPS = {GUIDED: 1 / _EVEN_SHARE, UNIFORM: 1.0, EXHAUSTIVE: 0.0}


@dataclass(frozen=True)
class Draws:
    """The random part of some trials, fixed before any clean value is seen.

    Guided draws hold a pool of indices and three uniform numbers. Others hold the faults themselves.
    """

    sample: Ints
    index: Ints
    bit: Ints
    chance: Floats

    def __getitem__(self, rows: Any) -> "Draws":
        return Draws(self.sample[rows], self.index[rows], self.bit[rows], self.chance[rows])


def draw(setting: Setting, number: int, samples: Ints, serials: Ints, rng: np.random.Generator) -> Draws:
    """Trials at the site with this number. `serials` counts each sample's trials at the site."""
    size, bits, count = setting.sites[number].size, np.array(setting.bits[number]), len(samples)
    unused = np.empty((count, 0))
    if setting.sampling == EXHAUSTIVE:
        index, which = np.divmod(serials[:, None], len(bits))
        return Draws(samples, index, bits[which], unused)
    if setting.sampling == GUIDED:
        index = rng.integers(size, size=(count, _POOL))
        return Draws(samples, index, rng.choice(bits, (count, 1)), rng.random((count, 3)))
    values, each = setting.faults_per_trial, setting.bits_per_fault
    index = np.repeat(_distinct(rng, size, count, values), each, axis=1)
    which = _distinct(rng, len(bits), count * values, each).reshape(count, values * each)
    return Draws(samples, index, bits[which], unused)


def _distinct(rng: np.random.Generator, population: int, count: int, each: int) -> Ints:
    """`count` rows of `each` different numbers below `population`, by Floyd's algorithm."""
    chosen = np.empty((count, each), np.int64)
    for column, top in enumerate(range(population - each, population)):
        candidate = rng.integers(top + 1, size=count)
        chosen[:, column] = np.where((chosen[:, :column] == candidate[:, None]).any(1), top, candidate)
    return chosen


def settle(
    setting: Setting, number: int, draws: Draws, chunk: Chunk, rows: Ints
) -> tuple[Ints, Ints, Floats]:
    """The indices, bits and weights of drawn trials, whose samples are at `rows` of the chunk."""
    if setting.sampling != GUIDED:
        return draws.index, draws.bit, np.ones(len(rows))
    site, bits = setting.sites[number], np.array(setting.bits[number])
    scores = harm_scores(site.dtype, setting.bits[number], setting.fault, harmful_size(chunk, site))
    running = scores.cumsum(1)
    keys = value_keys(chunk.read(site, np.repeat(rows, _POOL), draws.index.ravel())).reshape(-1, _POOL)
    pool = running[:, -1][keys].cumsum(1)

    # An even pick keeps the first value of the pool and the drawn bit, both of which are uniform.
    value, which = np.zeros(len(rows), np.int64), np.searchsorted(bits, draws.bit[:, 0])
    leaning = np.flatnonzero(draws.chance[:, 0] >= _EVEN_SHARE)
    value[leaning] = _pick(pool[leaning], draws.chance[leaning, 1])
    which[leaning] = _pick(running[keys[leaning, value[leaning]]], draws.chance[leaning, 2])
    every = np.arange(len(rows))
    lean = scores[keys[every, value], which] / pool[:, -1] * (_POOL * len(bits))
    weight = 1 / (_EVEN_SHARE + (1 - _EVEN_SHARE) * lean)
    return draws.index[every, value][:, None], bits[which][:, None], weight


def _pick(running: Floats, chance: Floats) -> Ints:
    return np.asarray((running[:, :-1] <= (chance * running[:, -1])[:, None]).sum(1))


def harmful_size(chunk: Chunk, site: Site) -> float:
    """The size of change from which harm is likely: that of the whole tensor that it lands in.

    It is a power of two, so that rounding on another machine does not alter the trials.
    """
    size = chunk.runner.norm(site)
    # A weight acts on every position of its layer, where an activation is one value among them.
    size = size / site.size**0.25 if site.target == WEIGHTS else size
    return float(2.0 ** np.round(np.log2(size)))


def value_keys(values: NDArray[Any]) -> Ints:
    """The sign and exponent bits of floats, and all bits of integers."""
    number_format = FORMATS[values.dtype.name]
    return np.asarray(values.view(number_format.raw) >> number_format.mantissa_bits).astype(np.int64)


@lru_cache(maxsize=256)
def harm_scores(dtype: str, bits: tuple[int, ...], kind: str, harmful: float) -> Floats:
    """For each key and bit, a positive score that rises to 1 with the size of the change."""
    number_format = FORMATS[dtype]
    keys = np.arange(2 ** (number_format.width - number_format.mantissa_bits), dtype=number_format.raw)
    sizes = np.zeros(len(keys) * len(bits))
    # A stuck mantissa bit changes one of these two patterns.
    for mantissa in (0, 2**number_format.mantissa_bits - 1):
        before = np.repeat((keys << number_format.mantissa_bits) | mantissa, len(bits)).view(
            number_format.dtype
        )
        after = before.copy()
        strike(after, np.arange(len(after)), np.tile(bits, len(keys)), kind, number_format)
        with np.errstate(all="ignore"):
            sizes = np.maximum(sizes, np.nan_to_num(np.abs(widened(after) - widened(before)), nan=np.inf))
    return np.asarray(np.clip(sizes, harmful * 1e-9, harmful).reshape(len(keys), len(bits)) / harmful)
