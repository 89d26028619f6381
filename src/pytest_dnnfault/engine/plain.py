"""The plain executor: hooks and a full forward pass for every trial. It defines what is right."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..frameworks.interface import Adapter, Tamper
from ..frameworks.samples import Batch
from ..sites import WEIGHTS, Site
from .changes import find
from .strikes import Ints, Strikes, weights_struck


def run_plain(
    adapter: Adapter, batch: Batch, samples: Ints, strikes: Strikes, batch_size: int
) -> Iterator[tuple[Ints, NDArray[Any]]]:
    """Yield every trial that has a fault, with its scores."""
    in_weights, in_outputs = _by_target(strikes)
    in_outputs = in_outputs[np.argsort(in_outputs.trial, kind="stable")]
    unshared = np.setdiff1d(in_outputs.trial, in_weights.trial)
    for trials, shared in [(unshared, in_weights[:0]), *in_weights.alike()]:
        with weights_struck(adapter, shared):
            for start in range(0, len(trials), batch_size):
                rows = trials[start : start + batch_size]
                nearby = in_outputs.between(rows[0], rows[-1] + 1)
                found, at = find(rows, nearby.trial)
                tampers = {site.name: _tamper(site, s) for site, s in nearby[found].renumbered(at).by_site()}
                with adapter.tampered(tampers):
                    scores = adapter.scores(batch[samples[rows]])
                yield rows, scores


@contextmanager
def struck_throughout(adapter: Adapter, strikes: Strikes) -> Iterator[None]:
    """Let every sample meet the faults of one trial, for a while."""
    in_weights, in_outputs = _by_target(strikes)
    tampers = {site.name: _tamper(site, here, every_row=True) for site, here in in_outputs.by_site()}
    with weights_struck(adapter, in_weights), adapter.tampered(tampers):
        yield


def _by_target(strikes: Strikes) -> tuple[Strikes, Strikes]:
    is_weight = np.array([site.target == WEIGHTS for site in strikes.sites], bool)[strikes.site]
    return strikes[is_weight], strikes[~is_weight]


def _tamper(site: Site, strikes: Strikes, every_row: bool = False) -> Tamper:
    def tamper(output: NDArray[Any]) -> None:
        rows, size = output.shape
        if strikes.index.max() >= size:
            raise ValueError(f"{site.name!r} has {size} values on this input, too few for the fault's index.")
        here = strikes
        if every_row:
            here = strikes[np.tile(np.arange(len(strikes)), rows)]
            here = here.renumbered(np.repeat(np.arange(rows), len(strikes)))
        places, _, after = here.corrupt(here.trial * size + here.index, output.take)
        output.put(places, after)

    return tamper
