"""The plain executor: hooks and a full forward pass for every trial. It defines what is right."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import listing
from ..frameworks.interface import Adapter, Tamper
from ..frameworks.samples import Batch
from ..sites import WEIGHTS, Site
from .changes import find
from .strikes import Ints, Strikes, weights_struck


class MissedFaultError(RuntimeError):
    """A fault never struck, or its site is not what it was."""


class _Striker:
    """Strikes the faults at one site, each in its trial's row, or in `every_row`."""

    def __init__(self, site: Site, strikes: Strikes, every_row: bool) -> None:
        self._site = site
        self._strikes = strikes
        self._every_row = every_row
        self.struck = False

    def __call__(self, output: NDArray[Any]) -> None:
        site = self._site
        strikes = self._strikes
        rows, size = output.shape
        if output.dtype.name != site.dtype:
            raise MissedFaultError(f"{site.name!r} holds {output.dtype} in this call, and not {site.dtype}.")
        if strikes.index.max() >= size:
            raise ValueError(f"{site.name!r} has {size} values on this input, too few for the fault's index.")
        if self._every_row:
            repeated = strikes[np.tile(np.arange(len(strikes)), rows)]
            strikes = repeated.renumbered(np.repeat(np.arange(rows), len(strikes)))
        if rows:
            places, _, after = strikes.corrupt(strikes.trial * size + strikes.index, output.take)
            output.put(places, after)
            self.struck = True


def run_plain(
    adapter: Adapter,
    batch: Batch,
    samples: Ints,
    strikes: Strikes,
    batch_size: int,
    first: Mapping[str, Tamper] | None = None,
) -> Iterator[tuple[Ints, NDArray[Any]]]:
    """Yield every trial that has a fault, with its scores. The `first` tampers act before the faults do."""
    in_weights, in_outputs = _by_target(strikes)
    in_outputs = in_outputs[np.argsort(in_outputs.trial, kind="stable")]
    unshared = np.setdiff1d(in_outputs.trial, in_weights.trial)
    for trials, shared in [(unshared, in_weights[:0]), *in_weights.alike()]:
        results = []
        with weights_struck(adapter, shared):
            for start in range(0, len(trials), batch_size):
                rows = trials[start : start + batch_size]
                nearby = in_outputs.between(rows[0], rows[-1] + 1)
                found, at = find(rows, nearby.trial)
                strikers = _strikers(nearby[found].renumbered(at), every_row=False)
                with adapter.preserved(), adapter.tampered(_chained(first or {}, strikers)):
                    results.append((rows, adapter.scores(batch[samples[rows]])))
        # The caller never sees the model while it holds a fault.
        yield from results


@contextmanager
def struck_throughout(adapter: Adapter, strikes: Strikes) -> Iterator[None]:
    """Let every sample meet the faults of one trial, for a while. Each must have struck by the end."""
    in_weights, in_outputs = _by_target(strikes)
    strikers = _strikers(in_outputs, every_row=True)
    with weights_struck(adapter, in_weights), adapter.preserved(), adapter.tampered(strikers):
        yield
    if missed := [name for name, striker in strikers.items() if not striker.struck]:
        raise MissedFaultError(
            f"The fault at {listing(missed)} never struck, because no call computed that output. Call the "
            "model itself inside the block, and not a copy of it or a graph that was traced from it."
        )


def _by_target(strikes: Strikes) -> tuple[Strikes, Strikes]:
    is_weight = np.array([site.target == WEIGHTS for site in strikes.sites], bool)[strikes.site]
    return strikes[is_weight], strikes[~is_weight]


def _strikers(strikes: Strikes, every_row: bool) -> dict[str, _Striker]:
    return {site.name: _Striker(site, here, every_row) for site, here in strikes.by_site()}


def _chained(first: Mapping[str, Tamper], second: Mapping[str, Tamper]) -> dict[str, Tamper]:
    def both(name: str) -> Tamper:
        def tamper(output: NDArray[Any]) -> None:
            first[name](output)
            second[name](output)

        return tamper

    return {**first, **second, **{name: both(name) for name in first.keys() & second.keys()}}
