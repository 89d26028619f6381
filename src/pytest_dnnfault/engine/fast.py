"""The fast executor: trials start at their fault, and only what differs from the clean run is computed.

Trials travel through the graph together, as waves. A wave is halved when it would outgrow the
working memory, and thin waves are joined again further on.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..frameworks.graph import Linear, Mean, Pointwise, Pool, Tensor
from . import injection, patches
from .changes import NOTHING, Baseline, Change, as_patch, find, joined, overlaid, union
from .program import Program
from .schedule import NodeStrikes, schedule
from .strikes import Ints, Strikes

# Past this share of a map, the framework's own operation on the whole map is the quicker.
# A depthwise kernel does so little per value that moving rows soon costs more.
_WHOLE_ABOVE, _DEPTHWISE_WHOLE_ABOVE = 0.6, 0.2
# Each can hold up to a third of a wave, which bounds their memory.
_MEETING_POINTS = 24


@dataclass
class _Wave:
    """The trials from `start` to `stop`, about to run `node`, with the changes that are still needed."""

    start: int
    stop: int
    node: int
    changes: dict[int, Change]

    def between(self, start: int, stop: int) -> "_Wave":
        parts = {number: change.between(start, stop) for number, change in self.changes.items()}
        return _Wave(start, stop, self.node, {number: part for number, part in parts.items() if part})


class _TooLargeError(Exception):
    def __init__(self, middle: int) -> None:
        self.middle = middle


def run_fast(
    program: Program, clean: Sequence[Tensor], samples: Ints, strikes: Strikes, wave_bytes: int
) -> Iterator[tuple[Ints, NDArray[Any]]]:
    """Yield trials with their scores. The trials that never appear have the clean scores."""
    order, by_node = schedule(program, samples, strikes)
    run = _Run(program, Baseline(program.arrays, clean, samples[order]), by_node, wave_bytes)
    waves: Iterable[_Wave] = [_Wave(0, len(samples), 0, {})]
    for stop in [*_meeting_points(program), len(program.nodes)]:
        waves = run.advance(run.gather(waves), stop)
    output = program.graph.output
    for wave in waves:
        if change := wave.changes.get(output):
            trials = change.trials
            scores = program.tensor(output, run.baseline.whole(output, change, trials))
            yield order[trials], program.arrays.to_numpy(scores)


def _meeting_points(program: Program) -> list[int]:
    """Nodes with weights, spread over the graph, always with the heaviest among them."""
    weighted = [n for n, footprint in enumerate(program.footprints) if isinstance(footprint, Linear)]
    heaviest = sorted(weighted, key=program.weight_bytes.__getitem__)[-_MEETING_POINTS // 4 :]
    return sorted({*heaviest, *weighted[:: len(weighted) // _MEETING_POINTS + 1]})


class _Run:
    def __init__(
        self, program: Program, baseline: Baseline, by_node: dict[int, NodeStrikes], wave_bytes: int
    ) -> None:
        self.program, self.baseline, self.by_node, self.wave_bytes = program, baseline, by_node, wave_bytes

    def advance(self, waves: Iterable[_Wave], stop: int) -> Iterator[_Wave]:
        """Take each wave up to the node `stop`."""
        for first in waves:
            pending = [first]
            while pending:
                wave = pending.pop()
                while wave.node < stop:
                    try:
                        self._step(wave)
                    except _TooLargeError as excess:
                        pending.append(wave.between(excess.middle, wave.stop))
                        wave = wave.between(wave.start, excess.middle)
                yield wave

    def gather(self, waves: Iterable[_Wave]) -> Iterator[_Wave]:
        """Join successive waves, so that each call and each weight serves many trials."""
        held: list[_Wave] = []
        size = 0
        for wave in waves:
            held.append(wave)
            size += sum(self._row_bytes(n) * change.row_count for n, change in wave.changes.items())
            if size >= self._limit(wave.node) // 3:
                yield self._join(held)
                held, size = [], 0
        if held:
            yield self._join(held)

    def _join(self, waves: Sequence[_Wave]) -> _Wave:
        changes = {
            number: joined(self.program.arrays, [w.changes[number] for w in waves if number in w.changes])
            for number in {number for wave in waves for number in wave.changes}
        }
        return _Wave(waves[0].start, waves[-1].stop, waves[0].node, changes)

    def _row_bytes(self, number: int) -> int:
        return self.program.layouts[number].channels * self.program.item_bytes[number]

    def _limit(self, number: int) -> int:
        return min(max(self.wave_bytes, self.program.weight_bytes[number]), 4 * self.wave_bytes)

    def _require_room(self, number: int, trials: Ints, bytes_each: int) -> None:
        """Have the wave halved unless these ascending entries fit."""
        if len(trials) * bytes_each > self._limit(number) and trials[0] != trials[-1]:
            raise _TooLargeError(max(int(trials[len(trials) // 2]), int(trials[0]) + 1))

    def _step(self, wave: _Wave) -> None:
        program, number = self.program, wave.node
        sources = program.nodes[number].inputs
        strikes = self.by_node[number].between(wave.start, wave.stop) if number in self.by_node else None
        if strikes or any(source in wave.changes for source in sources):
            change = self._change_at(wave, strikes or NodeStrikes())
            if change and number in program.last_reader:
                wave.changes[number] = change
            for source in sources:
                if program.last_reader[source] == number:
                    wave.changes.pop(source, None)
        wave.node += 1

    def _change_at(self, wave: _Wave, strikes: NodeStrikes) -> Change:
        program, baseline, number = self.program, self.baseline, wave.node
        for each in strikes.outputs:
            self._require_room(number, each.trial, self._row_bytes(number))
        for each in strikes.shortcuts + strikes.recomputed:
            self._require_room(number, each.trial, self._whole_bytes(number))
        inputs = self._inputs(wave)
        if program.passes_on(number):
            change = inputs[0]
        else:
            change = self._propagate(wave, union([each.trial for each in strikes.recomputed]))
        for each in strikes.shortcuts:
            patch = injection.strike_linear_weight(program, baseline, number, each)
            change = overlaid(program.arrays, change, *patch)
        for each in strikes.recomputed:
            patch = injection.recompute_with_weights(program, baseline, number, inputs, each)
            change = overlaid(program.arrays, change, *patch)
        for each in strikes.outputs:
            change = injection.strike_output(program, baseline, number, change, each)
        return change

    def _inputs(self, wave: _Wave) -> list[Change]:
        sources, layouts = self.program.nodes[wave.node].inputs, self.program.layouts
        return [wave.changes.get(source) or Change.none(layouts[source].positions) for source in sources]

    def _whole_bytes(self, number: int) -> int:
        return max(map(self.program.node_bytes, (number, *self.program.nodes[number].inputs)))

    def _patch_bytes(self, number: int) -> int:
        """Roughly what one input row of a patch grows to."""
        program, footprint = self.program, self.program.footprints[number]
        widest = max(map(self._row_bytes, program.nodes[number].inputs), default=0)
        if isinstance(footprint, Linear) and program.is_flattened(number):
            return widest
        window = getattr(footprint, "window", None)
        return max(widest, self._row_bytes(number)) * (2 if window and max(window.size) > 1 else 1)

    def _propagate(self, wave: _Wave, skipped: Ints) -> Change:
        """The node's change from those of its inputs, for all but the `skipped` trials."""
        program, baseline, number = self.program, self.baseline, wave.node
        sources, footprint = program.nodes[number].inputs, program.footprints[number]
        positions = program.layouts[number].positions
        difference = self._drop_unchanged(wave)
        inputs = self._inputs(wave)

        # Sort the trials into those that run whole and those that stay patches.
        keys, outgrown = NOTHING, NOTHING
        if footprint is None:
            outgrown = union([change.keys // change.positions for change in inputs])
        elif isinstance(footprint, Pointwise):
            keys = union([change.keys for change in inputs if change.positions == positions])
            outgrown = union([change.keys for change in inputs if change.positions != positions])
        elif isinstance(footprint, Pool):
            keys = inputs[0].keys
        elif difference is not None:
            keys = difference.keys
            if isinstance(footprint, Linear):
                share = _DEPTHWISE_WHOLE_ABOVE if footprint.depthwise else _WHOLE_ABOVE
                outgrown = _covering(keys[~difference.sparse], inputs[0].positions, share)
        whole = union([outgrown, *(change.whole_trials for change in inputs)])
        owners = keys // (
            positions if isinstance(footprint, Pointwise) or not inputs else inputs[0].positions
        )
        if len(whole) or len(skipped):
            stay = np.delete(np.arange(len(keys)), find(union([whole, skipped]), owners)[0])
            keys, owners, whole = keys[stay], owners[stay], np.setdiff1d(whole, skipped, assume_unique=True)
            difference = difference and difference[stay]
        self._require_room(number, whole, self._whole_bytes(number))
        self._require_room(number, owners, self._patch_bytes(number))

        change = Change.none(positions)
        if len(whole):
            rows = [baseline.whole(source, each, whole) for source, each in zip(sources, inputs, strict=True)]
            change = change.with_whole(whole, program.call(number, rows, len(whole)))
        if not len(keys):
            return change
        if isinstance(footprint, Pointwise):
            return change.with_patch(keys, patches.through_pointwise(program, baseline, number, inputs, keys))
        if difference is None:
            return change.with_patch(*patches.through_pool(program, baseline, number, inputs[0], keys))
        through = patches.through_mean if isinstance(footprint, Mean) else patches.through_linear
        return change.with_patch(*through(program, baseline, number, difference))

    def _drop_unchanged(self, wave: _Wave) -> patches.Difference | None:
        """Before costly nodes, drop rows that are clean again. Sums get their input's difference."""
        program, number = self.program, wave.node
        footprint = program.footprints[number]
        for source, change in zip(program.nodes[number].inputs, self._inputs(wave), strict=True):
            if isinstance(footprint, Linear | Mean):
                if (
                    len(change.whole_trials)
                    and (faint := patches.look_faint(program, self.baseline, number, change)).any()
                ):
                    wave.changes[source] = change = as_patch(program.arrays, change, faint)
                if len(change.keys):
                    return patches.difference(program, self.baseline, number, change)
            shared = (
                isinstance(footprint, Pointwise) and change.positions != program.layouts[number].positions
            )
            if len(change.keys) and (shared or footprint is None):
                wave.changes[source] = patches.without_clean_rows(self.baseline, source, change)
        return None


def _covering(keys: Ints, positions: int, share: float) -> Ints:
    """The trials whose keys cover more than a share of the positions."""
    owners, span = keys // positions, int(share * positions)
    return union([owners[span:][owners[span:] == owners[: max(len(owners) - span, 0)]]])
