"""What the engine needs from a framework."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from ..sites import Site
from .graph import Graph, Tensor
from .samples import Batch

# Edits a site's output in place, given as a NumPy array with one row per sample.
Tamper = Callable[[NDArray[Any]], None]
Indices = NDArray[Any]


@dataclass(frozen=True)
class Computation:
    """What a model computes, apart from its weights, as seen on the probes just now.

    `digest` covers every operation with all its arguments, and is the same in every process.
    `complete` is false where something could differ under an equal digest: a branch that the probes did
    not take, or code that cannot be watched. `steered` marks a model whose path depends on integer
    inputs, which no fault reaches, but which other samples may set otherwise.
    """

    digest: str
    complete: bool
    steered: bool = False


@dataclass(frozen=True)
class Uncovered:
    """Bits of a target that the model stores, for each sample or once, and that no fault can strike."""

    name: str
    target: str
    bits: int


def random_model(operation: str) -> ValueError:
    """The error for a model whose scores depend on a random operation."""
    return ValueError(
        f"The model is not deterministic: its scores depend on {operation} in inference mode. "
        "Switch off its random layers, such as a dropout that is called with training=True."
    )


class Arrays(Protocol):
    """Operations on the framework's tensors. Indices are NumPy arrays on the host.

    `put`, `add` and `write` may reuse the memory of their first argument.
    """

    def to_numpy(self, tensor: Tensor) -> NDArray[Any]: ...
    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor: ...
    def transpose(self, tensor: Tensor, order: Sequence[int]) -> Tensor: ...
    def compact(self, tensor: Tensor) -> Tensor: ...
    def concat(self, tensors: Sequence[Tensor]) -> Tensor: ...
    def take(self, rows: Tensor, at: Indices) -> Tensor: ...
    def put(self, rows: Tensor, at: Indices, new: Tensor) -> Tensor: ...
    def add(self, rows: Tensor, pieces: Iterable[tuple[Indices, Tensor]]) -> Tensor: ...
    def read(self, tensor: Tensor, flat: Indices) -> NDArray[Any]: ...
    def write(self, tensor: Tensor, flat: Indices, values: NDArray[Any]) -> Tensor: ...
    def magnitudes(self, rows: Tensor, weights: NDArray[Any] | None = None) -> NDArray[Any]: ...
    def nonzero_counts(self, rows: Tensor) -> NDArray[Any]: ...
    def sparse(self, rows: Tensor) -> Any: ...
    def matmul(self, rows: Any, matrix: Tensor) -> Tensor: ...
    def device_memory(self) -> int | None: ...


class Adapter(Protocol):
    """A model, as the engine sees it. It is built from the model and two probe samples.

    `graph` is None when `obstacle` says why there is none. `batchable` tells that one sample's
    faults cannot reach another's result. `last_step` is "linear", "sigmoid" or "other". `unread` names
    the weights that no operation reads.
    """

    model: Any
    arrays: Arrays
    sites: Sequence[Site]
    graph: Graph | None
    obstacle: str | None
    batchable: bool
    last_step: str
    version: str
    uncovered: Sequence[Uncovered]
    unread: set[str]

    @property
    def arithmetic(self) -> str:
        """The device and the settings that change rounding."""

    def computation(self) -> Computation:
        """What the model computes now."""

    def preserved(self) -> AbstractContextManager[object]:
        """Afterwards the model is as before, whatever its forward passes derived or stored."""

    def tensors(self, batch: Batch) -> list[Tensor]:
        """Copies of the inputs, in the model's type and on its device."""

    def scores(self, batch: Batch) -> NDArray[Any]:
        """A full forward pass."""

    def output(self, batch: Batch) -> Tensor:
        """The same, as the framework's tensor."""

    def keeping(self, sites: Sequence[str]) -> AbstractContextManager[Mapping[str, Tensor]]:
        """Keep the outputs of the named sites for a while, with the batch first."""

    def inference(self) -> AbstractContextManager[object]:
        """Put the model in inference mode for a while."""

    def tampered(self, tampers: Mapping[str, Tamper]) -> AbstractContextManager[object]:
        """Let functions edit the outputs of the named sites for a while."""

    def weight_owner(self, name: str) -> str:
        """The first name of a weight that has several."""

    def read_weight(self, name: str, flat: Indices) -> NDArray[Any]: ...
    def write_weight(self, name: str, flat: Indices, values: NDArray[Any]) -> None: ...

    def state(self) -> Iterable[tuple[str, NDArray[Any]]]:
        """Every weight and buffer."""

    def parts(self) -> Iterable[object]:
        """Every layer and weight, as objects."""
