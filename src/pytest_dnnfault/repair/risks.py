"""Fault campaigns on a model before and after its repair."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..analysis.classes import ClassChoice
from ..analysis.comparison import Comparison, compare
from ..analysis.evidence import check_against
from ..analysis.growth import GATE, judge_growth
from ..analysis.probability import Probability
from ..analysis.verdict import Verdict
from ..campaign.cache import Store
from ..campaign.campaign import Campaign
from ..campaign.gating import run_gate
from ..campaign.network import reusable
from ..campaign.run import run_campaign
from ..campaign.stages import Reading
from ..columns import Ints
from ..events import Used, announce
from ..subject.subject import Subject

# Of the test set's answers. Another batch size rounds otherwise, which can tip a near tie.
_MOST_TIPPED = 0.01


@dataclass(frozen=True)
class Side:
    """One of the two models on the test set, with the answers that the repair saw it give."""

    subject: Subject
    predictions: Ints

    def campaign(self, options: Mapping[str, Any]) -> Campaign:
        campaign = run_campaign(self.subject, **options)
        changed = np.count_nonzero(campaign.evidence.clean != self.predictions)
        if changed > max(_MOST_TIPPED * len(self.predictions), 1):
            raise ValueError(
                f"{self.subject.name} now gives {changed:,} other answers than in the repair, so the model or the "
                "test set has been edited since. Compare campaigns of your own with compare()."
            )
        return campaign


class Risks:
    """`defaults` are options of `run_campaign`. Without a cache among them, equal campaigns still share trials.

    Attributes:
        repaired_name: What its campaigns call the repaired model.
        compared: The latest comparison under each set of conditions, by a text that names these.
    """

    def __init__(self, before: Side, after: Side, defaults: Mapping[str, Any]) -> None:
        self._sides = (before, after)
        self._defaults = {"cache": Store(), **defaults}
        self.repaired_name = after.subject.name
        self.compared: dict[str, Comparison] = {}

    def compare(self, p: Probability, against: str, options: Mapping[str, Any]) -> Comparison:
        """As `Repair.compare`."""
        return self._noted(self._campaigns(against, options), p, against)

    def gate(
        self, tolerance: float, p: Probability, classes: ClassChoice, against: str, options: Mapping[str, Any]
    ) -> Verdict:
        """As `Repair.assert_no_less_trustworthy`."""
        __tracebackhide__ = True
        classes = reusable(classes)
        campaigns = self._campaigns(against, options)
        # It is the repaired model that is gated.
        announce(Used(campaigns[1], GATE))
        readings = [Reading(campaign.stages) for campaign in campaigns]
        # This refuses a bad `p` before the gate draws more trials.
        self._noted(campaigns, p, against)
        try:
            return run_gate(
                readings,
                lambda own, alpha: judge_growth(own, alpha, tolerance, p, classes, against),
                None,
                GATE,
            )
        finally:
            # Reports show it with all the trials that were drawn, also for a gate that fails.
            self._noted([campaign.so_far() for campaign in campaigns], p, against)

    def _campaigns(self, against: str, options: Mapping[str, Any]) -> list[Campaign]:
        __tracebackhide__ = True
        check_against(against)
        return [side.campaign({**self._defaults, **options}) for side in self._sides]

    def _noted(self, campaigns: list[Campaign], p: Probability, against: str) -> Comparison:
        before, after = campaigns
        comparison = compare(before, after, p=p, against=against)
        setting = before.evidence.setting
        sites, bits = (", ".join(before.evidence.provenance["selection"][each]) for each in ("sites", "bits"))
        faults = f"{setting.fault} in bits {bits} of {setting.target} at {sites}"
        self.compared[f"{faults}; p={p!r}; against {against}"] = comparison
        return comparison
