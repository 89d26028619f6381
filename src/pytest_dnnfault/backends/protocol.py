"""What a back end must provide. Subclass `Backend` and `Adapter` to inherit their defaults."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from ..columns import Array, Ints
from ..data.samples import Batch
from ..faults.sites import Site
from .bounds import Bound, Bounded, Note, Place
from .graph import Arrays, Graph, Tensor
from .joining import Cut, NoCutError, joined_rows
from .learning import Learning
from .outputs import Judged
from .recording import Recording, Watcher

# Edits a site's output in place. It gets a NumPy array with one flat row per sample, in the stored type.
Tamper = Callable[[Array], None]
# Yields every sample as a batch of its own.
Singles = Callable[[], Iterable[Batch]]


@dataclass(frozen=True)
class Computation:
    """What a model computes, apart from its weights, as seen on the probes just now.

    Attributes:
        digest: Of every operation with all its arguments. It is the same in every process.
        complete: False where something could differ under an equal digest: a branch that the probes did
            not take, or code that cannot be watched. No trial is then reused.
        steered: The path depends on integer inputs or on weights, which activation faults do not reach.
        lacks_only_task: It would be complete, but code of the user's reads the outputs. A judge's key can cover that.
    """

    digest: str
    complete: bool
    steered: bool = False
    lacks_only_task: bool = False


@dataclass(frozen=True)
class Uncovered:
    """Bits of a target that the model stores, for each sample or once, and that no fault can strike."""

    name: str
    target: str
    bits: int


def random_model(operation: str) -> ValueError:
    """The error for a model whose output depends on a random operation."""
    return ValueError(
        f"The model is not deterministic: its scores depend on {operation} in inference mode. "
        "Switch off its random layers, such as a dropout that is called with training=True."
    )


def forked(what: str) -> RuntimeError:
    """The error for a worker that cannot use what it inherited."""
    return RuntimeError(
        f"{what} does not survive a fork. Give the executor mp_context=multiprocessing.get_context('spawn')."
    )


class Adapter(Protocol):
    """One model, as the engine sees it. It is used only inside `Backend.inference`.

    Attributes:
        sites: Activations in running order, then weights.
        graph: For the fast executor. Without one, `obstacle` says why, in words that follow "because".
        batchable: Whether one sample's faults cannot reach another's result.
        last_step: The operation that makes the judged output: "linear", "sigmoid" or "other".
        uncovered: What the model stores beyond its sites.
        unread: The names of the weight sites that no operation reads.
        smooth_sites: The names of the sites from which only continuous operations lead to the output.
            Faults elsewhere are never pooled.
        rounded_sites: Those among them whose way also holds a rounding to eight bits.
    """

    sites: Sequence[Site]
    graph: Graph | None = None
    obstacle: str | None = "its back end builds no graph"
    batchable: bool = False
    last_step: str = "other"
    uncovered: Sequence[Uncovered] = ()
    unread: Collection[str] = ()
    smooth_sites: Collection[str] = ()
    rounded_sites: Collection[str] = ()

    def outputs(self, batch: Batch) -> Array:
        """The judged output of a full forward pass, with the batch first."""

    def tampered(self, tampers: Mapping[str, Tamper]) -> AbstractContextManager[object]:
        """For a while, hand the outputs of the named sites to these functions, before anything reads them."""

    def read_weight(self, name: str, flat: Ints) -> Array:
        """A copy of a weight's values at these row-major indices."""

    def write_weight(self, name: str, flat: Ints, values: Array) -> None:
        """Set them, bit for bit, so that the next forward pass reads them."""

    def state(self) -> Iterable[tuple[str, Array]]:
        """Everything that the model stores, by name."""

    def weight_owner(self, name: str) -> str:
        """The first name of a weight that has several."""
        return name

    def computation(self) -> Computation:
        """What the model computes now."""
        return Computation("", complete=False)

    def parts(self) -> Iterable[object]:
        """The objects that faults are put into. The adapter is out of date once one of them is replaced."""
        return ()

    def preserved(self) -> AbstractContextManager[object]:
        """Afterwards the model is as before, whatever its forward passes derived or stored."""
        return nullcontext()

    def unmonitored(self) -> AbstractContextManager[object]:
        """For a while, the sites of the kind MONITOR hand their inputs on."""
        return nullcontext()

    @property
    def arithmetic(self) -> str:
        """The device and the settings that change rounding."""
        return ""

    @property
    def operand_rounding(self) -> float:
        """The last place of float32 operands, where the device multiplies them in a narrower format."""
        return 0.0

    def device_memory(self) -> int | None:
        """The free bytes of the model's accelerator, where it is on one and they are known."""
        return None


