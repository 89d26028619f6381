"""A model as it was found to be on its data, with all that was worked out from that."""

import operator
import uuid
from functools import partial
from typing import Any

import numpy as np

from ..engine.chunk import Chunk
from ..engine.decisions import Hints
from ..engine.runner import Runner
from ..engine.strikes import Ints
from ..engine.witness import Witness
from ..frameworks import framework_of, part
from ..frameworks.outputs import OutputChoice
from ..frameworks.samples import Samples
from ..tasks.classification import check_output
from .identity import Identity

_SCAN_BATCH = 256


class Examination:
    """Build and use it in inference mode. `token` is its own, where `identity` is the same for an equal model.

    `obstacle` makes it find the sites without a graph, for that reason.
    """

    def __init__(
        self,
        model: Any,
        samples: Samples,
        hints: Hints,
        *,
        output: OutputChoice,
        plain: bool,
        memory: int | None,
        obstacle: str | None = None,
    ) -> None:
        backend = part(framework_of(model), "adapter")
        probes = samples.take(_probe_samples(samples))
        call = partial(backend.outputs, model)
        check_output(call, call(probes), samples, output)
        adapter = backend.adapt(model, probes, lambda: samples.batches(1), output, obstacle)
        self.runner = Runner(adapter, probes, hints, plain=plain, memory=memory)
        self.identity = Identity.of(adapter, samples)
        self.token = uuid.uuid4().hex
        self._samples = samples
        self._parts = list(adapter.parts())
        self.forget_answers()

    def forget_answers(self) -> None:
        """Drop all that the model said of its samples."""
        self.witness = Witness(self.runner, self._samples)
        self._chunks: dict[bytes, Chunk] = {}

    def has_parts_of(self, model: Any) -> bool:
        """Faults are written into these very objects, so an equal layer in the place of one is a change."""
        adapter = self.runner.adapter
        if adapter.model is not model:
            return False
        parts = list(adapter.parts())
        return len(parts) == len(self._parts) and all(map(operator.is_, parts, self._parts))

    def describes(self, model: Any, samples: Samples) -> bool:
        return self.has_parts_of(model) and Identity.of(self.runner.adapter, samples) == self.identity

    @property
    def missed_a_path(self) -> bool:
        """Whether some samples take another path than the probes, with sites that the graph lacks."""
        has_graph = self.runner.adapter.graph is not None
        return has_graph and self.identity.computation.steered and self.runner.refutation is not None

    def chunk(self, numbers: Ints) -> Chunk:
        """A chunk that holds these ascending samples. The latest ones are kept, within the budget."""
        if self.runner.refutation is not None:
            self._chunks.clear()
        key = numbers.tobytes()
        if key in self._chunks:
            return self._chunks[key]
        for larger in self._chunks.values():
            if len(larger.numbers) > len(numbers) and np.isin(numbers, larger.numbers).all():
                return larger
        held = sum(len(each.numbers) for each in self._chunks.values())
        while self._chunks and held + len(numbers) > self.runner.chunk_size:
            oldest = next(iter(self._chunks))
            held -= len(self._chunks.pop(oldest).numbers)
        self._chunks[key] = Chunk(self.runner, self.witness, self._samples.take(numbers), numbers)
        return self._chunks[key]


def _probe_samples(samples: Samples) -> list[int]:
    """Two samples to trace the model on.

    A text model skips its attention mask when nothing is padded, so the most padded one is taken.
    """
    last = len(samples) - 1
    if not any(array.dtype.kind in "bi" for array in samples.take([0]).arrays):
        return [0, last]
    zeros = [
        sum((array == 0).reshape(len(array), -1).sum(1) for array in batch.arrays)
        for batch in samples.batches(_SCAN_BATCH)
    ]
    return [0, last - int(np.concatenate(zeros)[::-1].argmax())]
