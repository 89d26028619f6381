"""A classifier and the data to judge it on."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..analysis.classes import Classes
from ..analysis.intervals import Floats
from ..engine.chunk import Chunk
from ..engine.decisions import Hints, clean_classes
from ..engine.plain import MissedFaultError, run_plain, struck_throughout
from ..engine.runner import Refuted, Runner
from ..engine.strikes import Ints
from ..errors import check_integer
from ..faults import Fault
from ..frameworks import framework_of, open_model, part
from ..frameworks.samples import read_samples
from ..sites import Site
from ..tasks.classification import Classification
from .examination import Examination
from .replay import replay_table, strikes_of

_LEAST_MEMORY = 2**20


@dataclass(frozen=True)
class Outcome:
    """One trial's result. `damage` is finite, grows as another class gains, and is positive once it leads."""

    clean: int
    predicted: int
    finite: bool
    damage: float


class Subject:
    """A PyTorch or Keras classifier, or the path of a saved one, with its inputs and optional labels.

    `task` chooses among several outputs, and lets gates judge a model without labels or class names.
    `threshold` separates the two classes of a model with one score. `plain=True` runs every trial
    as a full forward pass. `memory` is the budget in bytes beyond the model, 2 GiB by default.
    """

    def __init__(
        self,
        model: Any,
        inputs: Any,
        labels: Any = None,
        *,
        task: Classification | None = None,
        class_names: Sequence[str] | None = None,
        threshold: float | None = None,
        plain: bool = False,
        memory: int | None = None,
    ) -> None:
        if isinstance(class_names, str):
            raise TypeError("class_names must be a sequence with one name per class, not one string.")
        if not isinstance(task, Classification | None):
            raise TypeError(f"task must be Classification(), not {task!r}.")
        self.model = open_model(model)
        self.samples = read_samples(inputs, labels, self.model)
        self.class_names = None if class_names is None else [str(name) for name in class_names]
        memory = None if memory is None else check_integer("memory, in bytes,", memory, _LEAST_MEMORY)
        self.options: dict[str, Any] = {
            "task": task,
            "threshold": threshold,
            "plain": plain,
            "memory": memory,
        }
        self._forget()

    def _forget(self) -> None:
        self._lock = threading.RLock()
        self._examination: Examination | None = None
        self._busy = False
        self._injected = False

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
    def has_task(self) -> bool:
        """Whether anything tells that the output holds class scores."""
        given = (self.labels, self.class_names, self.options["task"], self.options["threshold"])
        return any(each is not None for each in given)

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
        classes = Classes(self._settled_runner().decider.classes, self.class_names)
        if self.labels is not None:
            check_integer("A label", self.labels.max(), 0, len(classes) - 1)
        return classes

    @property
    def examination(self) -> Examination:
        """It is up to date inside `running`."""
        assert self._examination is not None
        return self._examination

    def _settled_runner(self) -> Runner:
        if self._injected:
            return self.examination.runner
        with self.running() as runner:
            return runner

    @contextmanager
    def inject(self, *faults: Fault) -> Iterator[Any]:
        """Yield the model, in inference mode, with every sample meeting these faults.

        It is `subject.model` itself, and is as before once the block ends. A fault that has not struck
        by then raises a RuntimeError.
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
        with suppress(Refuted), self.running(anew=True) as runner:
            self.examination.witness.owe(1)
            return replay_table(runner, self.chunk, len(self), trials, plain)
        with self.running() as runner:
            return replay_table(runner, self.chunk, len(self), trials, plain)

    def outcome(self, sample: int, *faults: Fault) -> Outcome:
        """Run one trial: these faults together, on one sample."""
        number = check_integer("The sample", sample, 0, len(self) - 1)
        # The model itself runs a lone trial, which is quicker than to check that a graph still holds.
        # Only the sites can then be out of date, and the threshold of a model with one score.
        with suppress(ValueError, MissedFaultError), self._holding():
            known = self._examination
            if known and known.has_parts_of(self.model) and known.runner.decider.threshold is None:
                return self._outcome(known.runner, number, faults)
        with self.running() as runner:
            return self._outcome(runner, number, faults)

    def _outcome(self, runner: Runner, sample: int, faults: Sequence[Fault]) -> Outcome:
        strikes = strikes_of(runner, faults)
        batch = self.samples.take([sample])
        scores = runner.forward(batch)
        clean = clean_classes(runner.decider, scores, np.array([sample]))
        for _, faulty in run_plain(runner.adapter, batch, np.zeros(1, np.int64), strikes, batch_size=1):
            scores = runner.decider.table(faulty)
        return Outcome(
            clean=int(clean[0]),
            predicted=int(runner.decider.predict(scores)[0]),
            finite=bool(np.isfinite(scores).all()),
            damage=float(runner.decider.damage(scores, clean)[0]),
        )

    def clean_outcomes(self) -> tuple[Ints, Floats]:
        """Each sample's class and damage score without faults."""
        with self.running() as runner:
            scores = runner.forward_all(self.samples)
            classes = clean_classes(runner.decider, scores, np.arange(len(self)))
            return classes, runner.decider.damage(scores, classes)

    @contextmanager
    def running(self, *, anew: bool = False) -> Iterator[Runner]:
        """Hold the model in inference mode, with a runner that reflects what it and the data are now.

        With `anew`, nothing is kept that an edit could have changed without changing the identity.
        """
        with self._holding() as outermost:
            if outermost:
                self._update(anew)
            yield self.examination.runner

    @contextmanager
    def _holding(self) -> Iterator[bool]:
        """Yields whether the model was not held already."""
        with self._lock:
            if self._injected:
                raise RuntimeError("The model holds injected faults. Leave the inject() block first.")
            if self._busy:
                yield False
                return
            self._busy = True
            try:
                with part(framework_of(self.model), "adapter").inference(self.model):
                    yield True
            finally:
                self._busy = False

    def _update(self, anew: bool) -> None:
        known = self._examination
        obstacle = None
        if known is not None and known.describes(self.model, self.samples):
            computation = known.identity.computation
            if known.missed_a_path:
                obstacle = "it takes another path for some of the inputs"
            elif not anew or (computation.complete and not computation.steered):
                return
            elif known.runner.adapter.graph is not None:
                known.forget_answers()
                return
        # The old activations must be gone before new ones are made.
        known = self._examination = None
        task = self.options["task"]
        hints = Hints(self.options["threshold"], labelled=self.labels is not None, declared=task is not None)
        self._examination = Examination(
            self.model,
            self.samples,
            hints,
            output=None if task is None else task.output,
            plain=self.options["plain"],
            memory=self.options["memory"],
            obstacle=obstacle,
        )

    def chunk(self, numbers: Ints) -> Chunk:
        return self.examination.chunk(numbers)
