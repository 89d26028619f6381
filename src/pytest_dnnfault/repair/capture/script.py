"""`capture_script` and what it returns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...backends.recorded import Missing
from ...columns import Array
from ...data.conversion import to_numpy
from ...loaded import is_instance
from ..observation import Ints, Observation
from .given import NO_TRAINING, GivenData, pair_of
from .passes import outcomes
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
    _training_data: GivenData | Missing = field(repr=False)
    _held_out_data: GivenData | Missing | None = field(repr=False)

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

    def training_data(self) -> tuple[Any, Ints]:
        """(inputs, labels) with the rows of `train`. The inputs are copies of what the model was given.

        Several inputs are a tuple, or a dict if the model got them by name.

        Raises:
            ValueError: Where they were not kept, such as above 1 GiB. It names the cause.
        """
        return pair_of(self._training_data, "training data")

    def held_out_data(self) -> tuple[Any, Ints] | None:
        """The same with the rows of `held_out`, or None if the script had no labelled held-out data."""
        if self._held_out_data is None:
            return None
        return pair_of(self._held_out_data, "held-out data")

    def training_positions(self) -> Ints | None:
        """For each row of `training_data()`, its position in the script's data set. None where that is not known."""
        return None if self.train is None else self.train.positions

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
    if recording.training is None and not recording.evaluations:
        raise ValueError(
            f"{script.name} never called a PyTorch or Keras model. Calls that a library makes are not seen."
        )
    variables = {name: _plain(program.variable(name)) for name in wanted}
    watcher = program.recorder.watcher_of(recording.model)
    train, held_out = outcomes(watcher, recording)
    return Capture(
        model=recording.model,
        train=train.seen if train else None,
        held_out=held_out.seen if held_out else None,
        weights=watcher.weights(),
        loss=None if recording.loss is None else float(np.mean(to_numpy(recording.loss))),
        variables=variables,
        _training_data=train.data if train else NO_TRAINING,
        _held_out_data=held_out.data if held_out and held_out.seen.labels is not None else None,
    )


def _plain(value: Any) -> Any:
    tensor = is_instance(value, "torch", "Tensor") or is_instance(value, "tensorflow", "Tensor")
    return to_numpy(value)[()] if tensor else value
