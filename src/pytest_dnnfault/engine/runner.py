"""A model ready for trials: its sites, its executor, and how much of it fits in memory."""

from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..frameworks.graph import CaptureError
from ..frameworks.interface import Adapter
from ..frameworks.samples import Batch, Samples
from ..sites import WEIGHTS, Site
from .checks import check_graph, repeatable_scores, samples_are_independent
from .decisions import Decider, Hints
from .program import Program
from .strikes import widened

DEFAULT_MEMORY = 2 * 1024**3
# The budget is split between the clean cache and the waves. A wave's arrays stay below the size at
# which the allocator maps fresh pages for each, which costs more than the arithmetic on them.
_CACHE_SHARE = 1 / 4
_WAVE_SHARE = 1 / 80
_HOST_WAVE_BYTES = 26 * 1024**2
_PLAIN_BATCH_BYTES = 128 * 1024**2
# This many evenly spaced values tell the size of a weight well enough to guide sampling.
_SAMPLED_WEIGHTS = 4096


class Refuted(Exception):
    """The model contradicted the engine, a cache or a worker. What they gave must be run again, plain."""


class Runner:
    """`fallback` says why the plain executor runs all trials, or is None.

    `refutation` is that reason where it came from the witness.
    """

    def __init__(
        self, adapter: Adapter, probes: Batch, hints: Hints, *, plain: bool, memory: int | None
    ) -> None:
        self.adapter = adapter
        self.probes = probes
        self.sites = adapter.sites
        self.site_named = {site.name: site for site in self.sites}
        self.program: Program | None = None
        self.fallback = adapter.obstacle
        self.refutation: str | None = None
        self._hints = hints
        self._batchable = adapter.batchable
        self._scales: dict[str, float] = {}
        self._probe_scores = repeatable_scores(adapter, probes)

        if adapter.graph is None:
            self.sample_bytes = self._bytes_at_sites()
            self._batchable = self._batchable and samples_are_independent(adapter, probes, self._probe_scores)
        else:
            self.program = Program(adapter, adapter.graph)
            self.sample_bytes = self.program.sample_bytes
            try:
                check_graph(self.program, probes)
            except CaptureError as error:
                self._give_up_graph(str(error))
        if plain:
            self.program = None
            self.fallback = "plain=True asks for it"

        on_device = adapter.arrays.device_memory()
        memory = memory or (on_device // 2 if on_device else DEFAULT_MEMORY)
        kernels = self.program.kernel_bytes if self.program else 0
        self.chunk_size = max(1, int((memory - kernels) * _CACHE_SHARE) // self.sample_bytes)
        self.wave_bytes = int(memory * _WAVE_SHARE)
        if not on_device:
            self.wave_bytes = min(self.wave_bytes, _HOST_WAVE_BYTES)

    def _bytes_at_sites(self) -> int:
        distinct = [site for site in self.sites if site.target != WEIGHTS and not site.by_name_only]
        inputs = sum(array[0].nbytes for array in self.probes.arrays)
        return inputs + sum(site.size * site.format.dtype.itemsize for site in distinct)

    @cached_property
    def decider(self) -> Decider:
        """It is made on first use, since injecting a fault needs no classes."""
        return Decider.for_scores(self._probe_scores, self.adapter.last_step, self._hints)

    @property
    def score_type(self) -> str:
        return self._probe_scores.dtype.name

    @cached_property
    def least_spread(self) -> float:
        """A lone score has no spread of its own, so its usual size stands in."""
        return float(np.abs(widened(self._probe_scores)).max()) if self.decider.threshold is not None else 0.0

    def refuted(self, reason: str) -> Refuted:
        """Leave all further trials to the plain executor, and give the error to raise."""
        self._give_up_graph(reason)
        self.refutation = reason
        return Refuted(reason)

    def _give_up_graph(self, reason: str) -> None:
        self.program = None
        self.fallback = reason
        self._batchable = False

    @property
    def batch_size(self) -> int:
        """Samples per full forward pass."""
        if not self._batchable:
            return 1
        return min(max(1, _PLAIN_BATCH_BYTES // self.sample_bytes), self.chunk_size)

    def needs_plain(self, site: Site) -> bool:
        if self.program is None:
            return True
        if site.target == WEIGHTS:
            return site.name in self.program.graph.untraced_weights
        return site.name not in self.program.graph.site_nodes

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
                spread = np.linspace(0, site.size - 1, min(site.size, _SAMPLED_WEIGHTS)).astype(np.int64)
                self._note_scale(site.name, self.adapter.read_weight(site.name, spread))
            else:
                names = [other.name for other in self.sites if other.target != WEIGHTS]
                self._scales.update(dict.fromkeys(names, 1.0))
                with self.adapter.tampered({name: partial(self._note_scale, name) for name in names}):
                    self.forward(self.probes)
        return self._scales[site.name] * float(np.sqrt(site.size))

    def _note_scale(self, name: str, values: NDArray[Any]) -> None:
        wide = widened(values)
        with np.errstate(over="ignore"):
            mean_square = float(np.square(wide[np.isfinite(wide)]).sum()) / wide.size
        self._scales[name] = np.sqrt(mean_square) if 0 < mean_square < np.inf else 1.0