@runtime_checkable
class NativeAdapter(Adapter, Protocol):
    """An adapter that also hands out the framework's own tensors, as the sink guard needs."""

    arrays: Arrays

    def native_outputs(self, batch: Batch) -> Tensor:
        """Like `outputs`, as the framework's tensor."""

    def keeping(self, sites: Sequence[str]) -> AbstractContextManager[Mapping[str, Tensor]]:
        """For a while, keep the outputs of the named sites, with the batch first."""


class Rewriting(Protocol):
    """What `harden` needs. Each function takes the back end's own adapter."""

    # Whether a max pool or another maximum can give a number where it got NaN, in any of its runtimes.
    maxima_drop_nan: bool

    def is_layer(self, adapter: Any, site: Site) -> bool:
        """Whether a bound can go next to the site. One goes before it only where none can follow its input."""

    def calibrating(self, adapter: Any, notes: Mapping[Place, Note]) -> AbstractContextManager[object]:
        """For a while, show these functions the values that a bound at each place would get, or their extremes."""

    def bounded(self, adapter: Any, bounds: Mapping[Place, Bound]) -> Iterator[Bounded]:
        """Copies of the model with these bounds, best first. The first to equal the model is taken."""


class Backend(Protocol):
    """A framework. It holds no state, and travels to workers. Only `version`, `call` and `adapt` are required."""

    @property
    def version(self) -> str:
        """The framework's name and version, for reports and the cache."""

    @property
    def channel_axis(self) -> int:
        """Where the framework's images usually have their channels, with the batch counted."""
        return 1

    def call(self, model: Any, batch: Batch) -> Any:
        """What the user's own call returns, with its structure. The model's state is left as it was."""

    def adapt(
        self, model: Any, probes: Batch, singles: Singles, output: Judged, obstacle: str | None
    ) -> Adapter:
        """Find a model's sites.

        Args:
            model: As `open` gave it.
            probes: Two samples to watch it on, or one if it takes no more.
            singles: All samples, for a model whose path depends on the sample.
            output: What is judged, as `pick_output` takes it, or the back end's own `cut`.
            obstacle: A reason to build no graph.
        """

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        """These tensors side by side, in one flat row of floats for each sample."""
        return joined_rows(parts)

    def tensor_of(self, values: Array, like: Tensor = None) -> Tensor:
        """A copy of the values as the framework's tensor, with the type and on the device of `like`."""
        return np.array(values, None if like is None else like.dtype)

    def cut(self, model: Any, probes: Batch, singles: Singles, *, needed: bool) -> Cut:
        """Find where a model's own decoding starts, or raise NoCutError.

        Args:
            model: As `open` gave it.
            probes: Two samples to watch it on, or one if it takes no more.
            singles: All samples. On each, the cut must give what the model does.
            needed: If not, a model is cut only where its path or its sizes depend on values.
        """
        raise NoCutError("its back end cannot run a model's own decoding apart from its layers")

    def open(self, model: Any) -> Any:
        """The model behind a wrapper, or saved at a path."""
        return model

    def inference(self, model: Any) -> AbstractContextManager[object]:
        """Put the model in inference mode for a while."""
        return nullcontext()

    def after_fork(self, model: Any) -> None:
        """Make the model usable in a forked worker, or raise."""
        return

    def learning(self) -> Learning | None:
        """What a repair needs."""
        return None

    def rewriting(self) -> Rewriting | None:
        """What `harden` needs."""
        return None

    def watcher(self, recording: Recording) -> Watcher | None:
        """What `capture_script` needs."""
        return None
