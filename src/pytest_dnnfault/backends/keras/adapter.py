"""A Keras model, as the engine sees it."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import keras
import tensorflow as tf
import xxhash

from ...columns import Array
from ...data.samples import Batch
from ...faults.formats import TF32_LAST_PLACE
from ...faults.sites import Site
from ..copies import same_outputs
from ..graph import Arrays, CaptureError, Graph, Tensor
from ..outputs import Judged, pick_output
from ..protocol import Computation, NativeAdapter, Singles, Tamper, Uncovered, random_model
from .arrays import TensorFlowArrays, to_numpy
from .bounds import unmonitored
from .capture import GraphBuilder
from .functions import as_traced, untraced
from .hooks import Place, tampering, uncompiled, watching
from .inspection import NOTHING_HIDDEN, Inspection, inspect_graph
from .layers import (
    all_layers,
    arranged,
    call_model,
    has_own_code,
    model_inputs,
    named_layers,
    takes_single_samples,
)
from .lineage import Lineage
from .naming import SiteFinder
from .operations import Trace, record
from .state import State, all_variables, derives_statistics, keep_variables
from .steps import before_steps


def returned(model: Any, batch: Batch) -> Any:
    """What the user's own call returns, with its structure. The model's state is left as it was."""
    call = State(model).preserving(partial(_own_call, model))
    if not takes_single_samples(model):
        return call(batch)
    results = [call(batch[row : row + 1]) for row in range(len(batch))]
    return keras.tree.map_structure(lambda *rows: tf.concat(rows, 0), *results)


def _own_call(model: Any, batch: Batch) -> Any:
    with as_traced():
        return model(arranged(model, batch), training=False)


@contextmanager
def inference(model: Any) -> Iterator[None]:
    """Set traced graphs aside for a while, since they may hold a weight's copy from another time.

    A Keras model has no mode of its own. If a call asks for training, the statistics that it moves go back.
    """
    models = [each for each in all_layers(model) if isinstance(each, keras.Model)]
    with uncompiled(models), ExitStack() as undo:
        keep_variables(undo, [weight.value for weight in model.non_trainable_weights])
        yield


class KerasAdapter(NativeAdapter):
    """The `Adapter` of a Keras model.

    Args:
        model: The model.
        probes: Two samples to watch it on.
        singles: Yields every sample alone, for a model whose path depends on the sample.
        output: Which of the model's outputs is judged.
        obstacle: A reason to build no graph.
    """

    def __init__(
        self,
        model: Any,
        probes: Batch,
        singles: Singles,
        output: Judged = None,
        obstacle: str | None = None,
    ) -> None:
        self.model = model
        self.arrays: Arrays = TensorFlowArrays()
        self._one_by_one = takes_single_samples(model)
        self._probes = probes[:1] if self._one_by_one else probes
        self._choice = output
        _build(model, probes)
        self._layers = named_layers(model)
        self._normalizations = [layer for layer in all_layers(model) if derives_statistics(layer)]
        self._state = State(model)
        with ExitStack() as undo:
            # Until a run has shown which variables the model writes, it may be any of them.
            keep_variables(undo, all_variables(model))
            lineage, inspection = self._watch()
        written = lineage.written()
        self._state = State(model, [each for each in all_variables(model) if id(each.handle) in written])
        self._check_repeatable(lineage, inspection)
        self.last_step = lineage.last_step()
        alone = Lineage(self._record(probes[:1]), inspection.transparent)
        self.obstacle = obstacle or _why_unbatchable(lineage, alone, inspection)
        self.batchable = self.obstacle is None

        finder = SiteFinder(model, self._layers)
        if self.batchable:
            finder.add(alone)
            finder.add(lineage)
        else:
            # Any sample may take a path of its own.
            for batch in singles():
                finder.add(Lineage(self._record(batch), inspection.transparent))
        activations = finder.activation_sites()
        weights = finder.weight_sites()
        self._places = {site.name: (place, site) for place, site in activations.items()}
        self._variables = {site.name: variable for site, variable in weights.items()}
        self.sites: Sequence[Site] = [*activations.values(), *weights]
        self.uncovered: Sequence[Uncovered] = finder.uncovered()
        self.unread = {name for name, variable in self._variables.items() if not finder.was_read(variable)}

        self.graph: Graph | None = None
        if self.batchable:
            # Code that tracing cannot see through may hold any step.
            self.smooth_sites = self._smooth_sites(lineage) if inspection.transparent else ()
            try:
                self.graph = self._captured(lineage)
            except CaptureError as error:
                self.obstacle = str(error)

    def _smooth_sites(self, lineage: Lineage) -> set[str]:
        tensors = {name: lineage.trace.places.get(place) for name, (place, _) in self._places.items()}
        handles = {name: variable.value.handle for name, variable in self._variables.items()}
        before = before_steps(lineage)
        return {
            name for name, each in (tensors | handles).items() if each is not None and id(each) not in before
        }

    def _record(self, batch: Batch) -> Trace:
        inputs = model_inputs(self.model, batch)
        normalizations = [layer for layer in self._normalizations if derives_statistics(layer)]
        with self.preserved():
            return record(self.model, self._layers, inputs, self._choice, normalizations)

    def _watch(self) -> tuple[Lineage, Inspection]:
        """Run the probes. Tracing takes several times as long, so it is left to models that hide code."""
        trace = self._record(self._probes)
        inspection = NOTHING_HIDDEN
        if any(each.is_function for each in trace.operations) or any(
            map(has_own_code, all_layers(self.model))
        ):
            with self.preserved():
                inputs = model_inputs(self.model, self._probes)
                inspection = inspect_graph(self.model, self._layers.values(), inputs, self._choice)
        return Lineage(trace, inspection.transparent), inspection

    def _check_repeatable(self, lineage: Lineage, inspection: Inspection) -> None:
        """Raise unless every call, the user's own included, does what this one did."""
        operation = lineage.random_operation()
        if operation is not None:
            raise random_model(f"{operation.kind} in {operation.layer.name!r}")
        if inspection.random and any(each.is_function for each in lineage.live):
            raise random_model(inspection.random)
        if inspection is NOTHING_HIDDEN:
            return
        weights = [weight.value for weight in self.model.weights]
        again = Lineage(self._record(self._probes), inspection.transparent)
        if again.digest(weights) != lineage.digest(weights):
            raise random_model("a value that its Python code makes anew on each call")
        with self.preserved():
            own = pick_output(returned(self.model, self._probes), self._choice)
        if not same_outputs(to_numpy(own), to_numpy(lineage.trace.output)):
            raise ValueError(
                "A tf.function in the model gives other scores than its Python code, which faults are "
                "injected into. The model was probably changed after the function was traced: build it anew."
            )

    def _captured(self, lineage: Lineage) -> Graph:
        names = {id(variable): name for name, variable in self._variables.items()}
        reads = lineage.reads({id(variable.value.handle): name for name, variable in self._variables.items()})
        with untraced(), self.preserved():
            builder = GraphBuilder(self.model, self._tensors(self._probes), names, reads, self._choice)
        return builder.graph({place: name for name, (place, _) in self._places.items()}, self._tensors)

    def computation(self) -> Computation:
        lineage, inspection = self._watch()
        weights = [weight.value for weight in self.model.weights]
        state = xxhash.xxh3_128(lineage.digest(weights) + inspection.digest)
        return Computation(state.hexdigest(), inspection.complete and not lineage.uses_other_objects(weights))

    @property
    def arithmetic(self) -> str:
        devices = [device.device_type for device in tf.config.get_visible_devices()]
        tf32 = bool(self.operand_rounding)
        onednn = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "default")
        fast_math = os.environ.get("TF_SET_ONEDNN_FPMATH_MODE", "default")
        return f"{'+'.join(sorted(set(devices)))}, TF32 {tf32}, oneDNN {onednn}, oneDNN math {fast_math}"

    @property
    def operand_rounding(self) -> float:
        has_gpu = tf.config.get_visible_devices("GPU")
        return (
            TF32_LAST_PLACE if has_gpu and tf.config.experimental.tensor_float_32_execution_enabled() else 0.0
        )

    def preserved(self) -> AbstractContextManager[object]:
        return self._state.preserved()

    def unmonitored(self) -> AbstractContextManager[object]:
        return unmonitored(self._layers.values())

    def _tensors(self, batch: Batch) -> list[Tensor]:
        return list(keras.tree.flatten(model_inputs(self.model, batch)))

    def outputs(self, batch: Batch) -> Array:
        return to_numpy(self.native_outputs(batch))

    def native_outputs(self, batch: Batch) -> Tensor:
        if self._one_by_one and len(batch) > 1:
            return tf.concat([self.native_outputs(batch[row : row + 1]) for row in range(len(batch))], 0)
        with untraced(), self.preserved():
            return call_model(self.model, batch, self._choice)

    def place_of(self, site: str) -> Place:
        """Which output of which call an activation site is."""
        return self._places[site][0]

    def layer_of(self, site: str) -> Any:
        """The layer whose output the site is, or None for an input."""
        return next(iter(self._layers_of([site])), None)

    def _layers_of(self, sites: Iterable[str]) -> list[Any]:
        wanted = {self.place_of(name).layer for name in sites}
        return [layer for layer in self._layers.values() if id(layer) in wanted]

    @contextmanager
    def keeping(self, sites: Sequence[str]) -> Iterator[Mapping[str, Tensor]]:
        names = {self.place_of(name): name for name in sites}
        kept = {}

        def keep(place: Place, tensor: Tensor, inputs: list[Tensor]) -> Tensor:
            if place in names:
                kept[names[place]] = tensor
            return tensor

        with watching(self.model, self._layers_of(sites), keep):
            yield kept

    def tampered(self, tampers: Mapping[str, Tamper]) -> AbstractContextManager[object]:
        if not tampers:
            return nullcontext()
        by_place = {}
        for name, tamper in tampers.items():
            place, site = self._places[name]
            by_place[place] = (site, tamper)
        return tampering(self.model, self._layers_of(tampers), by_place)

    def read_weight(self, name: str, flat: Array) -> Array:
        return self.arrays.read(self._variables[name].value, flat)

    def write_weight(self, name: str, flat: Array, values: Array) -> None:
        variable = self._variables[name]
        # A sparse update would switch the variable, for good, to copying itself on every read.
        variable.value.assign(self.arrays.write(variable.value, flat, values))
        for layer in self._normalizations:
            if variable is layer.adapt_mean or variable is layer.adapt_variance:
                layer.finalize_state()

    def state(self) -> Iterator[tuple[str, Array]]:
        return ((variable.name, to_numpy(variable.value)) for variable in self.model.weights)

    def parts(self) -> Iterable[Any]:
        return [self.model, *named_layers(self.model).values(), *self.model.weights]


def _why_unbatchable(together: Lineage, alone: Lineage, inspection: Inspection) -> str | None:
    """How one sample's fault could reach another in its batch."""
    if together.reads_what_it_writes():
        return "its scores depend on variables that it writes"
    if inspection.steered_by_values:
        return "its control flow depends on the data"
    if together.mixes_samples(alone):
        return "a sample's activations depend on the other samples in its batch"
    return None


def _build(model: Any, probes: Batch) -> None:
    """A model may make its layers and variables on its first call."""
    if not all(getattr(layer, "built", True) for layer in all_layers(model)):
        with ExitStack() as undo:
            keep_variables(undo, all_variables(model))
            returned(model, probes)
