"""An ONNX model, as the engine sees it."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager

import numpy as np

from ...columns import Array, Ints
from ...data.samples import Batch
from ...digests import digest
from ..bounds import BOUND, MONITOR
from ..graph import CaptureError
from ..joining import Joined, joined_rows
from ..outputs import Gathering, Judged, pick_output
from ..protocol import Adapter, Computation, Singles, Tamper, random_model
from .capture import capture
from .constants import Constants
from .cut import OnnxCut
from .inventory import Form, Inventory
from .model import OnnxModel
from .network import Network, Operation
from .operators import DEQUANTIZER, MOVES, QUANTIZERS, RANDOM, WITH_KERNELS, nested
from .runtime import REFUSALS, Value


class OnnxAdapter(Adapter):
    """It takes one sample at a time, as its model does."""

    def __init__(
        self, model: OnnxModel, probes: Batch, singles: Singles, output: Judged, obstacle: str | None
    ) -> None:
        self.model = model
        self._output = output
        self._latest: Array | None = None
        network = model.network
        feed = model.feed_of(probes[-1:])
        operations, copies = model.plan_for(feed)
        self._judged = _judged_names(network, output)
        operations = network.among(operations, self._judged)
        _refuse_random(operations)

        seen: dict[str, Value] = {}
        model.computed(feed, self._judged, seen)
        forms = {name: Form.of(value) for name, value in seen.items()}
        unsteady: set[str] = set()
        # That it takes one sample at a time is no obstacle here.
        is_packed = isinstance(output, Gathering) and not isinstance(output, Joined | OnnxCut)
        self.obstacle = obstacle if is_packed else None
        if value_sized := network.sized_by_values(operations):
            self.obstacle = f"its path or its sizes may depend on the data, at {value_sized.title}"
            unsteady = _unsteady(model, self._judged, forms, singles)
        if copies > 1:
            self.obstacle = (
                f"its graph only takes batches of {copies}. Export it for a batch of 1, or of any size"
            )
            forms, mixed = _first_blocks(seen, copies)
            unsteady |= mixed

        inventory = Inventory(network, forms, unsteady, self._judged, operations)
        self.sites = [*inventory.activations, *inventory.weights]
        self.uncovered = list(inventory.uncovered())
        self.unread = {site.name for site in inventory.weights if not network.readers.get(site.name)}
        before_steps, before_rounding = inventory.before_steps()
        self.smooth_sites = {site.name for site in self.sites} - before_steps
        self.rounded_sites = self.smooth_sites & before_rounding
        self.last_step = _last_step(network, self._judged[0])
        if self.obstacle is None:
            constants = Constants(model, operations, seen, [site.name for site in inventory.weights])
            joins = isinstance(output, Gathering)
            try:
                self.graph = capture(model, operations, forms, constants, inventory, self._judged, joins)
            except CaptureError as error:
                self.obstacle = str(error)

    def outputs(self, batch: Batch) -> Array:
        return np.concatenate([self._outputs_of_one(batch[[row]]) for row in range(len(batch))])

    def _outputs_of_one(self, sample: Batch) -> Array:
        try:
            self._latest = self._judged_outputs(sample)
        except REFUSALS:
            if not self.model.holds_faults or self._latest is None or self._latest.dtype.kind != "f":
                raise
            # The runtime refuses what the fault has made, such as a scale of 1e38. So there is no number.
            return np.full_like(self._latest, np.nan)
        return self._latest

    def _judged_outputs(self, sample: Batch) -> Array:
        if isinstance(self._output, OnnxCut):
            parts = self.model.computed(self.model.feed_of(sample), self._judged).values()
            return joined_rows([each[None] for each in parts])
        outputs = pick_output(self.model.returned(sample), self._output)
        if not isinstance(outputs, np.ndarray):
            raise TypeError(
                f"The judged output must be a tensor, not {type(outputs).__name__}. Choose output=."
            )
        return outputs if outputs.shape[:1] == (1,) else outputs[None]

    def tampered(self, tampers: Mapping[str, Tamper]) -> AbstractContextManager[object]:
        return self.model.tampered(tampers)

    def unmonitored(self) -> AbstractContextManager[object]:
        return self.model.network.unmonitored()

    def read_weight(self, name: str, flat: Ints) -> Array:
        return self.model.network.stored[name].take(flat)

    def write_weight(self, name: str, flat: Ints, values: Array) -> None:
        self.model.write_weight(name, flat, values)

    def state(self) -> Iterable[tuple[str, Array]]:
        for name, values in self.model.network.stored.items():
            yield name, values.astype(str) if values.dtype == object else values

    def computation(self) -> Computation:
        # A library's code is not in the file.
        return Computation(digest(self.model.structure, self._judged), complete=not self.model.libraries)


def _judged_names(network: Network, output: Judged) -> list[str]:
    if isinstance(output, OnnxCut):
        return list(output.names)
    # The choice is made on the outputs' names, in the structure that the model returns.
    names = network.outputs[0] if len(network.outputs) == 1 else {name: name for name in network.outputs}
    if isinstance(output, Joined):
        return output.parts(names)
    if isinstance(output, Gathering):
        return network.outputs
    return [pick_output(names, output)]


def _refuse_random(operations: Iterable[Operation]) -> None:
    for each in operations:
        if any(node.op_type in RANDOM for node in nested(each.node)):
            raise random_model(each.title)


def _unsteady(
    model: OnnxModel, judged: Sequence[str], forms: Mapping[str, Form], singles: Singles
) -> set[str]:
    """The tensors that have another form in some sample."""
    found = set()
    for sample in singles():
        seen: dict[str, Value] = {}
        model.computed(model.feed_of(sample), judged, seen)
        found |= {name for name, value in seen.items() if Form.of(value) != forms[name]}
    return found


def _first_blocks(seen: Mapping[str, Value], copies: int) -> tuple[dict[str, Form], set[str]]:
    """From a batch of copies: the forms for one sample, and the tensors that do not have the batch first."""
    forms = {}
    mixed = set()
    for name, value in seen.items():
        forms[name] = Form.of(value)
        if forms[name].bits and value.ndim and not len(value) % copies:
            first, *others = np.split(value, copies)
            forms[name] = Form.of(first)
            if first.dtype.kind != "O" and all(np.allclose(first, each, 1e-2, 1e-4) for each in others):
                continue
        mixed.add(name)
    return forms, mixed


def _last_step(network: Network, name: str) -> str:
    conversions = {*MOVES, *QUANTIZERS, DEQUANTIZER, "Cast", BOUND, MONITOR}
    maker = network.maker.get(name)
    while maker is not None and maker.kind in conversions:
        maker = network.maker.get(maker.reads[0])
    if maker is None:
        return "other"
    if maker.kind in ("Sigmoid", "QLinearSigmoid"):
        return "sigmoid"
    sources: Sequence[str] = [each for each in maker.reads if each in network.varying]
    if maker.kind in ("Add", "QLinearAdd") and len(sources) == 1:
        # A bias.
        return "linear" if _last_step(network, sources[0]) == "linear" else "other"
    return "linear" if maker.kind in WITH_KERNELS else "other"
