"""What a sink guard achieves and costs, worked out from a campaign's trials."""

import numpy as np
import pandas as pd

from ..analysis.evidence import Evidence
from ..analysis.intervals import Estimate, Tally, proportion, share, weighted_sum
from ..analysis.probability import PerInference, site_probabilities
from .restart import Restarter


def guard_figures(evidence: Evidence, restarter: Restarter, self_test_runs: int) -> pd.DataFrame:
    """`caught` and `missed` are shares of the errors, with faults spread over the sites by size.

    An error is caught when its answer is a sink and the second run starts at or before its site.
    `false_alarms` is the share of fault-free inferences that are run again, and `extra_compute` their
    cost, with that of the self-tests, as a share of the fault-free arithmetic.
    """
    failures, alpha, samples = evidence.failures, evidence.alpha(None), len(evidence.clean)
    repaired, cost = (
        np.zeros((len(evidence.classes), len(evidence.counts)), bool),
        np.zeros(len(evidence.classes)),
    )
    for sink in restarter.sites:
        repaired[sink] = [restarter.repairs(sink, site) for site in evidence.site_index]
        cost[sink] = restarter.share_repeated(sink)
    chances = site_probabilities(PerInference(1), evidence.setting)
    missed = ~repaired[failures.answer, failures.site]
    tally = Tally.of(missed.astype(int), failures.weight * chances[failures.site], 2)
    errors = share(tally, tally.others(), (evidence.caps * chances).max(), alpha)
    reruns = Tally.of(np.zeros(samples, int), cost[evidence.clean] / samples, 1)
    compute = np.array(weighted_sum(reruns, samples, 1 / samples, alpha)) + self_test_runs / samples
    alarms = proportion([np.count_nonzero(cost[evidence.clean])], [samples], alpha)
    figures = Estimate(*np.concatenate([errors, compute, alarms], axis=1))
    return figures.frame(["caught", "missed", "extra_compute", "false_alarms"])
