"""The gate that holds a new model against a release's results.

A check passes when the new upper bound is within the tolerance of the old lower bound, so that
neither campaign's sampling error can hide a regression.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real

import numpy as np

from ..columns import Floats, Mask
from ..errors import listing
from ..faults.sites import WEIGHTS
from .classes import Classes, check_of
from .conditions import differences
from .evidence import Evidence
from .explanation import Blame, Judgement
from .gates import blame_all, network_for
from .probability import Probability
from .release import Release, conditions_of, entry_of, read_release
from .sinks import SinkEvidence, SinkLine
from .verdict import Check, Verdict

# Changes below this chance per fault are never regressions. Ruling them out would take endless trials.
_NEGLIGIBLE = 1e-4
# A class with fewer samples than this can vanish from the answers by ordinary retraining.
_ESTABLISHED = 10
# At the default tolerance, a class may take another tenth of a site's failures.
_SINK_SHARE_PER_TOLERANCE = 0.2
# An entry must pass against itself within this part of the tolerance. The rest is for the next run's luck.
_OWN_SHARE_OF_TOLERANCE = 0.7
# Format 1 stored 1 - trustworthiness, in steps of about 1e-16. A smaller limit would be mostly rounding.
_LEAST_FORMAT_1_LIMIT = 1e-14
# The names of Keras variables and of the parameters of PyTorch's layers, as opposed to buffers.
_PARAMETER = re.compile(r"/|(weight|bias)(?!_mask|_scale|_zero_point)[^.]*$")
_UPDATE = "Check the change, and update the baseline."


def judge_baseline(
    evidence: Evidence, alpha: float, release: Release, ps: Sequence[Probability], tolerance: float
) -> Judgement:
    """The gate of `Campaign.assert_baseline`."""
    if isinstance(tolerance, bool) or not isinstance(tolerance, Real) or not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be a finite number, 0 or more, not {tolerance!r}.")
    comparable = _comparable_sites(evidence, release)
    found = differences(release.conditions, conditions_of(evidence, ps))
    found = found or _class_differences(evidence.classes, release)
    if not comparable.any():
        found.append("it knows none of these sites")
    if found:
        problem = f"The baseline cannot be compared with this campaign: {'; '.join(found)}. {_UPDATE}"
        return Judgement(Verdict("baseline", (), (problem,)))

    notes = [
        f"The baseline had a failure rate of {release.failure_rate.estimate:.3g}; the tolerance is {tolerance:.0%}."
    ]
    if release.version == 1:
        notes.append("Its entry has format 1, so both failure rates count sites equally.")
    if not comparable.all():
        notes.append(
            f"Left out, as buffers that format 1 did not cover: {listing(evidence.site_index[~comparable])}."
        )
        evidence = evidence.at_sites(comparable)

    findings = _Findings(evidence, alpha, release, float(tolerance))
    findings.check_failure_rate()
    findings.check_lost_classes()
    for p in ps:
        findings.check_risks(p)
    findings.check_sinks()
    verdict = Verdict("baseline", tuple(findings.blames), tuple(findings.problems), tuple(notes))
    return Judgement(verdict, lambda check: findings.blames[check]())


def judge_own_precision(
    evidence: Evidence, alpha: float, ps: Sequence[Probability], tolerance: float
) -> Judgement:
    """A baseline is precise enough once it passes against itself with tolerance to spare for the next run."""
    own = read_release(entry_of(evidence, ps))
    judgement = judge_baseline(evidence, alpha, own, ps, _OWN_SHARE_OF_TOLERANCE * tolerance)
    return replace(judgement, verdict=Verdict("baseline precision", judgement.verdict.checks))


def _comparable_sites(evidence: Evidence, release: Release) -> Mask:
    """Campaigns of format 1 did not strike buffers. A site that such an entry lacks is one, or is a new layer's."""
    if release.version > 1 or evidence.setting.target != WEIGHTS:
        return np.ones(len(evidence.counts), bool)
    return np.array(
        [name in release.sink_shares or bool(_PARAMETER.search(name)) for name in evidence.site_index]
    )


