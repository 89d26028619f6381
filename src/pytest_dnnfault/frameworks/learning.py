"""What repair needs from a framework: features, weights, and an epoch of training."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from ..errors import check_choice, check_integer, check_probability
from .samples import Batch

Array = NDArray[Any]


@dataclass(frozen=True)
class Training:
    """How clients train. The control trains the same way.

    `optimizer` is "sgd", "adam", or a function that makes one from (parameters, learning rate).
    `loss` maps (logits, class numbers) to a number, in the model's framework; it is cross-entropy by default.
    `samples_per_round` is by default 4,000 or a quarter of the client's data, whichever is less.
    """

    optimizer: str | Callable[..., Any] = "sgd"
    loss: Callable[..., Any] | None = None
    learning_rate: float = 0.02
    momentum: float = 0.0
    batch_size: int = 64
    local_epochs: int = 1
    samples_per_round: int | None = None

    def __post_init__(self) -> None:
        if not callable(self.optimizer):
            check_choice("optimizer", self.optimizer, ("sgd", "adam"))
        if not self.learning_rate > 0:
            raise ValueError(f"learning_rate must be above 0, not {self.learning_rate!r}.")
        check_probability("momentum", self.momentum)
        check_integer("batch_size", self.batch_size, 1)
        check_integer("local_epochs", self.local_epochs, 1)
        if self.samples_per_round is not None:
            check_integer("samples_per_round", self.samples_per_round, 1)

    def samples_from(self, available: int) -> int:
        return min(available, self.samples_per_round or max(1, min(4000, available // 4)))


class Learner(Protocol):
    """Works on `model` in place. It is built from the model and a probe batch.

    The head is the last layer with weights, and features are its input.
    """

    model: Any

    def weights(self) -> dict[str, Array]:
        """A copy of every floating-point weight and statistic, in a fixed order."""

    def trainable(self) -> set[str]: ...
    def load(self, weights: Iterable[Array]) -> None: ...

    def observe(self, batch: Batch) -> tuple[Array, Array]:
        """The features and the scores, in inference mode."""

    def head(self) -> tuple[Array, Array] | None:
        """The kernel (classes by features) and bias, if the head is a trainable dense layer with both."""

    def set_head(self, kernel: Array, bias: Array) -> None: ...

    def train(
        self, batches: Iterable[tuple[Batch, Array]], training: Training, offsets: Array | None, seed: int
    ) -> None:
        """With `offsets`, which are added to the logits, batch norm also keeps its statistics."""


def are_probabilities(scores: Array) -> bool:
    return bool((scores >= 0).all() and (abs(scores.sum(1) - 1) < 1e-2).all())
