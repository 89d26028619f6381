"""Runs a model so that it can be run again from the middle."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ..backends.graph import Linear, Tensor
from ..backends.protocol import NativeAdapter
from ..columns import Ints
from ..data.samples import Batch
from ..engine.engine import Engine


class Restarter:
    """`sites` has, for each sink, the first site to compute again. It is None without a graph."""

    def __init__(self, engine: Engine, adapter: NativeAdapter, likely: Mapping[int, Sequence[str]]) -> None:
        self._adapter = adapter
        self._program = engine.program
        self._nodes = {} if self._program is None else self._program.graph.site_nodes
        self.sites: dict[int, str | None] = {
            sink: min(names, key=self._nodes.__getitem__) if set(names) <= set(self._nodes) else None
            for sink, names in likely.items()
        }

    def _start(self, sink: int) -> int:
        """The first node to compute again. A site that only renames a tensor starts at the node that made it."""
        site = self.sites[sink]
        if self._program is None or site is None:
            return 0
        number = self._nodes[site]
        while self._program.passes_on(number):
            number = self._program.nodes[number].inputs[0]
        return number

    def repairs(self, sink: int, site: str) -> bool:
        """Whether the second run for this answer is free of a transient fault at the site."""
        return self._start(sink) == 0 or self._nodes.get(site, -1) >= self._start(sink)

    def share_repeated(self, sink: int) -> float:
        """The share of a forward pass's arithmetic that the second run repeats."""
        if self._program is None:
            return 1.0
        work = np.array([node.size for node in self._program.nodes], float)
        for number, footprint in enumerate(self._program.footprints):
            if isinstance(footprint, Linear):
                weights = self._program.weight_bytes[number] / self._program.item_bytes[number]
                work[number] = weights * self._program.layouts[number].positions
        return float(work[self._start(sink) :].sum() / work.sum())

    def first_run(self, batch: Batch) -> tuple[Tensor, Callable[[int, Ints], Tensor]]:
        """The scores, and a function that computes some rows of them again for a sink.

        The first run is the model's own, so it meets whatever faults the model holds.
        """
        adapter, program = self._adapter, self._program
        if program is None:
            return adapter.native_outputs(batch), lambda _, rows: adapter.native_outputs(batch[rows])
        needed = {sink: self._inputs_to(self._start(sink)) for sink in self.sites}
        names = {number: name for name, number in self._nodes.items()}
        wanted = {self._kept_as(n, names) for inputs in needed.values() for n in inputs} - {None}
        with adapter.keeping([names[n] for n in wanted if n is not None]) as kept:
            scores = adapter.native_outputs(batch)

        def again(sink: int, rows: Ints) -> Tensor:
            sources = {n: self._kept_as(n, names) for n in needed[sink]}
            if None in sources.values() or self._start(sink) < program.graph.input_count:
                return adapter.native_outputs(batch[rows])
            values = {}
            for number, source in sources.items():
                assert source is not None
                picked = adapter.arrays.take(kept[names[source]], rows)
                values[number] = adapter.arrays.reshape(picked, (len(rows), *program.nodes[number].shape))
            for number in range(self._start(sink), len(program.nodes)):
                node = program.nodes[number]
                values[number] = node.call([values[source] for source in node.inputs], len(rows))
            return values[program.graph.output]

        return scores, again

    def _inputs_to(self, start: int) -> set[int]:
        assert self._program is not None
        return {source for node in self._program.nodes[start:] for source in node.inputs if source < start}

    def _kept_as(self, number: int, names: Mapping[int, str]) -> int | None:
        """The site's node that holds a node's values, in the same order."""
        assert self._program is not None
        while number not in names and self._program.reshapes(number):
            number = self._program.nodes[number].inputs[0]
        return number if number in names else None

    def replaced(self, scores: Tensor, rows: Ints, again: Tensor) -> Tensor:
        arrays = self._adapter.arrays
        return arrays.put(scores, rows, arrays.reshape(again, (len(rows), *scores.shape[1:])))
