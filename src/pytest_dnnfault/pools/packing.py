"""Fills pools, and keeps those that cost less than their trials would alone."""

from dataclasses import dataclass

import numpy as np

from ..columns import Floats, Ints, Mask
from .members import Members
from .sites import SiteTable

# The strain that a full pool is expected to show. A pool is cleared up to 1/2, so few have to be split.
CAPACITY = 0.2
# A pool is kept where it saves this factor, since small faults that run alone often die out early.
_LEAST_SAVING = 2


@dataclass(frozen=True)
class Packing:
    """`pool` has the pool of each of the members in `rows`. Pools are numbered from 0, and `sample` has theirs."""

    rows: Ints
    pool: Ints
    sample: Ints

    def __len__(self) -> int:
        return len(self.sample)


def pack(members: Members, loads: Floats, sites: SiteTable) -> Packing:
    """Faults push in unrelated directions, so their `loads` add up as squares."""
    shares = np.square(loads / CAPACITY)
    alone = sites.alone[members.site]
    # A trial is left out if its share of a pool costs more than it does alone.
    rows = np.flatnonzero((shares < 1) & (shares * sites.pooled[members.site] < alone))
    if not len(rows):
        return Packing(rows, rows, rows)

    lanes = _lanes(members, sites)
    rows = rows[np.lexsort((shares[rows] / alone[rows], lanes[rows]))]
    starts_pool = _pool_starts(lanes[rows], shares[rows])
    first = np.flatnonzero(starts_pool)
    cost_alone = np.add.reduceat(alone[rows], first)
    cost_pooled = np.maximum.reduceat(sites.pooled[members.site[rows]], first)
    pays = cost_alone >= _LEAST_SAVING * cost_pooled

    pool = np.cumsum(starts_pool) - 1
    kept = pays[pool]
    numbers = np.cumsum(pays) - 1
    return Packing(rows[kept], numbers[pool[kept]], members.sample[rows[first[pays]]])


def _lanes(members: Members, sites: SiteTable) -> Ints:
    """Only trials in one lane may share a pool: they have the same sample, turn and target."""
    by_turn = members.sample * (members.turn.max() + 1) + members.turn
    return np.asarray(by_turn * 2 + sites.in_weights[members.site])


def _pool_starts(lanes: Ints, shares: Floats) -> Mask:
    """Where a new pool starts: with each lane, and each time that its shares add up to another whole."""
    new_lane = np.append(True, np.diff(lanes) != 0)
    total = np.cumsum(shares)
    before_lane = np.maximum.accumulate(np.where(new_lane, total - shares, 0))
    filled = np.floor(total - before_lane)
    return np.asarray(new_lane | np.append(True, np.diff(filled) != 0))
