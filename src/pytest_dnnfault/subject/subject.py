"""A model, the data to judge it on, and its task."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from ..analysis.classes import Classes, required_classes
from ..backends.protocol import Backend
from ..backends.registry import backend_of, is_built_in
from ..columns import Ints
from ..data.reading import read_samples
from ..data.samples import Samples
from ..engine.engine import Refuted
from ..engine.plain import MissedFaultError
from ..errors import check_integer
from ..faults.kinds import Fault
from ..faults.sites import Site
from ..tasks.protocol import Task
from .definition import Definition
from .examiner import Examiner
from .outcome import Outcome, outcome_of
from .replay import replay_table

_LEAST_MEMORY = 2**20


class Subject:
    """A model with the data to judge it on. Edits to either are noticed at its next use.

    Args:
        model: A `torch.nn.Module`, a `torch.export` program, a Keras or ONNX model, or the path of a `.pt2`,
            `.keras`, `.h5` or `.onnx` file.
        inputs: An array, a tensor or a list of samples, or a tuple or dict of them for several inputs. Or a
            torch `Dataset` or `DataLoader`, a `tf.data` set, a Keras `PyDataset`, a Hugging Face data set, or
            an iterator of batches. Samples may differ in shape.
        labels: For a classifier, class numbers, class names or one-hot rows. For another task, its own kind
            of label for each sample. By default those of the data set, if it has any.
        task: What counts as a failure. Labels, class names or a threshold alone mean `Classification()`.
        class_names: One for each class, by which gates and tables then go. By default the data set's.
        threshold: The score that separates the two classes of a model with one score.
        plain: Run every trial as a full forward pass.
        memory: The budget in bytes beyond the model: by default 2 GiB, or half of a CUDA device's free memory.
        backend: For a model of another framework.
        name: What reports call the model. By default its file's name, or its class's.
    """

    def __init__(
        self,
        model: Any,
        inputs: Any,
        labels: Any = None,
        *,
        task: Task | None = None,
        class_names: Sequence[str] | None = None,
        threshold: float | None = None,
        plain: bool = False,
        memory: int | None = None,
        backend: Backend | None = None,
        name: str | None = None,
    ) -> None:
        if isinstance(class_names, str):
            raise TypeError("class_names must be a sequence with one name per class, not one string.")
        if task is not None and (isinstance(task, type) or not isinstance(task, Task)):
            raise TypeError(f"task must be a task such as Classification(), not {task!r}.")
        if memory is not None:
            memory = check_integer("memory, in bytes,", memory, _LEAST_MEMORY)
        backend = backend or backend_of(model)
        name = name or _name_of(model)
        model = backend.open(model)
        names = None if class_names is None else list(map(str, class_names))
        class_labels = task is None or task.takes_class_labels
        samples = read_samples(inputs, labels, model, class_names=names, class_labels=class_labels)
        definition = Definition(
            model=model,
            name=str(name),
            backend=backend,
            samples=samples,
            declared_task=task,
            class_names=names,
            threshold=threshold,
            plain=plain,
            memory=memory,
        )
        self.examiner = Examiner(definition)

    def __len__(self) -> int:
        return len(self.samples)

    def __repr__(self) -> str:
        return f"<Subject: {self.name} on {len(self)} samples>"

    @property
    def model(self) -> Any:
        """The model itself. For a file, a wrapper or an exported program, the one that was made from it."""
        return self.examiner.definition.model

    @property
    def name(self) -> str:
        """What reports call the model."""
        return self.examiner.definition.name

    @property
    def samples(self) -> Samples:
        """The inputs and labels, as they were read."""
        return self.examiner.definition.samples

    @property
    def labels(self) -> Ints | None:
        """Each sample's class number, if labels were given."""
        return self.samples.labels

    @property
    def sites(self) -> Sequence[Site]:
        """Every place that a fault can strike: activations in running order, then weights.

        Where samples differ in shape, each site is given at its largest.
        """
        with self.examiner.looking() as survey:
            return survey.sites()

    def sites_of(self, sample: int) -> Sequence[Site]:
        """The sites with the shapes that they have on one sample.

        Args:
            sample: The sample's number.
        """
        number = check_integer("The sample", sample, 0, len(self) - 1)
        with self.examiner.looking() as survey:
            return survey.findings_for(number).sites

    @property
    def fallback(self) -> str | None:
        """Why trials run on the plain executor, or None when the fast engine runs them."""
        with self.examiner.looking() as survey:
            survey.findings()
            return survey.fallback

    @property
    def classes(self) -> Classes:
        """The model's classes, with their names."""
        return required_classes(self.examiner.current().classes)

    def with_model(self, model: Any, *, name: str | None = None) -> "Subject":
        """A subject with the same data, task and options.

        Args:
            model: In any form that `Subject` takes, such as the quantized file of this one.
            name: As for `Subject`.
        """
        definition = self.examiner.definition
        backend = backend_of(model) if is_built_in(definition.backend) else definition.backend
        other = object.__new__(Subject)
        name = name or _name_of(model)
        other.examiner = Examiner(replace(definition, model=backend.open(model), name=name, backend=backend))
        return other

    @contextmanager
    def inject(self, *faults: Fault) -> Iterator[Any]:
        """Yield the model, in inference mode, with every sample meeting the faults.

        It is `subject.model` itself, and is as before once the block ends. A fault that has not struck
        by then raises a RuntimeError.

        Args:
            faults: `BitFlip`, `StuckAt` or `Corruption` objects, which strike together.
        """
        with self.examiner.injected(faults):
            yield self.model

    def replay(self, trials: pd.DataFrame, *, plain: bool = False) -> pd.DataFrame:
        """Run a table of trials, and return it with `before`, `after`, `clean`, `predicted`, `finite` and `failed`.

        Args:
            trials: The columns `sample`, `site`, `index` and `bit`. With `fault`, its kind, a flip by default.
                With `trial`, rows that share its value strike together.
            plain: Run every trial as a full forward pass.
        """
        with suppress(Refuted), self.examiner.surveyed(anew=True) as survey:
            return replay_table(survey, trials, plain)
        with self.examiner.surveyed() as survey:
            return replay_table(survey, trials, plain)

    def outcome(self, sample: int, *faults: Fault) -> Outcome:
        """Run one trial.

        Args:
            sample: The sample's number.
            faults: `BitFlip`, `StuckAt` or `Corruption` objects, which strike together.
        """
        number = check_integer("The sample", sample, 0, len(self) - 1)
        # The model itself runs a lone trial, which is quicker than to check that a graph still holds.
        # Only the sites can then be out of date, which raises, and a rule that follows from the last operation.
        with suppress(ValueError, MissedFaultError), self.examiner.unchecked(number) as examination:
            if examination is not None and examination.engine.probe_outputs[0].size > 1:
                return outcome_of(examination, number, faults)
        with self.examiner.surveyed() as survey:
            return outcome_of(survey.of_sample(number), number, faults)


def _name_of(model: Any) -> str:
    return Path(model).name if isinstance(model, str | PathLike) else type(model).__name__
