"""Runs trials on a chunk, in pools or alone, has the judge rule on them, and has the witness confirm some."""

import numpy as np

from ..columns import NOTHING, Ints, Mask, find
from ..engine.chunk import Chunk
from ..engine.results import Finished
from ..faults.strikes import Strikes, Struck
from ..pools.members import Members
from ..pools.pooler import NOTHING_CLEARED, Clearance
from ..tasks.rulings import Rulings
from ..witness.claims import Claims
from .examination import Examination

# The witness picks among this many trials, whose outputs are kept for it. Failures are a few in a hundred.
_MOST_CANDIDATES = 2048
_FEWEST_CANDIDATES = 8
_MOST_KEPT_VALUES = 2**24


def run_trials(
    examination: Examination,
    chunk: Chunk,
    samples: Ints,
    strikes: Strikes,
    *,
    plain: bool = False,
    pooled: bool = True,
) -> tuple[Rulings, Struck]:
    """Each trial's ruling, and the values that each fault met. Raises Refuted.

    Args:
        examination: The subject.
        chunk: Its samples' clean run.
        samples: Each trial's sample in the chunk.
        strikes: The trials' faults in trial order, as a table of their own.
        plain: Run every trial alone on the plain executor.
        pooled: Let pools clear small faults.
    """
    tied = examination.witness.are_tied(chunk.numbers)[samples]
    clearance = NOTHING_CLEARED
    if pooled and not plain and examination.may_pool:
        clearance = examination.pooler.clear(chunk, samples, strikes, ~tied)
    on_plain = chunk.plain_trials(len(samples), strikes) | tied | plain
    trials = _Trials(examination, chunk, samples, strikes, on_plain, clearance.struck)

    cleared = clearance.cleared
    trials.run_alone(np.delete(np.arange(len(samples)), cleared.trial), clearance.left)
    # What the trials that ran alone have shown can put cleared ones in doubt.
    while len(cleared) and (in_doubt := examination.pooler.doubts(cleared)).any():
        doubted = cleared[in_doubt]
        trials.run_alone(doubted.trial, doubted)
        cleared = cleared[~in_doubt]
    if len(cleared):
        trials.confirm_pools(clearance, cleared)
    return trials.rulings, trials.struck


def fail_unmonitored(
    examination: Examination, chunk: Chunk, samples: Ints, strikes: Strikes, rulings: Rulings
) -> Mask:
    """Which trials fail without the model's monitors. Their NaN hides that, so the flagged ones run again."""
    flagged = ~rulings.finite
    failed = rulings.failed & ~flagged
    strikes = strikes[flagged[strikes.trial]]
    clean = examination.witness.answers(chunk.numbers)
    with examination.engine.adapter.unmonitored():
        for result in chunk.run(samples, strikes, chunk.plain_trials(len(samples), strikes)):
            if isinstance(result, Finished):
                own = clean[samples[result.trials]]
                failed[result.trials] = Rulings.of(examination.judge, own, result.outputs).failed
    return np.asarray(failed)


class _Trials:
    """`rulings` start out as those of the clean run, which is what a cleared trial keeps."""

    def __init__(
        self,
        examination: Examination,
        chunk: Chunk,
        samples: Ints,
        strikes: Strikes,
        on_plain: Mask,
        previewed: Struck,
    ) -> None:
        self._examination = examination
        self._judge = examination.judge
        self._witness = examination.witness
        self._chunk = chunk
        self._samples = samples
        self._strikes = strikes
        self._on_plain = on_plain
        self._clean = self._witness.answers(chunk.numbers)
        self._unharmed = Rulings.unharmed(self._judge, self._clean, chunk.outputs)
        self.rulings = self._unharmed[samples]
        self.struck = Struck.gathered(len(strikes), [previewed])

    def run_alone(self, trials: Ints, small: Members) -> None:
        """Run these ascending trials. The `small` ones among them tell of their sites' gains."""
        chunk = self._chunk
        samples = self._samples
        chosen = np.zeros(len(samples), bool)
        chosen[trials] = True
        strikes = self._strikes[chosen[self._strikes.trial]]
        on_engine = np.flatnonzero(chosen & ~self._on_plain)
        picks = self._witness.picker.due_for(strikes, len(on_engine)) if len(on_engine) else 0
        candidates = _candidates(on_engine, chunk.outputs[0].size) if picks else NOTHING
        kept = chunk.outputs[samples[candidates]]
        strains = np.zeros(len(small))

        for result in chunk.run(samples, strikes, self._on_plain):
            if isinstance(result, Struck):
                self.struck.fill(result)
                continue
            own = samples[result.trials]
            self.rulings[result.trials] = Rulings.of(self._judge, self._clean[own], result.outputs)
            rows, slots = find(candidates, result.trials)
            kept[slots] = result.outputs[rows]
            rows, slots = find(small.trial, result.trials)
            if len(rows):
                strains[slots] = self._judge.strain(chunk.outputs[own[rows]], result.outputs[rows])

        if len(small):
            self._examination.pooler.gains.learn_alone(small, strains)
        if picks:
            claims = self._claims(self.struck).of_trials(candidates).with_outputs(kept)
            for correction in self._witness.confirm(claims, picks, "the fast engine"):
                self.rulings[candidates[[correction.trial]]] = correction.ruling

    def confirm_pools(self, clearance: Clearance, cleared: Members) -> None:
        """Have the model itself run the heaviest of the cleared trials alone, and some of the pools."""
        count = self._witness.picker.due_for_pools(clearance.passes)
        if not count:
            return
        loads = self._examination.pooler.gains.loads(cleared)
        heaviest = cleared.trial[np.argsort(-loads)[:count]]
        self._witness.confirm_all(self._claims(None).of_trials(np.sort(heaviest)), "a pool of trials")

        # A pool strikes many sites, so its outputs show a wrong step anywhere in the fast engine.
        pools = next(each for each in clearance.pools if each.passed.any())
        on_engine = np.flatnonzero((pools.passed & ~pools.on_plain)[: len(pools.outputs)])[:count]
        claims = Claims(self._chunk.numbers[pools.samples], pools.strikes, self._unharmed[pools.samples])
        claims = claims.with_outputs(pools.outputs).of_trials(on_engine)
        self._witness.confirm_all(claims, "the fast engine")

    def _claims(self, struck: Struck | None) -> Claims:
        return Claims(self._chunk.numbers[self._samples], self._strikes, self.rulings, struck=struck)


def _candidates(trials: Ints, values_each: int) -> Ints:
    count = int(np.clip(_MOST_KEPT_VALUES // values_each, _FEWEST_CANDIDATES, _MOST_CANDIDATES))
    if len(trials) <= count:
        return trials
    return np.sort(np.random.default_rng(0).choice(trials, count, replace=False))
