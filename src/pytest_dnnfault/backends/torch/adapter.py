"""A PyTorch model, as the engine sees it."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from ...columns import Array
from ...data.samples import Batch
from ...faults.formats import TF32_LAST_PLACE, last_place
from ...faults.sites import Site
from ..graph import Arrays, CaptureError
from ..joining import Joined
from ..outputs import Judged
from ..protocol import Computation, NativeAdapter, Singles, Tamper, random_model
from .arrays import TorchArrays, to_numpy
from .bounds import unmonitored
from .calling import call_model, input_tensors, returned
from .computation import computation_of
from .cut import TorchCut
from .deprecated_int8 import kernel_library
from .hooks import Hooks, Keeper
from .inventory import Inventory, inventory_of_graph, inventory_of_paths
from .kernels import KernelWatch
from .observer import Place
from .state import preserved
from .trace import Trace
from .tracer import Tracer
from .weights import Weights

_OPERAND_ROUNDING = {"tf32": TF32_LAST_PLACE, "bf16": last_place("bfloat16")}
_LINEAR = ("linear", "addmm", "matmul", "conv1d", "conv2d", "conv3d")
# These change how an output is stored, and not what it means.
_CONVERSIONS = (
    "bound",
    "reshape",
    "flatten",
    "contiguous",
    "clone",
    "to",
    "float",
    "dequantize",
    "quantize",
    "fake_quantize",
)


class TorchAdapter(NativeAdapter):
    """Build and use it inside `inference(model)`."""

    def __init__(
        self,
        model: nn.Module,
        probes: Batch,
        singles: Singles,
        output: Judged = None,
        obstacle: str | None = None,
    ) -> None:
        self.model = model
        self.obstacle = obstacle
        self._probes = probes
        self._output = output
        first_input = input_tensors(model, probes)[0]
        self._input_rank = first_input.dim()
        self._arrays = TorchArrays(first_input.device)
        self._weights = Weights(model, self._arrays)
        # Until a graph shows otherwise, any pass may write to the model's tensors.
        self._writes_tensors = True

        trace = self._checked_trace(probes)
        inventory = self._inventory(trace, singles)
        self._writes_tensors = inventory.graph is None
        self._found = {each.site.name: each for each in inventory.activations}
        weight_sites = list(self._weights.sites(inventory.used_weights))

        self.arrays: Arrays = self._arrays
        self.graph = inventory.graph
        self.batchable = inventory.graph is not None
        self._up_to_cut = computation_of(trace, self._weights.names) if isinstance(output, TorchCut) else None
        self.last_step = _last_step(trace)
        self.sites: Sequence[Site] = [*(each.site for each in inventory.activations), *weight_sites]
        self.uncovered = inventory.uncovered
        if isinstance(output, TorchCut) and output.entry is not None:
            self.uncovered = [*output.entry.skipped, *self.uncovered]
            if self.graph is not None:
                self.graph = replace(self.graph, inputs_of=output.prepared_inputs)
        self.smooth_sites = {site.name for site in self.sites} - inventory.before_steps
        self.rounded_sites = self.smooth_sites & inventory.before_rounding
        self.unread = {
            s.name for s in weight_sites if self.weight_owner(s.name) not in inventory.read_weights
        }

    def _inventory(self, of_two: Trace, singles: Singles) -> Inventory:
        if self.obstacle is None:
            try:
                of_three = self._trace(self._probes[[0, 1, 0]], self._weights, None)
                return inventory_of_graph(self.model, self._weights, of_two, of_three)
            except CaptureError as error:
                self.obstacle = str(error)
        return inventory_of_paths(self.model, self._weights, map(self._checked_trace, singles()))

    @contextmanager
    def _tracing(self, weights: Weights, kernels: KernelWatch | None) -> Iterator[Tracer]:
        tracer = Tracer(self.model, weights, kernels)
        with preserved(self.model, writes_tensors=True), tracer.attached(), kernels or nullcontext():
            yield tracer

    def _trace(self, batch: Batch, weights: Weights, kernels: KernelWatch | None) -> Trace:
        output = self._output
        with self._tracing(weights, kernels) as tracer:
            if isinstance(output, TorchCut):
                return output.traced(tracer, batch)
            if isinstance(output, Joined):
                parts = output.parts(returned(self.model, batch))
                return tracer.finish_joined([tracer.reference(part) for part in parts])
            return tracer.finish(call_model(self.model, batch, output))

    def _checked_trace(self, batch: Batch) -> Trace:
        """A trace down to the kernels, which refuses a random model."""
        states = _generator_states()
        trace = self._trace(batch, self._weights, KernelWatch())
        operation = trace.random_operation()
        if operation:
            raise random_model(operation)
        if _generator_states() != states:
            raise random_model("the random numbers of NumPy or Python")
        return trace

    @property
    def arithmetic(self) -> str:
        backends = torch.backends
        precisions = (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv)  # type: ignore[attr-defined]
        device = self._arrays.device
        settings = [
            torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            *(each.fp32_precision for each in precisions),
            kernel_library(),
            torch.are_deterministic_algorithms_enabled(),
        ]
        return " ".join(map(str, settings))

    @property
    def operand_rounding(self) -> float:
        backends = torch.backends
        own = (backends.mkldnn.matmul, backends.mkldnn.conv)  # type: ignore[attr-defined]
        if self._arrays.device.type == "cuda":
            own = (backends.cuda.matmul, backends.cudnn.conv)  # type: ignore[attr-defined]
        return max(_OPERAND_ROUNDING.get(each.fp32_precision, 0.0) for each in own)

    def computation(self) -> Computation:
        weights = Weights(self.model, self._arrays)
        probe = self._probes[-1:]
        if self._up_to_cut is None:
            return computation_of(self._trace(probe, weights, None), weights.names)
        # An edit to the decoding is an edit to the model, but the graph does not follow the decoding's path.
        with self._tracing(weights, None) as tracer:
            returned(self.model, probe)
        return replace(self._up_to_cut, digest=computation_of(tracer.trace, weights.names).digest)

    def device_memory(self) -> int | None:
        device = self._arrays.device
        return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None

    def parts(self) -> list[object]:
        return [*self.model.modules(), *self.model.parameters(), *self.model.buffers()]

    def outputs(self, batch: Batch) -> Array:
        return to_numpy(self.native_outputs(batch))

    def native_outputs(self, batch: Batch) -> torch.Tensor:
        with self.preserved() if self._writes_tensors else nullcontext():
            if isinstance(self._output, TorchCut):
                outputs = self._output.raw_outputs(batch)
            else:
                outputs = call_model(self.model, batch, self._output)
            # The model may reuse this memory, or have it restored.
            outputs = outputs.clone()
        if len(batch) == 1 and outputs.shape[:1] != (1,):
            outputs = outputs[None]
        if outputs.shape[:1] != (len(batch),):
            raise ValueError(f"For {len(batch)} samples the model returned shape {tuple(outputs.shape)}.")
        return outputs

    def place_of(self, site: str) -> Place:
        return self._found[site].place

    def preserved(self) -> AbstractContextManager[object]:
        return preserved(self.model, writes_tensors=self._writes_tensors)

    def unmonitored(self) -> AbstractContextManager[object]:
        return unmonitored(self.model)

    def watched(self) -> AbstractContextManager[object]:
        """For a while, the model runs as it does under faults."""
        return Hooks(self.model, {}, self._input_rank).attached()

    @contextmanager
    def keeping(self, sites: Sequence[str]) -> Iterator[Mapping[str, torch.Tensor]]:
        keeper = Keeper(self.model, [self._found[name] for name in sites])
        with keeper.attached() if sites else nullcontext():
            yield keeper.kept

    def tampered(self, tampers: Mapping[str, Tamper]) -> AbstractContextManager[object]:
        if not tampers:
            return nullcontext()
        by_site = {self._found[name]: tamper for name, tamper in tampers.items()}
        return Hooks(self.model, by_site, self._input_rank).attached()

    def weight_owner(self, name: str) -> str:
        return self._weights.owner(name)

    def read_weight(self, name: str, flat: Array) -> Array:
        return self._weights.read(name, flat)

    def write_weight(self, name: str, flat: Array, values: Array) -> None:
        self._weights.write(name, flat, values)

    def state(self) -> Iterable[tuple[str, Array]]:
        return self._weights.state()


def _generator_states() -> tuple[object, ...]:
    _, keys, position, *_ = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), position


def _last_step(trace: Trace) -> str:
    op = trace.ops[trace.output]
    while op.sources and (op.is_view or op.name in _CONVERSIONS or "quantize_per" in op.name):
        op = trace.ops[op.sources[0]]
    if op.name == "sigmoid":
        return "sigmoid"
    # A packed layer that is fused with a ReLU has that in its name.
    is_plain_layer = op.name == "packed" and "relu" not in type(op.function).__name__.lower()
    return "linear" if op.name in _LINEAR or is_plain_layer else "other"