def _class_differences(classes: Classes, release: Release) -> list[str]:
    """Why the release's classes cannot be matched with today's. A new name alone is no obstacle in format 2."""
    if unknown := sorted(release.answers.keys() - set(release.class_keys(classes))):
        return [f"it has the classes {listing(unknown)}, which this model does not"]
    numbers = {label: number for number, label in enumerate(classes.labels)}
    if moved := [name for then, name in enumerate(release.class_names) if numbers.get(name, then) != then]:
        return [f"the classes {listing(moved)} had other numbers"]
    return []


class _Findings:
    """Collects one look's checks, each with the way to find its blame, and its problems."""

    def __init__(self, evidence: Evidence, alpha: float, release: Release, tolerance: float) -> None:
        self._evidence = evidence
        self._alpha = alpha
        self._release = release
        self._tolerance = tolerance
        self._keys = release.class_keys(evidence.classes)
        self.blames: dict[Check, Callable[[], Blame]] = {}
        self.problems: list[str] = []

    def check_failure_rate(self) -> None:
        evidence = self._evidence
        chances = evidence.setting.bit_shares
        if self._release.version == 1:
            chances = np.full(len(chances), 1 / len(chances))
        rate = evidence.failure_chance(chances, self._alpha / evidence.looks)
        limit = (1 + self._tolerance) * self._release.failure_rate.lower + _NEGLIGIBLE
        self.blames[check_of("failure rate", rate, 0, "at most", limit)] = partial(
            blame_all, evidence, chances
        )

    def check_lost_classes(self) -> None:
        for number in np.flatnonzero(self._evidence.clean_counts == 0).tolist():
            if self._release.answers.get(self._keys[number], 0) >= _ESTABLISHED:
                title = self._evidence.classes.title(number)
                self.problems.append(f"The model no longer answers {title} for any sample.")

    def check_risks(self, p: Probability) -> None:
        evidence = self._evidence
        network = network_for(evidence, p, self._alpha)
        risks = network.risk_curve("clean")(1.0)
        earlier = self._release.risks[repr(p)]
        # A class that had almost no risk may gain a part of the typical class's.
        typical = float(np.median([figure.estimate for figure in earlier.values()]))

        limits = {}
        for number in np.flatnonzero(evidence.clean_counts).tolist():
            key = self._keys[number]
            before = earlier[key].lower if key in earlier else typical
            share_of_answers = evidence.clean_counts[number] / len(evidence.clean)
            negligible = _NEGLIGIBLE * network.total / share_of_answers
            limits[number] = (1 + self._tolerance) * before + self._tolerance * typical + negligible
        if self._release.version == 1 and min(limits.values()) < _LEAST_FORMAT_1_LIMIT:
            self.problems.append(
                f"The entry has format 1, which rounded the classes' risks at p={p!r} away. Update the baseline."
            )
            return

        def blame(number: int) -> Blame:
            return Blame(evidence, evidence.failures.answer == number, network.parts[0].probabilities)

        for number, limit in limits.items():
            name = f"misclassification of {evidence.classes.title(number)} at p={p!r}"
            self.blames[check_of(name, risks, number, "at most", limit)] = partial(blame, number)

    def check_sinks(self) -> None:
        evidence = self._evidence
        sinks = SinkEvidence(evidence, SinkLine())
        limits = self._sink_limits(sinks.line) + _SINK_SHARE_PER_TOLERANCE * self._tolerance
        cells = sinks.checks(range(len(evidence.classes)), limits, _NEGLIGIBLE, self._alpha / evidence.looks)
        for check, cell in cells.items():
            self.blames[check] = partial(cell.blame, evidence)

    def _sink_limits(self, line: Floats) -> Floats:
        """The line, or the share that a class already had. A new site inherits the class's largest."""
        numbers = {key: number for number, key in enumerate(self._keys)}
        known = {}
        for site, shares in self._release.sink_shares.items():
            known[site] = line.copy()
            for key in shares.keys() & numbers.keys():
                known[site][numbers[key]] = max(line[numbers[key]], shares[key].upper)
        largest = np.max(list(known.values()), axis=0)
        return np.array([known.get(site, largest) for site in self._evidence.site_index])
