"""A repair's options, and the methods among which they choose."""

from dataclasses import dataclass

from ..errors import check_integer, check_probability
from .sampling import Balanced, Ranked, Sampling, Uniform


@dataclass(frozen=True)
class Method:
    """`server_momentum` is the share of one round's step that is added to the next."""

    sampling: type[Sampling]
    server_momentum: float = 0.0
    refits_head: bool = False


METHODS = {
    # Averaging shrinks what each client learns about its own classes, so this one builds up speed.
    "balanced": Method(Balanced, server_momentum=0.8, refits_head=True),
    "annmd": Method(Ranked),
}
CONTROL = Method(Uniform)


@dataclass(frozen=True)
class RepairOptions:
    """As `run_repair` describes them. `focus` has the numbers of its `classes`."""

    rounds: int
    focus: list[int]
    target_accuracy: float | None
    gamma: float
    theta: float
    seed: int

    def __post_init__(self) -> None:
        check_integer("rounds", self.rounds, 1)
        if self.target_accuracy is not None:
            check_probability("target_accuracy", self.target_accuracy)
        check_probability("gamma", self.gamma)
        check_probability("theta", self.theta)
        check_integer("seed", self.seed, 0)
