"""`capture_script` and what it returns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...columns import Array
from ...data.conversion import to_numpy
from ...loaded import is_instance
from ..observation import Ints, Observation
from .passes import observations
from .program import Program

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
        names: Variables, of the script or of the user's modules that it imports, whose last values to keep.
        args: Its command-line arguments.
    """
    script = Path(path).resolve()
    wanted = [names] if isinstance(names, str) else list(names)
    program = Program(script, wanted)
    program.run(args)
    recording = program.recorder.recording
    if recording.latest_pass is None:
        raise ValueError(
            f"{script.name} never called a PyTorch or Keras model. Calls that a library makes are not seen."
        )
    variables = {name: _plain(program.variable(name)) for name in wanted}
    watcher = program.recorder.watcher_of(recording.model)
    train, held_out = observations(watcher, recording)
    return Capture(
        model=recording.model,
        train=train,
        held_out=held_out,
        weights=watcher.weights(),
        loss=None if recording.loss is None else float(np.mean(to_numpy(recording.loss))),
        variables=variables,
    )


def _plain(value: Any) -> Any:
    tensor = is_instance(value, "torch", "Tensor") or is_instance(value, "tensorflow", "Tensor")
    return to_numpy(value)[()] if tensor else value
