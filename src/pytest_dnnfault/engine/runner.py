"""A model ready for trials: chooses the executor, and runs it on one chunk of samples at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..frameworks.graph import CaptureError, Tensor
from ..frameworks.interface import Adapter
from ..frameworks.samples import Batch, Samples
from ..sites import WEIGHTS, Site
from .checks import check_graph, check_output, checked_scores, samples_are_independent
from .decisions import Decider
from .fast import run_fast
from .plain import run_plain
from .program import Program
from .strikes import Ints, Strikes, widened

DEFAULT_MEMORY = 2 * 1024**3
# The budget is split between the clean cache and the waves. A wave's arrays stay below the size at
# which the allocator maps fresh pages for each, which costs more than the arithmetic on them.
_CACHE_SHARE, _WAVE_SHARE = 1 / 4, 1 / 80
_HOST_WAVE_BYTES = 26 * 1024**2
_PLAIN_BATCH_BYTES = 128 * 1024**2


@dataclass(frozen=True)
class Outcomes:
    predicted: Ints
    finite: NDArray[np.bool_]
    damage: NDArray[np.float64] | None


class Runner:
    """`fallback` says why the plain executor runs all trials, or is None."""

    def __init__(
        self, adapter: Adapter, probes: Batch, *, plain: bool, threshold: float | None, memory: int | None
    ) -> None:
        self.adapter, self.probes = adapter, probes
        self.sites = adapter.sites
        self.site_named = {site.name: site for site in self.sites}
        scores = checked_scores(adapter, probes)
        self.decider = Decider.for_scores(scores, adapter.last_step, threshold)
        self.program: Program | None = None
        self.fallback, self._batchable = adapter.obstacle, adapter.batchable
        self._scales: dict[str, float] = {}
        self.sample_bytes = sum(
            site.size * site.format.dtype.itemsize
            for site in self.sites
            if site.target != WEIGHTS and not site.by_name_only
        ) + sum(array[0].nbytes for array in probes.arrays)
        if adapter.graph is not None:
            program = Program(adapter, adapter.graph)
            self.sample_bytes = program.sample_bytes
            try:
                check_graph(program, probes, scores)
                self.program = program
            except CaptureError as error:
                self.give_up_graph(error)
        else:
            self._batchable = self._batchable and samples_are_independent(adapter, probes, scores)
        if plain:
            self.program, self.fallback = None, "plain=True asks for it"

        on_device = adapter.arrays.device_memory()
        memory = memory or (on_device // 2 if on_device else DEFAULT_MEMORY)
        kernels = self.program.kernel_bytes if self.program else 0
        self.chunk_size = max(1, int((memory - kernels) * _CACHE_SHARE) // self.sample_bytes)
        self.wave_bytes = int(memory * _WAVE_SHARE)
        if not on_device:
            self.wave_bytes = min(self.wave_bytes, _HOST_WAVE_BYTES)

    def give_up_graph(self, error: CaptureError) -> None:
        self.program, self.fallback, self._batchable = None, str(error), False

    @property
    def batch_size(self) -> int:
        """Samples per full forward pass."""
        return min(max(1, _PLAIN_BATCH_BYTES // self.sample_bytes), self.chunk_size) if self._batchable else 1

    def needs_plain(self, site: Site) -> bool:
        if self.program is None:
            return True
        return site.target != WEIGHTS and site.name not in self.program.graph.site_nodes

    def forward(self, batch: Batch) -> NDArray[Any]:
        """The model's own scores, one row per sample."""
        size = self.batch_size
        parts = [self.adapter.scores(batch[start : start + size]) for start in range(0, len(batch), size)]
        return np.concatenate([self.decider.table(part) for part in parts])

    def forward_all(self, samples: Samples) -> NDArray[Any]:
        """The same for a data set, of which one batch is read at a time."""
        return np.concatenate([self.forward(batch) for batch in samples.batches(self.batch_size)])

    def norm(self, site: Site) -> float:
        """The size of a typical clean tensor at a site, as a root of the sum of squares."""
        if site.name not in self._scales:
            if site.target == WEIGHTS:
                spread = np.linspace(0, site.size - 1, min(site.size, 4096)).astype(np.int64)
                self._note_scale(site.name, self.adapter.read_weight(site.name, spread))
            else:
                names = [other.name for other in self.sites if other.target != WEIGHTS]
                self._scales.update(dict.fromkeys(names, 1.0))
                notes = {name: lambda values, n=name: self._note_scale(n, values) for name in names}
                with self.adapter.tampered(notes):
                    self.adapter.scores(self.probes)
        return self._scales[site.name] * float(np.sqrt(site.size))

    def _note_scale(self, name: str, values: NDArray[Any]) -> None:
        wide = widened(values)
        with np.errstate(over="ignore"):
            mean_square = float(np.square(wide[np.isfinite(wide)]).sum()) / wide.size
        self._scales[name] = np.sqrt(mean_square) if 0 < mean_square < np.inf else 1.0


