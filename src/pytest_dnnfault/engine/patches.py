"""Carries patches through one node: only the positions that a change can reach are computed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..frameworks.graph import Linear, Pointwise, Pool, Tensor
from .changes import Baseline, Change, picked, union
from .program import Program
from .strikes import Ints, distinct_with_slots, groups, without_repeats

# A row with at most this share of changed channels is multiplied as a sparse row, if it is wide enough.
_SPARSE_SHARE, _SPARSE_WIDTH = 0.1, 128
# Above this share of useful rows, multiplying them all is quicker than gathering the useful ones.
_GATHER_BELOW = 0.8
# Multiples of the golden ratio spread evenly over the rows and columns of any map.
_GLANCES, _GOLDEN = 4, 0.6180339887


@dataclass(frozen=True)
class Difference:
    """Patch rows minus their clean rows. `rows` may hold more than those that `at` points to."""

    keys: Ints
    rows: Tensor
    at: Ints
    sparse: NDArray[np.bool_]

    def __getitem__(self, chosen: Any) -> "Difference":
        return Difference(self.keys[chosen], self.rows, self.at[chosen], self.sparse[chosen])


def without_clean_rows(baseline: Baseline, number: int, change: Change) -> Change:
    rows = change.patch - baseline.clean_rows(number, change.positions, change.keys)
    changed = np.flatnonzero(baseline.arrays.magnitudes(rows) != 0)
    return change.with_patch(change.keys[changed], picked(baseline.arrays, change.patch, changed))


def _compared(
    program: Program, baseline: Baseline, number: int, keys: Ints, rows: Tensor
) -> tuple[Tensor, NDArray[np.bool_]]:
    """Rows of a node's input minus their clean rows, and which of those the node's sums can feel."""
    arrays, sensitivity, source = program.arrays, program.sensitivity(number), program.nodes[number].inputs[0]
    clean = baseline.clean_rows(source, program.layouts[source].positions, keys)
    rows = rows - clean
    return rows, sensitivity.is_felt(*(arrays.magnitudes(each, sensitivity.gains) for each in (rows, clean)))


def look_faint(program: Program, baseline: Baseline, number: int, change: Change) -> NDArray[np.bool_]:
    """The whole trials that the node cannot feel at a few spread positions, and so are worth a full check.

    Attention and gates make a local change into a faint one everywhere.
    """
    count, positions = len(change.whole_trials), change.positions
    places = np.unique((np.arange(1, _GLANCES + 1) * _GOLDEN % 1 * positions).astype(np.int64))
    rows = program.arrays.take(change.whole, (np.arange(count)[:, None] * positions + places).ravel())
    keys = (change.whole_trials[:, None] * positions + places).ravel()
    return np.asarray(~_compared(program, baseline, number, keys, rows)[1].reshape(count, -1).any(1))


def difference(program: Program, baseline: Baseline, number: int, change: Change) -> Difference:
    """The differences of a node's input from the clean run, where its sums can feel them."""
    arrays, footprint = program.arrays, program.footprints[number]
    rows, felt = _compared(program, baseline, number, change.keys, change.patch)
    at, channels = np.flatnonzero(felt), rows.shape[1]
    sparse = np.zeros(len(at), bool)
    if len(at) and channels >= _SPARSE_WIDTH and isinstance(footprint, Linear) and not footprint.depthwise:
        sparse = arrays.nonzero_counts(rows)[at] <= _SPARSE_SHARE * channels
    return Difference(change.keys[at], rows, at, sparse)


def through_pointwise(
    program: Program, baseline: Baseline, number: int, inputs: Sequence[Change], keys: Ints
) -> Tensor:
    node, layout, footprint = program.nodes[number], program.layouts[number], program.footprints[number]
    assert isinstance(footprint, Pointwise)
    # Each row goes through the node's own operation, as a sample with one position.
    shape = [1] * len(node.shape) if footprint.axis is not None else [1]
    shape[footprint.axis or 0] = -1
    tensors = []
    for source, change in zip(node.inputs, inputs, strict=True):
        own_keys = keys if change.positions == layout.positions else keys // layout.positions
        rows = baseline.rows(source, change, own_keys)
        tensors.append(rows if len(shape) == 1 else program.arrays.reshape(rows, (len(keys), *shape)))
    return program.arrays.reshape(node.call(tensors, len(keys)), (len(keys), layout.channels))


