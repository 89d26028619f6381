"""What a repair's rounds arrive at, as plain data that another process can be given."""

from dataclasses import dataclass

from ..analysis.classes import Classes
from ..columns import Array
from .clients import Cost
from .diagnosis import Diagnosis
from .options import RepairOptions
from .replies import Tallies, Validation
from .transport.wire import travels


@travels
@dataclass(frozen=True)
class Candidate:
    """Weights that the repair could return."""

    weights: list[Array]
    validation: Validation


@travels
@dataclass(frozen=True)
class Course:
    """One method's run. `history` has the validation after each round, from round 0."""

    history: list[Validation]
    chosen: Candidate
    cost: Cost


@travels
@dataclass(frozen=True)
class Examined:
    """`unseen` says that every client has validation data of its own, which the model was not trained on."""

    tallies: Tallies
    unseen: bool

    def diagnosis(self, classes: Classes, options: RepairOptions) -> Diagnosis:
        return Diagnosis.of(
            self.tallies.training,
            self.tallies.validation,
            classes,
            unseen=self.unseen,
            gamma=options.gamma,
            theta=options.theta,
        )


@travels
@dataclass(frozen=True)
class Outcome:
    """All that the clients gave to a repair. `examined` is for its diagnosis, where the user gave none."""

    clients: list[str]
    absent_classes: list[int]
    examined: Examined | None
    repair: Course
    control: Course | None
