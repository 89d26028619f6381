"""Checks on the probes, before any trial: is the model repeatable, and does its graph hold together?"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..formats import FORMATS
from ..frameworks.graph import CaptureError
from ..frameworks.interface import Adapter
from ..frameworks.samples import Batch
from .agreement import gaps, rounding_share
from .program import Program
from .strikes import widened

# Threads may add up in another order from one call to the next.
_REPEATABLE = 1e-6


def repeatable_scores(adapter: Adapter, probes: Batch) -> NDArray[Any]:
    """The clean scores of the probes. The adapter finds random operations; this finds state that drifts."""
    scores = adapter.scores(probes)
    if not _agree(scores, adapter.scores(probes), _REPEATABLE):
        raise ValueError(
            "The model is not deterministic: the same input gave different scores in inference mode. "
            "Switch off what it draws at random, or remembers from one call to the next."
        )
    return scores


def samples_are_independent(adapter: Adapter, probes: Batch, scores: NDArray[Any]) -> bool:
    """Whether each probe has the same scores alone as in a batch."""
    alone = np.concatenate([adapter.scores(probes[:1]), adapter.scores(probes[1:])])
    return _agree(scores, alone, rounding_share(site.dtype for site in adapter.sites))


def check_graph(program: Program, probes: Batch) -> None:
    """Raise CaptureError unless the graph runs in its own types, with each sample on its own."""
    try:
        together = program.clean_pass(probes)
        # A batch of the same size runs the same kernels, so only another sample can change a result.
        doubled = program.clean_pass(probes[[1, 1]])
    except Exception as error:
        raise CaptureError(f"its captured graph does not run ({type(error).__name__}: {error})") from error
    program.calibrate(together)
    share = rounding_share(node.dtype for node in program.nodes)
    for number, node in enumerate(program.nodes):
        if program.passes_on(number):
            continue
        second = slice(program.layouts[number].positions, None)
        values = program.arrays.to_numpy(together[number][second])
        if node.dtype in FORMATS and values.dtype.name != node.dtype:
            raise CaptureError(f"its captured graph computes in {values.dtype}, where it uses {node.dtype}")
        if not _agree(values, program.arrays.to_numpy(doubled[number][second]), share):
            raise CaptureError("a sample's activations depend on the other samples in its batch")


def _agree(first: NDArray[Any], second: NDArray[Any], share: float) -> bool:
    if first.shape != second.shape:
        return False
    if np.array_equal(first, second):
        return True
    wide = widened(first)
    largest = np.abs(wide[np.isfinite(wide)]).max(initial=0)
    return bool((gaps(first, second) <= share * largest).all())
