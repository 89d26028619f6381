"""A repair's options, and the methods among which they choose."""

from dataclasses import dataclass

from ..errors import check_integer, check_probability
from .sampling import Focused, Ranked, Sampling, Uniform
from .schedule import MOST_EXCHANGES


@dataclass(frozen=True)
class Method:
    """With `allows_for_skew`, exchanges are frequent, steps gather momentum, batch norm is anchored, classes
    without samples stay out of the loss, and the head is refitted. Without it, updates are averaged as in FedAvg.
    """

    sampling: type[Sampling]
    allows_for_skew: bool = False


METHODS = {"balanced": Method(Focused, allows_for_skew=True), "annmd": Method(Ranked)}
CONTROL = Method(Uniform)


@dataclass(frozen=True)
class RepairOptions:
    """As `run_repair` describes them. `focus` has the numbers of its `classes`."""

    rounds: int
    exchanges: int | None
    focus: list[int]
    target_accuracy: float | None
    by_client: bool
    gamma: float
    theta: float
    seed: int

    def __post_init__(self) -> None:
        check_integer("rounds", self.rounds, 1)
        if self.exchanges is not None:
            check_integer("exchanges", self.exchanges, 1, MOST_EXCHANGES)
        if self.target_accuracy is not None:
            check_probability("target_accuracy", self.target_accuracy)
        check_probability("gamma", self.gamma)
        check_probability("theta", self.theta)
        check_integer("seed", self.seed, 0)