class Chunk:
    """Some samples with their clean run. Samples are numbered from 0 within the chunk."""

    def __init__(self, runner: Runner, batch: Batch, numbers: Ints) -> None:
        self.runner, self.batch, self.numbers = runner, batch, numbers
        self._activations: list[Tensor] = []
        if (program := runner.program) is not None:
            self._activations = program.clean_pass(batch)
            if program.graph.branches_on_inputs:
                try:
                    check_output(program, self._activations, runner.forward(batch))
                except CaptureError:
                    runner.give_up_graph(CaptureError("it takes another path for some of the inputs"))
        if (program := runner.program) is not None:
            output = program.tensor(program.graph.output, self._activations[program.graph.output])
            self.scores = runner.decider.table(program.arrays.to_numpy(output))
        else:
            self.scores = runner.forward(batch)
        self.clean = clean_classes(runner.decider, self.scores, numbers)

    def read(self, site: Site, samples: Ints, index: Ints) -> NDArray[Any]:
        """Clean values of a site."""
        runner, program = self.runner, self.runner.program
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

    def run(self, samples: Ints, strikes: Strikes, *, plain: bool = False, damage: bool = False) -> Outcomes:
        """Run trials; `samples` has each trial's sample."""
        decider, clean = self.runner.decider, self.clean[samples]
        outcomes = Outcomes(
            clean.copy(),
            np.isfinite(self.scores).all(1)[samples],
            decider.damage(self.scores, self.clean)[samples] if damage else None,
        )
        for trials, scores in self.scored(samples, strikes, plain):
            table = decider.table(scores)
            outcomes.predicted[trials] = decider.predict(table)
            outcomes.finite[trials] = np.isfinite(table).all(1)
            if outcomes.damage is not None:
                outcomes.damage[trials] = decider.damage(table, clean[trials])
        return outcomes

    def scored(self, samples: Ints, strikes: Strikes, plain: bool) -> Iterator[tuple[Ints, NDArray[Any]]]:
        runner = self.runner
        slow_sites = np.array([plain or runner.needs_plain(site) for site in strikes.sites], bool)
        slow_trials = np.zeros(len(samples), bool)
        slow_trials[strikes.trial[slow_sites[strikes.site]]] = True
        slow = slow_trials[strikes.trial]
        results = run_plain(runner.adapter, self.batch, samples, strikes[slow], runner.batch_size)
        if runner.program is None or slow.all():
            return results
        rest = strikes[~slow] if slow.any() else strikes
        return chain(results, run_fast(runner.program, self._activations, samples, rest, runner.wave_bytes))


def clean_classes(decider: Decider, scores: NDArray[Any], numbers: Ints) -> Ints:
    broken = np.flatnonzero(np.isnan(scores).any(1) | np.isposinf(scores).any(1))
    if len(broken):
        raise ValueError(
            f"Without any fault, the model's output for sample {numbers[broken[0]]} holds NaN or infinity. "
            "Check that sample's values and the model's weights."
        )
    return decider.predict(scores)