def through_pool(
    program: Program, baseline: Baseline, number: int, change: Change, keys: Ints
) -> tuple[Ints, Tensor]:
    footprint, reach = program.footprints[number], program.reach(number)
    assert isinstance(footprint, Pool)
    positions = program.layouts[number].positions
    trials, places = np.divmod(keys, change.positions)
    targets = reach.targets[:, places]
    reached = union([np.sort((targets + trials * positions)[targets >= 0])])
    if not len(reached):
        return reached, None
    trials, places = np.divmod(reached, positions)
    sources = reach.sources[:, places]
    sources = np.where(sources < 0, sources.max(0), sources) + trials * change.positions
    rows = baseline.rows(program.nodes[number].inputs[0], change, sources.T.ravel())
    return reached, footprint.reduce(program.arrays.reshape(rows, (len(reached), len(sources), -1)))


def through_mean(
    program: Program, baseline: Baseline, number: int, difference: Difference
) -> tuple[Ints, Tensor]:
    arrays, positions = program.arrays, program.layouts[program.nodes[number].inputs[0]].positions
    trials, slots = distinct_with_slots(difference.keys // positions)
    clean = baseline.clean_rows(number, 1, trials)
    # Summing before dividing overflows where the framework's own mean does.
    sums = arrays.add(clean * 0, [(slots, picked(arrays, difference.rows, difference.at))])
    return trials, clean + sums / positions


def through_linear(
    program: Program, baseline: Baseline, number: int, difference: Difference
) -> tuple[Ints, Tensor]:
    """Add the kernel's response to the difference onto the clean output."""
    arrays, positions = program.arrays, program.layouts[number].positions
    source_positions = program.layouts[program.nodes[number].inputs[0]].positions
    trials, places = np.divmod(difference.keys, source_positions)
    if program.is_flattened(number):
        reached = without_repeats(trials)
        slots = np.searchsorted(reached, trials)[None]
    else:
        targets = program.reach(number).targets[:, places]
        useful = targets >= 0
        reached, found = distinct_with_slots((targets + trials * positions)[useful])
        # Products that fall outside the output land in one spare row.
        slots = np.full(targets.shape, len(reached))
        slots[useful] = found
    if not len(reached):
        return reached, None
    rows = baseline.clean_rows(number, positions, np.append(reached, reached[-1]))
    products = _products(program, number, difference, places, slots, spare=len(reached))
    return reached, arrays.add(rows, products)[: len(reached)]


def _products(
    program: Program, number: int, difference: Difference, places: Ints, slots: Ints, spare: int
) -> Iterator[tuple[Ints, Tensor]]:
    """Tap by tap: output slots, and what to add to them."""
    arrays, kernel, footprint = program.arrays, program.kernel(number), program.footprints[number]
    assert isinstance(footprint, Linear)
    sparse = difference.sparse

    def operand(members: Ints) -> Any:
        rows = picked(arrays, difference.rows, difference.at[members])
        return arrays.sparse(rows) if sparse[members[0]] else rows

    def product(rows: Any, tap: int) -> Tensor:
        return rows * kernel[tap] if footprint.depthwise else arrays.matmul(rows, kernel[tap])

    for members in filter(len, (np.flatnonzero(sparse), np.flatnonzero(~sparse))):
        if program.is_flattened(number):
            for tap, chosen in groups(places[members]):
                yield slots[0, members[chosen]], product(operand(members[chosen]), tap)
            continue
        everything = None
        for tap, own_slots in enumerate(slots if len(members) == len(places) else slots[:, members]):
            useful = np.flatnonzero(own_slots != spare)
            if len(useful) >= _GATHER_BELOW * len(members):
                everything = operand(members) if everything is None else everything
                yield own_slots, product(everything, tap)
            elif len(useful):
                yield own_slots[useful], product(operand(members[useful]), tap)
