"""Orders trials by the first node that they strike, and files their faults under nodes."""

from dataclasses import dataclass, field

import numpy as np

from ..sites import WEIGHTS
from .injection import has_shortcut
from .program import Program
from .strikes import Ints, Strikes


@dataclass
class NodeStrikes:
    """The faults at one node, each set sorted by trial."""

    outputs: list[Strikes] = field(default_factory=list)
    shortcuts: list[Strikes] = field(default_factory=list)
    recomputed: list[Strikes] = field(default_factory=list)

    def between(self, start: int, stop: int) -> "NodeStrikes":
        sets = (self.outputs, self.shortcuts, self.recomputed)
        return NodeStrikes(*([part for s in each if len(part := s.between(start, stop))] for each in sets))

    def __bool__(self) -> bool:
        return bool(self.outputs or self.shortcuts or self.recomputed)


def schedule(program: Program, samples: Ints, strikes: Strikes) -> tuple[Ints, dict[int, NodeStrikes]]:
    """The trials in running order, and their faults by node with trials numbered in that order."""
    end = len(program.nodes)
    first_nodes = np.array([_nodes_of(program, s.name, s.target, end)[0] for s in strikes.sites])
    starts = np.full(len(samples), end)
    np.minimum.at(starts, strikes.trial, first_nodes[strikes.site])
    order = np.argsort(starts * (samples.max() + 1) + samples)
    rank = np.empty_like(order)
    rank[order] = np.arange(len(order))
    strikes = strikes.renumbered(rank[strikes.trial])
    strikes = strikes[np.argsort(strikes.trial, kind="stable")]

    further = (np.diff(strikes.trial) == 0) & ((np.diff(strikes.site) != 0) | (np.diff(strikes.index) != 0))
    several_values = np.zeros(len(samples), bool)
    several_values[strikes.trial[1:][further]] = True

    by_node: dict[int, NodeStrikes] = {}
    recomputed: dict[int, list[int]] = {}
    shortcut = np.zeros(len(strikes.values), bool)
    for site, here in strikes.by_site():
        numbers = _nodes_of(program, site.name, site.target, end)
        entry = by_node.setdefault(numbers[0], NodeStrikes())
        if site.target != WEIGHTS:
            entry.outputs.append(here)
            continue
        if has_shortcut(program, site.name):
            alone = here[~several_values[here.trial]]
            entry.shortcuts.append(alone)
            shortcut[alone.row] = True
        for number in numbers:
            recomputed.setdefault(number, []).append(int(here.site[0]))
    rest = strikes[~shortcut[strikes.row]] if recomputed else strikes
    for number, sites in recomputed.items():
        by_node.setdefault(number, NodeStrikes()).recomputed.append(rest[np.isin(rest.site, sites)])
    return order, by_node


def _nodes_of(program: Program, site: str, target: str, end: int) -> list[int]:
    """The nodes that a site's faults strike; `end` where there is none."""
    if target == WEIGHTS:
        return program.weight_readers.get(site, [end])
    return [program.graph.site_nodes.get(site, end)]
