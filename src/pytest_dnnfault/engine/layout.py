"""How each node's values are stored: one row of channels for each position of each sample."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..backends.graph import Arrays, Footprint, Linear, Mean, Node, Permute, Pointwise, Pool, Reshape, Tensor
from ..columns import Ints

# Adding a difference to a rounded output would round twice, which narrower formats cannot hide.
_WIDE = ("float32", "float64")


@dataclass(frozen=True)
class Layout:
    """A sample's values, seen in row-major order as (outer, channels, inner).

    An image of shape (3, 8, 8) is Layout(1, 3, 64), and one of shape (8, 8, 3) is Layout(64, 3, 1). Both
    are stored as 64 rows of 3 channels, so the engine treats them alike.
    """

    outer: int
    channels: int
    inner: int

    @classmethod
    def of(cls, shape: Sequence[int], axis: int) -> "Layout":
        """For a sample whose channels lie on `axis`."""
        if not shape:
            return cls(1, 1, 1)
        axis %= len(shape)
        return cls(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))

    @property
    def positions(self) -> int:
        return self.outer * self.inner

    def axis_in(self, shape: Sequence[int]) -> int | None:
        """The first channel axis that gives this layout to a shape."""
        for axis in range(len(shape)):
            if Layout.of(shape, axis) == self:
                return axis
        return None

    def locate(self, index: Ints) -> tuple[Ints, Ints]:
        """The position and channel of row-major indices."""
        rest = index // self.inner
        outer = rest // self.channels
        # Subtraction is quicker than a second division for the remainder.
        inner = index - rest * self.inner
        channel = rest - outer * self.channels
        return outer * self.inner + inner, channel

    def flat(self, samples: Ints, index: Ints) -> Ints:
        """Where the values at row-major indices of some samples lie among the rows of a batch."""
        positions, channels = self.locate(index)
        return (samples * self.positions + positions) * self.channels + channels

    def to_rows(self, arrays: Arrays, tensor: Tensor, count: int) -> Tensor:
        """A batch of `count` samples as (count * positions, channels)."""
        if self.inner > 1:
            blocks = arrays.reshape(tensor, (count * self.outer, self.channels, self.inner))
            tensor = arrays.transpose(blocks, (0, 2, 1))
        return arrays.compact(arrays.reshape(tensor, (count * self.positions, self.channels)))

    def to_tensor(self, arrays: Arrays, rows: Tensor, shape: Sequence[int]) -> Tensor:
        """The inverse of `to_rows`, for samples of this shape."""
        if self.inner > 1:
            rows = arrays.transpose(arrays.reshape(rows, (-1, self.inner, self.channels)), (0, 2, 1))
        return arrays.reshape(rows, (-1, *shape))


def plan_layouts(nodes: Sequence[Node]) -> tuple[list[Layout], list[Footprint]]:
    """Choose each node's layout, and keep the footprints that those layouts can serve."""
    wanted = _wanted_axes(nodes)
    layouts: list[Layout] = []
    footprints: list[Footprint] = []
    for node, axis in zip(nodes, wanted, strict=True):
        served = _serve(node, [nodes[i] for i in node.inputs], [layouts[i] for i in node.inputs])
        if served is None:
            # The node runs on whole tensors, so it is free to store them as its readers want.
            footprints.append(None)
            layouts.append(Layout.of(node.shape, -1 if axis is None else axis))
        else:
            footprints.append(node.footprint)
            layouts.append(served)
    return layouts, footprints


def _wanted_axes(nodes: Sequence[Node]) -> list[int | None]:
    """The channel axis that each node's own operation or its first reader works on."""
    wanted: list[int | None] = [None] * len(nodes)
    for number in reversed(range(len(nodes))):
        node = nodes[number]
        axis = getattr(node.footprint, "axis", None)
        # A mean's axis is that of its input alone.
        if axis is not None and not isinstance(node.footprint, Mean):
            wanted[number] = axis
        for source in node.inputs:
            if axis is not None:
                wanted[source] = axis
            elif nodes[source].shape == node.shape and wanted[number] is not None:
                wanted[source] = wanted[number]
    return wanted


def _serve(node: Node, sources: Sequence[Node], given: Sequence[Layout]) -> Layout | None:
    """The node's layout if its footprint works on inputs that are stored as `given`."""
    footprint = node.footprint
    if footprint is None or not sources:
        return None
    layout = given[0]
    shape = sources[0].shape
    if isinstance(footprint, Reshape):
        return layout
    if isinstance(footprint, Permute):
        axis = layout.axis_in(shape)
        rest = [other for other in footprint.order if other != axis]
        # The rows keep their order only if the channel axis alone moves.
        if axis is None or rest != sorted(rest):
            return None
        return Layout.of(node.shape, footprint.order.index(axis))
    if isinstance(footprint, Pointwise):
        return _serve_pointwise(node, footprint.axis, sources, given)
    flattened = isinstance(footprint, Linear) and len(shape) == 1
    if len(sources) > 1 or (layout != Layout.of(shape, footprint.axis) and not flattened):
        return None
    adds_differences = not isinstance(footprint, Pool)
    if adds_differences and (node.dtype != sources[0].dtype or node.dtype not in _WIDE):
        return None
    if isinstance(footprint, Mean):
        return Layout(outer=1, channels=node.size, inner=1)
    return Layout.of(node.shape, footprint.axis)


def _serve_pointwise(
    node: Node, axis: int | None, sources: Sequence[Node], given: Sequence[Layout]
) -> Layout | None:
    """Without an axis of its own, the operation takes that of its largest input."""
    if axis is None:
        if node.shape and all(s.shape == node.shape for s in sources) and len(set(given)) == 1:
            return given[0]
        largest = max(range(len(sources)), key=lambda i: sources[i].size)
        axis = given[largest].axis_in(sources[largest].shape)
    if axis is None or not node.shape:
        return None
    layout = Layout.of(node.shape, axis)
    for source, stored in zip(sources, given, strict=True):
        if len(source.shape) != len(node.shape) or stored != Layout.of(source.shape, axis):
            return None
        # An input is either complete, or one row that every position shares.
        if (stored.outer, stored.inner) not in ((layout.outer, layout.inner), (1, 1)):
            return None
    return layout
