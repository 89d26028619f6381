"""A quick search for harmful faults, on a few samples."""

from contextlib import suppress

import numpy as np

from ..analysis.evidence import Setting
from ..analysis.trials import Trials
from ..columns import ceil_div
from ..engine.engine import Refuted
from ..faults.sites import WEIGHTS
from ..subject.examination import Examination
from .sampling import draw
from .shards import Job, run_draws

_SAMPLES = 32
# The number of trials falls with the size of a sample's activations, so that the search takes about a second.
_WORK_BYTES = 2**35
_FEWEST_TRIALS = 256
_MOST_TRIALS = 40_000
# A weight fault reaches every position at once, and costs about this many times as much.
_WEIGHT_COST = 16


def pilot(examination: Examination, setting: Setting) -> Trials:
    """Trials at all of the setting's sites."""
    budget = examination.engine.budget
    numbers = examination.definition.samples.evenly_spaced(min(_SAMPLES, budget.chunk_size))
    trials = _WORK_BYTES // budget.sample_bytes
    if setting.target == WEIGHTS:
        trials //= _WEIGHT_COST
    per_site = ceil_div(min(max(trials, _FEWEST_TRIALS), _MOST_TRIALS), len(setting.sites))
    samples = np.sort(np.resize(numbers, per_site))
    rng = np.random.default_rng(0)
    draws = [draw(setting, site, samples, samples, rng) for site in range(len(setting.sites))]
    job = Job(examination.identity, setting, setting.fault)
    with suppress(Refuted):
        return run_draws(examination, job, numbers, draws)
    return run_draws(examination, job, numbers, draws)
