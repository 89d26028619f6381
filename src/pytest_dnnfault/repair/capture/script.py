"""`capture_script` and what it returns."""

import ast
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from ...backends.recording import Pass, Watcher
from ...columns import Array
from ...data.conversion import to_numpy
from ...data.labels import class_numbers
from ...errors import check_choice
from ...loaded import is_instance
from ..observation import Ints, Observation
from .dataflow import ScriptFlow
from .instrument import RECORDER, Instrumenter
from .positions import positions_of
from .recorder import Recorder

if TYPE_CHECKING:
    from ..diagnosis import Diagnosis


@dataclass(frozen=True)
class Capture:
    """What `capture_script` returns.

    Attributes:
        model: The script's model.
        train: The last epoch, or None for a test script.
        held_out: The last evaluation on other data, or None.
        weights: The model's, by name.
        loss: The last training loss.
        variables: The last value of each requested name.
    """

    model: Any
    train: Observation | None
    held_out: Observation | None
    weights: dict[str, Array]
    loss: float | None
    variables: dict[str, Any]

    @property
    def observation(self) -> Observation:
        """`train`, or for a test script `held_out`."""
        found = self.train or self.held_out
        assert found is not None
        return found

    @property
    def features(self) -> Array:
        """Each sample's input to the model's head."""
        return self.observation.features

    @property
    def predictions(self) -> Ints:
        """Each sample's predicted class."""
        return self.observation.predictions

    @property
    def labels(self) -> Ints | None:
        """Each sample's true class, if the script showed it."""
        return self.observation.labels

    def diagnose(self, **options: Any) -> "Diagnosis":
        """Which classes the model overfits or underfits.

        Args:
            **options: `class_names`, and the thresholds `gamma` and `theta` as in `run_repair`.
        """
        # pandas and SciPy take longer to import than all the recording takes to run.
        from ..diagnosis import diagnose

        return diagnose(self.observation, self.held_out if self.train else None, **options)


def capture_script(
    path: str | PathLike[str], *, names: Iterable[str] = (), args: Sequence[object] = ()
) -> Capture:
    """Run a PyTorch or Keras script as `python path args` would, in this process, and return its metadata.

    Args:
        path: The script, which needs no change.
        names: Variables of the script whose last values to keep.
        args: Its command-line arguments.
    """
    script = Path(path).resolve()
    wanted = [names] if isinstance(names, str) else list(names)
    recorder = _run(script, wanted, args)
    recording = recorder.recording
    if recording.latest_pass is None:
        raise ValueError(
            f"{script.name} never called a PyTorch or Keras model. Calls in other files are not seen."
        )
    if unset := [name for name in wanted if name not in recorder.variables]:
        raise ValueError(f"{script.name} never assigned {unset[0]!r} on this run.")
    watcher = recorder.watcher_of(recording.model)
    train = _observation(watcher, recording.training) if recording.training else None
    evaluations = (_observation(watcher, each) for each in reversed(recording.evaluations))
    return Capture(
        model=recording.model,
        train=train,
        held_out=_held_out(train, evaluations),
        weights=watcher.weights(),
        loss=None if recording.loss is None else float(np.mean(to_numpy(recording.loss))),
        variables={name: _plain(recorder.variables[name]) for name in wanted},
    )


def _run(script: Path, wanted: list[str], args: Sequence[object]) -> Recorder:
    tree = ast.parse(script.read_bytes(), str(script))
    flow = ScriptFlow(tree)
    for name in wanted:
        check_choice(f"variable in {script.name}", name, sorted(flow.names))
    instrumenter = Instrumenter(flow, wanted)
    code = compile(ast.fix_missing_locations(instrumenter.visit(tree)), str(script), "exec")
    recorder = Recorder(flow, instrumenter)
    with _as_main(script, args) as namespace, recorder.recording.cleanup:
        namespace[RECORDER] = recorder
        try:
            exec(code, namespace)
        except SystemExit as ending:
            if ending.code:
                raise RuntimeError(f"{script.name} exited with {ending.code!r}.") from None
    # Imports and definitions bind names too, and are not recorded as they run.
    recorder.variables = {**namespace, **recorder.variables}
    return recorder


@contextmanager
def _as_main(script: Path, args: Sequence[object]) -> Iterator[dict[str, Any]]:
    module = ModuleType("__main__")
    module.__file__ = str(script)
    with ExitStack() as undo:
        undo.callback(setattr, sys, "argv", sys.argv)
        undo.callback(setattr, sys, "path", sys.path)
        undo.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        sys.argv = [str(script), *map(str, args)]
        sys.path = [str(script.parent), *sys.path]
        sys.modules["__main__"] = module
        yield vars(module)


def _observation(watcher: Watcher, recorded: Pass) -> Observation:
    """Where the samples' positions are known, it has each sample once, in the data set's order."""
    results = watcher.results(recorded)
    labels = recorded.labels
    if all(each is not None for each in results.labels):
        labels = np.concatenate([to_numpy(each) for each in results.labels])
    if labels is not None:
        labels = class_numbers(to_numpy(labels), len(results.scores))
    positions = positions_of(recorded, results, labels)
    if positions is None:
        return Observation.of(results.features, results.scores, labels)
    # Of a sample that was drawn twice, the later row is nearer to the final model.
    distinct, from_end = np.unique(positions[::-1], return_index=True)
    rows = len(positions) - 1 - from_end
    seen = Observation.of(
        results.features[rows], results.scores[rows], None if labels is None else labels[rows]
    )
    return replace(seen, positions=distinct)


def _held_out(train: Observation | None, evaluations: Iterable[Observation]) -> Observation | None:
    """The latest labelled evaluation whose class counts are not the training data's, else an unlabelled one."""
    unlabelled = None
    for each in evaluations:
        if each.labels is None:
            unlabelled = unlabelled or each
        elif not _same_class_counts(each, train):
            return each
    return unlabelled


def _same_class_counts(seen: Observation, train: Observation | None) -> bool:
    if train is None or train.labels is None:
        return False
    return np.array_equal(np.bincount(seen.known_labels), np.bincount(train.labels))


def _plain(value: Any) -> Any:
    tensor = is_instance(value, "torch", "Tensor") or is_instance(value, "tensorflow", "Tensor")
    return to_numpy(value)[()] if tensor else value
