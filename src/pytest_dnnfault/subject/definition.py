"""All that the user said of a subject. It is what travels to a worker."""

from dataclasses import dataclass
from typing import Any

from ..backends.protocol import Backend
from ..data.samples import Samples
from ..tasks.classification import Classification
from ..tasks.protocol import Task


@dataclass(frozen=True)
class Definition:
    """The arguments of `Subject`, checked and read. `declared_task` is None where the user named none."""

    model: Any
    name: str
    backend: Backend
    samples: Samples
    declared_task: Task | None
    class_names: list[str] | None
    threshold: float | None
    plain: bool
    memory: int | None

    @property
    def task(self) -> Task:
        return self.declared_task or Classification()

    @property
    def task_name(self) -> str | None:
        """None where nothing tells what the output means. No gate passes then."""
        told = (self.declared_task, self.samples.labels, self.class_names, self.threshold)
        if all(each is None for each in told):
            return None
        return type(self.task).__name__.lower()
