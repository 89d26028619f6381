"""A graph prepared for running: its layouts, tables and kernels, and the clean pass."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..formats import FORMATS
from ..frameworks.graph import Graph, Linear, Mean, Permute, Pool, Reshape, Tensor, Window
from ..frameworks.interface import Adapter
from ..frameworks.samples import Batch
from .layout import plan_layouts
from .reach import Reach, spatial, window_reach
from .rounding import Sensitivity


class Program:
    def __init__(self, adapter: Adapter, graph: Graph) -> None:
        self.adapter, self.arrays, self.graph, self.nodes = adapter, adapter.arrays, graph, graph.nodes
        self.layouts, self.footprints = plan_layouts(self.nodes)
        self.last_reader = {source: n for n, node in enumerate(self.nodes) for source in node.inputs}
        self.last_reader[graph.output] = len(self.nodes)
        self.weight_readers: dict[str, list[int]] = {}
        for number, node in enumerate(self.nodes):
            for name in node.weights:
                self.weight_readers.setdefault(name, []).append(number)
        sizes = {site.name: site.size * site.format.dtype.itemsize for site in adapter.sites}
        self.weight_bytes = [sum(sizes.get(name, 0) for name in node.weights) for node in self.nodes]
        self.item_bytes = [FORMATS[n.dtype].dtype.itemsize if n.dtype in FORMATS else 8 for n in self.nodes]
        self._kernels: dict[int, Sequence[Tensor]] = {}
        self._channel_sizes: dict[int, NDArray[Any]] = {}
        self._sensitivities: dict[int, Sensitivity] = {}

    def passes_on(self, number: int) -> bool:
        """Whether a node's rows are those of its input."""
        return isinstance(self.footprints[number], Reshape | Permute)

    def reshapes(self, number: int) -> bool:
        return isinstance(self.footprints[number], Reshape)

    def node_bytes(self, number: int) -> int:
        return self.nodes[number].size * self.item_bytes[number]

    @property
    def sample_bytes(self) -> int:
        """The memory that one sample's clean activations take."""
        return sum(self.node_bytes(n) for n in range(len(self.nodes)) if not self.passes_on(n))

    @property
    def kernel_bytes(self) -> int:
        """The most memory that rearranged copies of kernels can take."""
        pairs = zip(self.weight_bytes, self.footprints, strict=True)
        return sum(size for size, footprint in pairs if isinstance(footprint, Linear))

    def call(self, number: int, inputs: Sequence[Tensor], count: int) -> Tensor:
        """Compute a node in full, from rows to rows."""
        node = self.nodes[number]
        tensors = [self.tensor(source, rows) for source, rows in zip(node.inputs, inputs, strict=True)]
        return self.layouts[number].to_rows(self.arrays, node.call(tensors, count), count)

    def tensor(self, number: int, rows: Tensor) -> Tensor:
        return self.layouts[number].to_tensor(self.arrays, rows, self.nodes[number].shape)

    def clean_pass(self, batch: Batch) -> list[Tensor]:
        """The rows of every node, without faults."""
        values = [
            self.layouts[number].to_rows(self.arrays, tensor, len(batch))
            for number, tensor in enumerate(self.adapter.tensors(batch))
        ]
        for number in range(self.graph.input_count, len(self.nodes)):
            inputs = [values[source] for source in self.nodes[number].inputs]
            values.append(inputs[0] if self.passes_on(number) else self.call(number, inputs, len(batch)))
        return values

    def calibrate(self, clean: Sequence[Tensor]) -> None:
        """Note the typical size of every summed input, from the clean rows of the probes."""
        for number, footprint in enumerate(self.footprints):
            if isinstance(footprint, Linear | Mean):
                rows = self.arrays.to_numpy(clean[self.nodes[number].inputs[0]])
                self._channel_sizes[number] = np.abs(rows).mean(0)

    def sensitivity(self, number: int) -> Sensitivity:
        if number not in self._sensitivities:
            footprint, inputs = self.footprints[number], self._channel_sizes[number]
            if isinstance(footprint, Linear):
                taps, depthwise = list(map(self.arrays.to_numpy, self.kernel(number))), footprint.depthwise
            else:
                taps, depthwise = [np.ones((1, len(inputs)), inputs.dtype)], True
                inputs = inputs * self.layouts[self.nodes[number].inputs[0]].positions
            self._sensitivities[number] = Sensitivity.of(taps, inputs, depthwise)
        return self._sensitivities[number]

    def is_flattened(self, number: int) -> bool:
        """Whether a dense layer reads many positions, with one block of its kernel for each."""
        return self.layouts[self.nodes[number].inputs[0]].positions > 1 and len(self.nodes[number].shape) == 1

    def reach(self, number: int) -> Reach:
        node, footprint = self.nodes[number], self.footprints[number]
        assert isinstance(footprint, Linear | Pool)
        if footprint.window is None:
            positions = (self.layouts[number].positions,)
            return window_reach(Window.padding([0]), positions, positions)
        inputs = spatial(self.nodes[node.inputs[0]].shape, footprint.axis)
        return window_reach(footprint.window, inputs, spatial(node.shape, footprint.axis))

    def kernel(self, number: int) -> Sequence[Tensor]:
        """For each tap, a matrix of input by output channels."""
        if number not in self._kernels:
            footprint, arrays = self.footprints[number], self.arrays
            assert isinstance(footprint, Linear)
            weight = footprint.kernel()
            order = kernel_order(len(weight.shape), footprint)
            inputs, outputs = (weight.shape[axis] for axis in order[-2:])
            weight = arrays.transpose(weight, order)
            if self.is_flattened(number):
                source = self.layouts[self.nodes[number].inputs[0]]
                blocks = arrays.reshape(weight, (source.outer, source.channels, source.inner, outputs))
                weight, inputs = arrays.transpose(blocks, (0, 2, 1, 3)), source.channels
            taps = math.prod(weight.shape) // (inputs * outputs)
            weight = arrays.reshape(arrays.compact(weight), (taps, inputs, outputs))
            self._kernels[number] = [weight[tap] for tap in range(taps)]
        return self._kernels[number]


def kernel_order(rank: int, footprint: Linear) -> list[int]:
    """A kernel's axes as taps, then input channels, then output channels."""
    channels = [axis % rank for axis in footprint.kernel_axes]
    return [*np.setdiff1d(range(rank), channels).tolist(), *channels]
