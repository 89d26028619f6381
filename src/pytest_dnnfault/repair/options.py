"""A repair's options, and the methods among which they choose."""

from dataclasses import dataclass

from ..digests import digest
from ..errors import check_choice, check_integer, check_probability
from .diagnosis import Diagnosis
from .sampling import Focused, Ranked, Sampling, Uniform
from .schedule import MOST_EXCHANGES


@dataclass(frozen=True)
class Method:
    """By default, updates are averaged as in FedAvg.

    Attributes:
        sampling: How clients choose a round's samples.
        allows_for_skew: Exchanges are frequent, batch norm is anchored, classes without samples stay out of the loss,
            and the head is refitted.
        momentum: Averaging shrinks what each client learns about its own classes, so the steps may build up speed.
    """

    sampling: type[Sampling]
    allows_for_skew: bool = False
    momentum: float = 0.0


METHODS = {"balanced": Method(Focused, allows_for_skew=True, momentum=0.9), "annmd": Method(Ranked)}
CONTROL = Method(Uniform)


@dataclass(frozen=True)
class RepairOptions:
    """As `run_repair` describes them. `focus` has the numbers of its `classes`."""

    method: str
    rounds: int
    exchanges: int | None
    focus: list[int]
    target_accuracy: float | None
    diagnosis: Diagnosis | None
    control: bool
    by_client: bool
    harden: bool
    encrypt: bool
    timeout: float
    gamma: float
    theta: float
    seed: int

    def __post_init__(self) -> None:
        check_choice("method", self.method, METHODS)
        if not self.timeout > 0:
            raise ValueError(f"timeout must be above 0 seconds, not {self.timeout!r}.")
        check_integer("rounds", self.rounds, 1)
        if self.exchanges is not None:
            check_integer("exchanges", self.exchanges, 1, MOST_EXCHANGES)
        if self.target_accuracy is not None:
            check_probability("target_accuracy", self.target_accuracy)
        check_probability("gamma", self.gamma)
        check_probability("theta", self.theta)
        check_integer("seed", self.seed, 0)

    def digest(self) -> str:
        """Equal for equal options."""
        given = self.diagnosis
        # A table's own text leaves rows out.
        diagnosis = given and (given.table.to_csv(), given.underfit, given.overfit)
        return digest(vars(self) | {"diagnosis": diagnosis})
