"""Makes faults into changes at a node of the fast engine."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..frameworks.graph import Linear, Tensor
from .changes import NOTHING, Baseline, Change, all_keys, find, overlaid
from .program import Program, kernel_order
from .strikes import Ints, Strikes, distinct_with_slots, weights_struck


def strike_output(
    program: Program, baseline: Baseline, number: int, change: Change, strikes: Strikes
) -> Change:
    """Corrupt values of a node's output."""
    arrays, layout = program.arrays, program.layouts[number]
    places, channels = layout.locate(strikes.index)

    def struck(rows: Tensor, chosen: Any, row_numbers: Ints) -> Tensor:
        flat = row_numbers * layout.channels + channels[chosen]
        flat, _, after = strikes[chosen].corrupt(flat, partial(arrays.read, rows))
        return arrays.write(rows, flat, after)

    # Rows are shared with the nodes before the site, whose other readers must not meet the fault.
    patched: Any = slice(None)
    in_whole, at = find(change.whole_trials, strikes.trial)
    if len(in_whole):
        whole = struck(_copied(program, change.whole), in_whole, at * layout.positions + places[in_whole])
        change = change.with_whole(change.whole_trials, whole)
        patched = np.delete(np.arange(len(strikes)), in_whole)
    if len(in_whole) == len(strikes):
        return change
    keys, slots = distinct_with_slots(strikes.trial[patched] * layout.positions + places[patched])
    rows = baseline.rows(number, change, keys)
    rows = struck(_copied(program, rows) if rows is change.patch else rows, patched, slots)
    return overlaid(arrays, change, keys, rows)


def _copied(program: Program, rows: Tensor) -> Tensor:
    return program.arrays.take(rows, np.arange(rows.shape[0]))


def has_shortcut(program: Program, weight: str) -> bool:
    """Whether a fault in this weight changes just one channel of one node, linearly."""
    readers = program.weight_readers.get(weight, [])
    footprint = program.footprints[readers[0]] if len(readers) == 1 else None
    return isinstance(footprint, Linear) and weight in (footprint.kernel_name, footprint.bias_name)


def strike_linear_weight(
    program: Program, baseline: Baseline, number: int, strikes: Strikes
) -> tuple[Ints, Tensor]:
    """The patch made by faults in one weight with a shortcut, for trials that strike one value only."""
    arrays, layout, footprint = program.arrays, program.layouts[number], program.footprints[number]
    assert isinstance(footprint, Linear)
    site = strikes.sites[strikes.site[0]]
    struck, before, after = strikes.corrupt(
        strikes.trial * site.size + strikes.index,
        lambda at: program.adapter.read_weight(site.name, at % site.size),
    )
    trials, index = np.divmod(struck, site.size)
    samples, places = baseline.samples[trials][:, None], np.arange(layout.positions)
    inputs: NDArray[Any]
    if site.name == footprint.bias_name:
        channels, inputs = index, np.ones((), before.dtype)
    else:
        channels, inputs = _kernel_inputs(program, baseline, number, site.shape, index, samples)
    flat = (samples * layout.positions + places) * layout.channels + channels[:, None]
    clean = arrays.read(baseline.clean[number], flat.ravel()).reshape(flat.shape)
    with np.errstate(all="ignore"):
        faulty = clean + (after - before)[:, None] * inputs
    owner, place = np.nonzero(faulty != clean)
    if not len(owner):
        return NOTHING, None
    keys = trials[owner] * layout.positions + place
    rows = baseline.clean_rows(number, layout.positions, keys)
    flat = np.arange(len(keys)) * layout.channels + channels[owner]
    return keys, arrays.write(rows, flat, faulty[owner, place])


def _kernel_inputs(
    program: Program, baseline: Baseline, number: int, shape: Sequence[int], index: Ints, samples: Ints
) -> tuple[Ints, NDArray[Any]]:
    """Each kernel value's output channel, and the input that it multiplies at every output position."""
    footprint, source = program.footprints[number], program.nodes[number].inputs[0]
    assert isinstance(footprint, Linear)
    layout, order = program.layouts[source], kernel_order(len(shape), footprint)
    coordinates = np.unravel_index(index, shape)
    *tap_coordinates, input_channels, output_channels = (coordinates[axis] for axis in order)
    if footprint.depthwise:
        input_channels = output_channels
    if program.is_flattened(number):
        position, input_channels = layout.locate(input_channels)
        places = position[:, None]
    elif footprint.window is None:
        places = np.arange(layout.positions)[None]
    else:
        places = program.reach(number).sources[np.ravel_multi_index(tap_coordinates, footprint.window.size)]
    flat = (samples * layout.positions + np.maximum(places, 0)) * layout.channels + input_channels[:, None]
    inputs = program.arrays.read(baseline.clean[source], flat.ravel()).reshape(flat.shape)
    return output_channels, np.where(places < 0, 0, inputs)


def recompute_with_weights(
    program: Program, baseline: Baseline, number: int, inputs: Sequence[Change], strikes: Strikes
) -> tuple[Ints, Tensor]:
    """Run a node in full under each trial's weight faults. The result is a patch, so it can shrink."""
    positions, sources = program.layouts[number].positions, program.nodes[number].inputs
    keys, outputs = [], []
    for trials, shared in strikes.alike():
        rows = [
            baseline.whole(source, change, trials) for source, change in zip(sources, inputs, strict=True)
        ]
        with weights_struck(program.adapter, shared):
            # The output may be a view of the weight, which is about to be restored.
            outputs.append(_copied(program, program.call(number, rows, len(trials))))
        keys.append(all_keys(trials, positions))
    merged = np.concatenate(keys)
    order = np.argsort(merged, kind="stable")
    return merged[order], program.arrays.take(program.arrays.concat(outputs), order)
