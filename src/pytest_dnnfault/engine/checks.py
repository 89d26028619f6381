"""Checks that a model can be judged, and that its graph computes what it computes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..frameworks.graph import CaptureError
from ..frameworks.interface import Adapter
from ..frameworks.samples import Batch
from .program import Program
from .strikes import widened

# Other batch sizes and memory layouts add up in another order.
_TOLERANCE = {"float64": 1e-8, "float32": 1e-3, "float16": 5e-2, "bfloat16": 2e-1}


def checked_scores(adapter: Adapter, probes: Batch) -> NDArray[Any]:
    """The clean scores of the probes, which must be the same every time."""
    first, *others = (widened(adapter.scores(probes)) for _ in range(3))
    if not all(_agree(first, other, 1e-6) for other in others):
        raise ValueError(
            "The model is not deterministic: the same input gave different scores in inference mode. "
            "Switch off its random layers, such as a dropout that is called with training=True."
        )
    return adapter.scores(probes)


def samples_are_independent(adapter: Adapter, probes: Batch, scores: NDArray[Any]) -> bool:
    """Whether each probe has the same scores alone as in a batch."""
    alone = np.concatenate([adapter.scores(probes[:1]), adapter.scores(probes[1:])])
    return _agree(scores, alone, 1e-5)


def check_graph(program: Program, probes: Batch, scores: NDArray[Any]) -> None:
    """Raise CaptureError unless the graph gives the model's scores, with each sample on its own."""
    arrays = program.arrays
    try:
        together, alone = program.clean_pass(probes), program.clean_pass(probes[1:])
    except Exception as error:
        raise CaptureError(f"its captured graph does not run ({type(error).__name__}: {error})") from error
    check_output(program, together, scores)
    program.calibrate(together)
    for number, (both, one) in enumerate(zip(together, alone, strict=True)):
        if not program.passes_on(number):
            second = arrays.to_numpy(both[program.layouts[number].positions :])
            if not _agree(second, arrays.to_numpy(one), _tolerance(program)):
                raise CaptureError("a sample's activations depend on the other samples in its batch")


def check_output(program: Program, clean: list[Any], scores: NDArray[Any]) -> None:
    output = program.graph.output
    own = program.arrays.to_numpy(program.tensor(output, clean[output]))
    if own.size != scores.size or not _agree(own.ravel(), scores.ravel(), _tolerance(program)):
        raise CaptureError("its captured graph does not give the model's own scores")


def _tolerance(program: Program) -> float:
    return max(_TOLERANCE.get(node.dtype, 0) for node in program.nodes)


def _agree(first: NDArray[Any], second: NDArray[Any], tolerance: float) -> bool:
    if first.shape != second.shape or np.array_equal(first, second):
        return first.shape == second.shape
    first, second = widened(first), widened(second)
    scale = np.abs(first[np.isfinite(first)]).max(initial=0)
    return np.allclose(first, second, rtol=0, atol=tolerance * scale, equal_nan=True)
