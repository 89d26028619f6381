"""`capture_script` and what it returns."""

import ast
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import check_choice
from ..frameworks import framework_of, is_instance
from ..frameworks.learning import Array
from ..frameworks.recording import Pass, Probe
from ..frameworks.samples import class_numbers, to_numpy
from ..repair.observation import Ints, Observation
from .dataflow import Dataflow
from .instrument import RECORDER, Instrumenter
from .recorder import Recorder

if TYPE_CHECKING:
    from ..repair.diagnosis import Diagnosis


@dataclass(frozen=True)
class Capture:
    """`train` is the last epoch and `held_out` the last evaluation on other data; either can be None.

    `features`, `predictions` and `labels` are those of `train`, or of `held_out` for a test script.
    `loss` is the last training loss, and `variables` has the last value of each requested name.
    """

    model: Any
    train: Observation | None
    held_out: Observation | None
    weights: dict[str, Array]
    loss: float | None
    variables: dict[str, Any]

    @property
    def observation(self) -> Observation:
        found = self.train or self.held_out
        assert found is not None
        return found

    @property
    def features(self) -> Array:
        return self.observation.features

    @property
    def predictions(self) -> Ints:
        return self.observation.predictions

    @property
    def labels(self) -> Ints | None:
        return self.observation.labels

    def diagnose(self, **options: Any) -> "Diagnosis":
        # pandas and SciPy take longer to import than all the probes take to run.
        from ..repair.diagnosis import diagnose

        return diagnose(self.observation, self.held_out if self.train else None, **options)


def capture_script(
    path: str | PathLike[str], *, names: Iterable[str] = (), args: Sequence[object] = ()
) -> Capture:
    """Run a PyTorch or Keras script as `python path args` would, in this process, and return its metadata."""
    script, wanted = Path(path).resolve(), [names] if isinstance(names, str) else list(names)
    tree = ast.parse(script.read_bytes(), str(script))
    flow = Dataflow(tree)
    for name in wanted:
        check_choice(f"variable in {script.name}", name, sorted(flow.names))
    instrumenter = Instrumenter(flow, wanted)
    code = compile(ast.fix_missing_locations(instrumenter.visit(tree)), str(script), "exec")
    recorder = Recorder(flow, instrumenter)
    with _as_main(script, args) as namespace:
        namespace[RECORDER] = recorder
        try:
            exec(code, namespace)
        except SystemExit as ending:
            if ending.code:
                raise RuntimeError(f"{script.name} exited with {ending.code!r}.") from None

    recording, values = recorder.recording, {**namespace, **recorder.variables}
    if recording.latest is None:
        raise ValueError(
            f"{script.name} never called a PyTorch or Keras model. Calls in other files are not seen."
        )
    if unset := [name for name in wanted if name not in values]:
        raise ValueError(f"{script.name} never assigned {unset[0]!r} on this run.")
    probe = recorder.probes[framework_of(recording.model)]
    train = _observation(probe, recording.training) if recording.training else None
    held_out = _held_out(train, (_observation(probe, each) for each in reversed(recording.evaluations)))
    loss = None if recording.loss is None else float(np.mean(to_numpy(recording.loss)))
    variables = {name: _plain(values[name]) for name in wanted}
    return Capture(recording.model, train, held_out, probe.weights(), loss, variables)


@contextmanager
def _as_main(script: Path, args: Sequence[object]) -> Iterator[dict[str, Any]]:
    module = ModuleType("__main__")
    module.__file__ = str(script)
    with ExitStack() as undo:
        for name, value in (
            ("argv", [str(script), *map(str, args)]),
            ("path", [str(script.parent), *sys.path]),
        ):
            undo.callback(setattr, sys, name, getattr(sys, name))
            setattr(sys, name, value)
        undo.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        sys.modules["__main__"] = module
        yield vars(module)


def _observation(probe: Probe, recorded: Pass) -> Observation:
    features, scores, parts = probe.results(recorded)
    labels = recorded.labels
    if all(part is not None for part in parts):
        labels = np.concatenate([to_numpy(part) for part in parts])
    return Observation.of(
        features, scores, None if labels is None else class_numbers(to_numpy(labels), len(scores))
    )


def _held_out(train: Observation | None, evaluations: Iterable[Observation]) -> Observation | None:
    """The latest labelled evaluation whose class counts are not the training data's, else an unlabelled one."""
    unlabelled = None
    for each in evaluations:
        if each.labels is None:
            unlabelled = unlabelled or each
        elif (
            train is None or train.labels is None or not np.array_equal(each.tallies()[1], train.tallies()[1])
        ):
            return each
    return unlabelled


def _plain(value: Any) -> Any:
    tensor = is_instance(value, "torch", "Tensor") or is_instance(value, "tensorflow", "Tensor")
    return to_numpy(value)[()] if tensor else value
