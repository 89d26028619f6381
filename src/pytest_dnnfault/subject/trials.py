"""Runs trials on a chunk, has the judge rule on them, and has the witness confirm some."""

import numpy as np

from ..columns import NOTHING, Ints, finite_rows
from ..engine.chunk import Chunk
from ..engine.results import Finished
from ..faults.strikes import Strikes, Struck
from ..tasks.rulings import Rulings, classes_of
from ..witness.claims import Claims
from .examination import Examination

# The witness picks among this many trials, whose outputs are kept for it. Failures are a few in a hundred.
_MOST_CANDIDATES = 2048
_FEWEST_CANDIDATES = 128
_MOST_KEPT_VALUES = 2**21


def run_trials(
    examination: Examination, chunk: Chunk, samples: Ints, strikes: Strikes, *, plain: bool = False
) -> tuple[Rulings, Struck]:
    """Each trial's ruling, and the values that each fault met. Raises Refuted.

    Args:
        examination: The subject.
        chunk: Its samples' clean run.
        samples: Each trial's sample in the chunk.
        strikes: The trials' faults, as a table of their own.
        plain: Run all trials on the plain executor.
    """
    judge = examination.judge
    witness = examination.witness
    clean = witness.answers(chunk.numbers)
    on_plain = chunk.plain_trials(len(samples), strikes) | witness.tied[chunk.numbers][samples] | plain
    on_engine = np.flatnonzero(~on_plain)
    picks = witness.picker.due_for(strikes, len(on_engine)) if len(on_engine) else 0
    candidates = _candidates(on_engine, chunk.outputs[0].size) if picks else NOTHING
    kept = chunk.outputs[samples[candidates]]
    slots = np.full(len(samples), -1)
    slots[candidates] = np.arange(len(candidates))

    unharmed = Rulings(np.zeros(len(clean), bool), classes_of(judge, clean), finite_rows(chunk.outputs))
    rulings = unharmed[samples]
    pieces = []
    for result in chunk.run(samples, strikes, on_plain):
        if isinstance(result, Finished):
            rulings[result.trials] = Rulings.of(judge, clean[samples[result.trials]], result.outputs)
            wanted = slots[result.trials] >= 0
            kept[slots[result.trials[wanted]]] = result.outputs[wanted]
        else:
            pieces.append(result)
    struck = Struck.gathered(len(strikes), pieces)

    if picks:
        claims = Claims(chunk.numbers[samples], strikes, rulings, struck=struck).of_trials(candidates)
        for correction in witness.confirm(claims.with_outputs(kept), picks, "the fast engine"):
            rulings[candidates[[correction.trial]]] = correction.ruling
    return rulings, struck


def _candidates(trials: Ints, values_each: int) -> Ints:
    count = int(np.clip(_MOST_KEPT_VALUES // values_each, _FEWEST_CANDIDATES, _MOST_CANDIDATES))
    if len(trials) <= count:
        return trials
    return np.sort(np.random.default_rng(0).choice(trials, count, replace=False))
