"""Users' faults and trial tables: checked, turned into columns, and run."""

import difflib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..engine.chunk import Chunk
from ..engine.runner import Runner
from ..engine.strikes import Ints, Strikes, groups
from ..errors import check_integer, listing, unknown
from ..faults import FLIP, KINDS, Fault, FaultKind
from ..progress import progress
from ..sites import WEIGHTS, Site

_REQUIRED = ("sample", "site", "index", "bit")
_OPTIONAL = ("fault", "trial")
# As alike as "fualt" is to "fault".
_NEAR_MISS = 0.8
_MOST_TRIALS_AT_ONCE = 2**17


def strikes_of(runner: Runner, faults: Sequence[Fault]) -> Strikes:
    """Faults that strike together, as trial 0."""
    for fault in faults:
        if not isinstance(fault, Fault):
            raise TypeError(f"A fault is a BitFlip, a StuckAt or a Corruption, not {fault!r}.")
    numbers = np.arange(len(faults))
    index, bit = (np.array([getattr(fault, name) for fault in faults], np.int64) for name in ("index", "bit"))
    names, kinds = [fault.site for fault in faults], [fault.kind for fault in faults]
    return checked_strikes(runner, (np.zeros_like(numbers), numbers, index, bit, numbers), names, kinds)


def checked_strikes(
    runner: Runner, columns: Sequence[Ints], names: Sequence[str], kinds: Sequence[FaultKind]
) -> Strikes:
    """From the columns trial, site, index, bit and kind, where site and kind point into the two lists."""
    trial, site, index, bit, kind = columns
    for each in kinds:
        if not callable(each) and each not in KINDS:
            raise ValueError(f"{unknown('fault', each, KINDS)} For a corruption, give the function itself.")
    given = [_site_named(runner, name) for name in names]
    sizes, widths = (
        np.array(x, np.int64)[site] for x in ([s.size for s in given], [s.format.width for s in given])
    )
    for what, values, limits in (("index", index, sizes), ("bit", bit, widths)):
        for row in np.flatnonzero((values < 0) | (values >= limits))[:1]:
            place = given[site[row]]
            label = f"The {what} at {place.name!r} ({place.dtype}, shape {place.shape})"
            check_integer(label, values[row], 0, int(limits[row]) - 1)
    sites = list(dict.fromkeys(given))
    renumbered = np.array([sites.index(each) for each in given], np.int64)
    return Strikes.of((trial, renumbered[site], index, bit, kind), sites, kinds)


def _site_named(runner: Runner, name: str) -> Site:
    if name not in runner.site_named:
        if calls := [other for other in runner.site_named if other.startswith(f"{name}#")]:
            raise ValueError(f"{name!r} is called several times. Choose one of {listing(calls)}.")
        raise unknown("site", name, runner.site_named)
    if name in runner.adapter.unread:
        raise ValueError(f"The model never reads {name!r} in inference, so no fault there can strike.")
    site = runner.site_named[name]
    return runner.site_named[runner.adapter.weight_owner(name)] if site.target == WEIGHTS else site


