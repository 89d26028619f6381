"""Some samples with their clean run, on which trials run."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..frameworks.graph import Tensor
from ..frameworks.samples import Batch
from ..sites import WEIGHTS, Site
from .claims import Claims
from .fast import run_fast
from .plain import run_plain
from .runner import Runner
from .strikes import Ints, Strikes
from .witness import Witness

# The witness picks among this many trials, whose scores are kept for it. Failures are a few in a hundred.
_MOST_CANDIDATES = 2048
_FEWEST_CANDIDATES = 128
_MOST_KEPT_SCORES = 2**21


@dataclass(frozen=True)
class Outcomes:
    predicted: Ints
    finite: NDArray[np.bool_]


class Chunk:
    """`numbers` are the samples' numbers in the data set. All else counts samples from 0 within the chunk.

    Building a chunk and running trials on it raise Refuted when the witness contradicts the engine.
    """

    def __init__(self, runner: Runner, witness: Witness, batch: Batch, numbers: Ints) -> None:
        self.runner = runner
        self.batch = batch
        self.numbers = numbers
        self._witness = witness
        self._activations: list[Tensor] = []
        program = runner.program
        if program is None:
            self.scores = witness.clean_scores(numbers)
        else:
            try:
                self._activations = program.clean_pass(batch)
            except Exception as error:
                raise runner.refuted(f"its captured graph does not run on all samples ({error})") from error
            output = program.tensor(program.graph.output, self._activations[program.graph.output])
            self.scores = runner.decider.table(program.arrays.to_numpy(output))
            witness.confirm_clean(numbers, self.scores)
        self.clean = witness.clean[numbers]

    def read(self, site: Site, samples: Ints, index: Ints) -> NDArray[Any]:
        """Clean values of a site."""
        runner = self.runner
        program = runner.program
        if site.target == WEIGHTS:
            return runner.adapter.read_weight(site.name, index)
        if program is not None and not runner.needs_plain(site):
            number = program.graph.site_nodes[site.name]
            layout = program.layouts[number]
            places, channels = layout.locate(index)
            flat = (samples * layout.positions + places) * layout.channels + channels
            return program.arrays.read(self._activations[number], flat)
        # A sample whose path skips the site reads as zeros.
        outputs = np.zeros((len(self.batch), site.size), site.format.dtype)
        for start in range(0, len(self.batch), runner.batch_size):
            rows = slice(start, start + runner.batch_size)
            with runner.adapter.tampered({site.name: lambda values, r=rows: np.copyto(outputs[r], values)}):
                runner.adapter.scores(self.batch[rows])
        return outputs[samples, index]

    def run(self, samples: Ints, strikes: Strikes, *, plain: bool = False) -> Outcomes:
        """Run trials; `samples` has each trial's sample."""
        outcomes = Outcomes(self.clean[samples], np.isfinite(self.scores).all(1)[samples])
        fast = np.flatnonzero(~self._plain_trials(samples, strikes, plain))
        picks = self._witness.picks_due(strikes, len(fast)) if len(fast) else 0
        candidates = self._candidates(fast) if picks else fast[:0]
        kept = self.scores[samples[candidates]]
        slots = np.full(len(samples), -1)
        slots[candidates] = np.arange(len(candidates))

        for trials, scores in self.scored(samples, strikes, plain):
            table = self.runner.decider.table(scores)
            self._record(outcomes, trials, table)
            wanted = slots[trials] >= 0
            kept[slots[trials[wanted]]] = table[wanted]

        if picks:
            claims = Claims(
                samples=self.numbers[samples[candidates]],
                strikes=strikes.of_trials(candidates),
                predicted=outcomes.predicted[candidates],
                finite=outcomes.finite[candidates],
                scores=kept,
            )
            for correction in self._witness.confirm(claims, picks, "the fast engine"):
                self._record(outcomes, candidates[[correction.trial]], correction.scores)
        return outcomes

    def scored(self, samples: Ints, strikes: Strikes, plain: bool) -> Iterator[tuple[Ints, NDArray[Any]]]:
        """Yield trials with their scores, unconfirmed. The trials that never appear have the clean scores."""
        runner = self.runner
        slow = self._plain_trials(samples, strikes, plain)[strikes.trial]
        if slow.any():
            yield from run_plain(runner.adapter, self.batch, samples, strikes[slow], runner.batch_size)
        if runner.program is not None and not slow.all():
            rest = strikes[~slow] if slow.any() else strikes
            yield from run_fast(runner.program, self._activations, samples, rest, runner.wave_bytes)

    def _plain_trials(self, samples: Ints, strikes: Strikes, plain: bool) -> NDArray[np.bool_]:
        sites = np.array([plain or self.runner.needs_plain(site) for site in strikes.sites], bool)
        trials = self._witness.tied[self.numbers[samples]]
        trials[strikes.trial[sites[strikes.site]]] = True
        return trials

    def _candidates(self, trials: Ints) -> Ints:
        count = np.clip(_MOST_KEPT_SCORES // self.scores.shape[1], _FEWEST_CANDIDATES, _MOST_CANDIDATES)
        if len(trials) <= count:
            return trials
        return np.sort(np.random.default_rng(0).choice(trials, count, replace=False))

    def _record(self, outcomes: Outcomes, trials: Ints, table: NDArray[Any]) -> None:
        outcomes.predicted[trials] = self.runner.decider.predict(table)
        outcomes.finite[trials] = np.isfinite(table).all(1)
