"""A classifier and the data to judge it on."""

import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..analysis.classes import Classes
from ..analysis.intervals import Floats
from ..engine.plain import struck_throughout
from ..engine.runner import Chunk, Runner, clean_classes
from ..engine.strikes import Ints
from ..errors import check_integer
from ..faults import Fault
from ..frameworks import framework_of, open_model, part
from ..frameworks.samples import read_samples
from ..sites import Site
from .fingerprint import layer_settings, weights_digest
from .replay import replay_table, strikes_of

_SCAN_BATCH = 256


@dataclass(frozen=True)
class Outcome:
    """One trial's result. `damage` is finite, grows as another class gains, and is positive once it leads."""

    clean: int
    predicted: int
    finite: bool
    damage: float


class Subject:
    """A PyTorch or Keras classifier, or the path of a saved one, with its inputs and optional labels.

    `threshold` separates the two classes of a model with one score. `plain=True` runs every trial
    as a full forward pass. `memory` is the budget in bytes beyond the model, 2 GiB by default.
    """

    def __init__(
        self,
        model: Any,
        inputs: Any,
        labels: Any = None,
        *,
        class_names: Sequence[str] | None = None,
        threshold: float | None = None,
        plain: bool = False,
        memory: int | None = None,
    ) -> None:
        if isinstance(class_names, str):
            raise TypeError("class_names must be a sequence with one name per class, not one string.")
        self.model = open_model(model)
        self.samples = read_samples(inputs, labels, self.model)
        self.class_names = None if class_names is None else [str(name) for name in class_names]
        memory = None if memory is None else check_integer("memory, in bytes,", memory, 2**20)
        self.options: dict[str, Any] = {"threshold": threshold, "plain": plain, "memory": memory}
        self._forget()

    def _forget(self) -> None:
        self._lock = threading.RLock()
        self._runner: Runner | None = None
        self._chunks: dict[bytes, Chunk] = {}
        self._clean: tuple[Ints, Floats] | None = None
        self._layers: list[Any] = []
        self._busy = self._injected = False
        self.weights_digest = self.identity = ""

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("model", "samples", "class_names", "options")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget()

    def __len__(self) -> int:
        return len(self.samples)

    def __repr__(self) -> str:
        return f"<Subject: {type(self.model).__name__} on {len(self)} samples>"

    @property
    def labels(self) -> Ints | None:
        return self.samples.labels

    @property
    def sites(self) -> Sequence[Site]:
        """Every place that a fault can strike: activations in running order, then weights."""
        return self._settled_runner().sites

    @property
    def fallback(self) -> str | None:
        """Why trials run on the plain executor, or None when the fast engine runs them."""
        return self._settled_runner().fallback

    @property
    def classes(self) -> Classes:
        return Classes(self._settled_runner().decider.classes, self.class_names)

    def _settled_runner(self) -> Runner:
        if self._injected and self._runner is not None:
            return self._runner
        with self.running() as runner:
            return runner

    @contextmanager
    def inject(self, *faults: Fault) -> Iterator[Any]:
        """Yield the model, in inference mode, with every sample meeting these faults.

        It is `subject.model` itself, and is as before once the block ends.
        """
        with self.running() as runner, struck_throughout(runner.adapter, strikes_of(runner, faults)):
            self._injected = True
            try:
                yield self.model
            finally:
                self._injected = False

    def replay(self, trials: pd.DataFrame, *, plain: bool = False) -> pd.DataFrame:
        """Run a table of `sample`, `site`, `index` and `bit`, with optional `fault` and `trial` columns.

        Returns it in the same order with `before`, `after`, `clean`, `predicted` and `finite`.
        """
        with self.running() as runner:
            return replay_table(runner, self.chunk, len(self), trials, plain)

    def outcome(self, sample: int, *faults: Fault) -> Outcome:
        """Run one trial: these faults together, on one sample."""
        number = check_integer("The sample", sample, 0, len(self) - 1)
        with self.running() as runner:
            chunk = self.chunk(np.array([number]))
            row = np.searchsorted(chunk.numbers, [number])
            result = chunk.run(row, strikes_of(runner, faults), damage=True)
        assert result.damage is not None
        clean = int(chunk.clean[row[0]])
        return Outcome(clean, int(result.predicted[0]), bool(result.finite[0]), float(result.damage[0]))

    def clean_outcomes(self) -> tuple[Ints, Floats]:
        """Each sample's class and damage score without faults."""
        with self.running() as runner:
            if self._clean is None:
                scores = runner.forward_all(self.samples)
                classes = clean_classes(runner.decider, scores, np.arange(len(self)))
                self._clean = classes, runner.decider.damage(scores, classes)
            return self._clean

    @contextmanager
    def running(self) -> Iterator[Runner]:
        """Hold the model in inference mode, with a runner that reflects its present weights and layers."""
        with self._lock:
            if self._injected:
                raise RuntimeError("The model holds injected faults. Leave the inject() block first.")
            if self._busy and self._runner is not None:
                yield self._runner
                return
            runner = self._current_runner()
            self._busy = True
            try:
                with runner.adapter.inference():
                    yield runner
            finally:
                self._busy = False

    def _current_runner(self) -> Runner:
        runner = self._runner
        if runner is not None and runner.adapter.model is self.model:
            same_layers = layer_settings(runner.adapter) == self._layers
            if same_layers and weights_digest(runner.adapter) == self.weights_digest:
                return runner
        self._runner, self._chunks, self._clean = None, {}, None
        probes = self.samples.take(self._probe_samples())
        adapter = part(framework_of(self.model), "adapter").adapt(
            self.model, probes, lambda: self.samples.batches(1)
        )
        with adapter.inference():
            runner = Runner(adapter, probes, **self.options)
        classes = Classes(runner.decider.classes, self.class_names)
        if self.labels is not None:
            check_integer("A label", self.labels.max(), 0, len(classes) - 1)
        self._runner, self._layers = runner, layer_settings(adapter)
        self.weights_digest, self.identity = weights_digest(adapter), uuid.uuid4().hex
        return runner

    def _probe_samples(self) -> list[int]:
        """Two samples to trace the model on.

        A text model skips its attention mask when nothing is padded, so the most padded one is taken.
        """
        if not any(array.dtype.kind in "bi" for array in self.samples.take([0]).arrays):
            return [0, len(self) - 1]
        zeros = [
            sum((array == 0).reshape(len(array), -1).sum(1) for array in batch.arrays)
            for batch in self.samples.batches(_SCAN_BATCH)
        ]
        return [0, len(self) - 1 - int(np.concatenate(zeros)[::-1].argmax())]

    def chunk(self, numbers: Ints) -> Chunk:
        """A chunk that holds these ascending samples. The latest ones are kept, within the budget."""
        runner = self._runner
        assert runner is not None
        if numbers.tobytes() in self._chunks:
            return self._chunks[numbers.tobytes()]
        larger = (each for each in self._chunks.values() if len(each.numbers) > len(numbers))
        if found := next((each for each in larger if np.isin(numbers, each.numbers).all()), None):
            return found
        held = sum(len(each.numbers) for each in self._chunks.values())
        while self._chunks and held + len(numbers) > runner.chunk_size:
            held -= len(self._chunks.pop(next(iter(self._chunks))).numbers)
        self._chunks[numbers.tobytes()] = Chunk(runner, self.samples.take(numbers), numbers)
        return self._chunks[numbers.tobytes()]