def replay_table(
    runner: Runner, load: Callable[[Ints], Chunk], sample_count: int, table: pd.DataFrame, plain: bool
) -> pd.DataFrame:
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"trials must be a DataFrame with the columns {listing(_REQUIRED)}.")
    _refuse_near_misses(table)
    if missing := [name for name in _REQUIRED if name not in table]:
        raise ValueError(f"The trials lack {listing(missing)}. Their columns are {listing(table.columns)}.")
    sample, index, bit = (_whole_numbers(table, name) for name in ("sample", "index", "bit"))
    for value in (sample.min(initial=0), sample.max(initial=0)):
        check_integer("The sample", value, 0, sample_count - 1)
    site, names = _site_codes(runner, table["site"])
    kind, kinds = (
        _codes(table["fault"].astype(object).fillna(FLIP)) if "fault" in table else (bit * 0, [FLIP])
    )
    trial = _codes(table["trial"])[0] if "trial" in table else np.arange(len(table))
    samples = np.zeros(trial.max(initial=-1) + 1, np.int64)
    samples[trial] = sample
    for row in np.flatnonzero(samples[trial] != sample)[:1]:
        raise ValueError(f"Trial {table['trial'].iloc[row]} has several samples; its rows must share one.")
    strikes = checked_strikes(runner, (trial, site, index, bit, kind), names, kinds)

    # Trials of one chunk get successive numbers, so that each chunk's faults are one slice.
    order = np.argsort(samples, kind="stable")
    rank = np.empty_like(order)
    rank[order] = np.arange(len(order))
    strikes, samples = strikes.renumbered(rank[trial])[np.argsort(rank[trial], kind="stable")], samples[order]
    clean, predicted, finite = np.empty_like(samples), np.empty_like(samples), np.empty(len(samples), bool)
    with progress("Replay", len(samples), "trials") as advance:
        for numbers, part in _parts(samples, runner.chunk_size):
            chunk, here = load(numbers), strikes.between(part.start, part.stop)
            rows = np.searchsorted(chunk.numbers, samples[part])
            outcomes = chunk.run(rows, here.renumbered(here.trial - part.start), plain=plain)
            clean[part], predicted[part], finite[part] = (
                chunk.clean[rows],
                outcomes.predicted,
                outcomes.finite,
            )
            # The next chunk must not be built while this one is held.
            del chunk
            advance(len(rows))
    before, after, at = strikes.values[:, 0], strikes.values[:, 1], rank[trial]
    return table.assign(
        before=before, after=after, clean=clean[at], predicted=predicted[at], finite=finite[at]
    )


def _parts(samples: Ints, chunk_size: int) -> Iterator[tuple[Ints, slice]]:
    """For trials in the order of their samples: each chunk's samples, with slices of its trials."""
    distinct, slots = np.unique(samples, return_inverse=True)
    for number, rows in groups(slots // chunk_size):
        for start in range(rows[0], rows[-1] + 1, _MOST_TRIALS_AT_ONCE):
            part = slice(start, min(start + _MOST_TRIALS_AT_ONCE, rows[-1] + 1))
            yield distinct[number * chunk_size : (number + 1) * chunk_size], part


def _refuse_near_misses(table: pd.DataFrame) -> None:
    """A misspelt optional column would be ignored, and other faults would run."""
    absent = [name for name in (*_REQUIRED, *_OPTIONAL) if name not in table]
    for column in table.columns:
        tidied = str(column).strip().lower()
        if meant := difflib.get_close_matches(tidied, absent, n=1, cutoff=_NEAR_MISS):
            raise ValueError(f"The trials have a column {column!r}. Rename it to {meant[0]!r}, or drop it.")


def _site_codes(runner: Runner, column: pd.Series) -> tuple[Ints, list[str]]:
    """A CSV reader turns the names of a Sequential's layers into numbers, and both "1.1" and "1.10" into one."""
    codes, values = _codes(column)
    if all(isinstance(value, str) for value in values):
        return codes, values
    every = pd.Series(list(runner.site_named), dtype=object)
    as_numbers = pd.to_numeric(every, errors="coerce")
    names = []
    for value in values:
        meant = [value] if isinstance(value, str) else every[as_numbers == value].tolist() or [str(value)]
        if len(meant) > 1:
            raise ValueError(
                f"The site {value} was read as a number, and could be any of {listing(meant)}. "
                'Read the file with dtype={"site": str}.'
            )
        names.append(meant[0])
    return codes, names


def _codes(column: pd.Series) -> tuple[Ints, list[Any]]:
    codes, values = pd.factorize(column)
    if (codes < 0).any():
        raise ValueError(f"The column {column.name!r} is empty in row {column.index[np.argmin(codes)]}.")
    return codes.astype(np.int64), list(values)


def _whole_numbers(table: pd.DataFrame, name: str) -> Ints:
    values = pd.to_numeric(table[name], errors="coerce").to_numpy(float, na_value=np.nan)
    for row in np.flatnonzero(~np.isfinite(values) | (values != np.floor(values)))[:1]:
        found = table[name].iloc[row]
        raise ValueError(
            f"The column {name!r} needs whole numbers, but row {table.index[row]} has {found!r}."
        )
    return np.asarray(values.astype(np.int64))
