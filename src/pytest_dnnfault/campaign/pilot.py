"""A quick search for harmful faults, on a few samples."""

from collections.abc import Sequence

import numpy as np

from ..analysis.evidence import Setting
from ..analysis.trials import Trials
from ..engine.runner import Refuted
from ..engine.strikes import Ints
from ..sites import WEIGHTS, Site
from .sampling import GUIDED, WEIGHT_CAPS, draw
from .shards import run_chunk
from .subject import Subject

_SAMPLES = 32
# The number of trials falls with the model's size, so that the search takes about a second.
_BYTES, _FEWEST, _MOST = 2**35, 256, 40_000


def pilot(
    subject: Subject, sites: Sequence[Site], bits: Sequence[tuple[int, ...]], kind: str
) -> tuple[Trials, Ints]:
    """Guided trials, and the clean class of each one's sample."""
    setting = Setting(
        tuple(sites), tuple(bits), kind, 1, 1, GUIDED, WEIGHT_CAPS[GUIDED], 0, "argmax", 0.95, 1.0
    )
    rng = np.random.default_rng(0)
    with subject.running() as runner:
        numbers = subject.samples.evenly_spaced(min(_SAMPLES, runner.chunk_size))
        budget = _BYTES // runner.sample_bytes // (16 if sites[0].target == WEIGHTS else 1)
        each = -(-min(max(budget, _FEWEST), _MOST) // len(sites))
        samples = np.sort(numbers[np.arange(each) % len(numbers)])
        draws = [draw(setting, site, samples, samples, rng) for site in range(len(sites))]
        try:
            trials, clean = run_chunk(subject.chunk(numbers), numbers, setting, kind, draws)
        except Refuted:
            trials, clean = run_chunk(subject.chunk(numbers), numbers, setting, kind, draws)
    return trials, clean[np.searchsorted(numbers, trials.sample)]
