"""What a sink guard achieves and costs, worked out from a campaign's trials."""

import numpy as np
import pandas as pd

from ..analysis.evidence import Evidence
from ..analysis.intervals import mean, proportion, share
from ..columns import Mask
from .restart import Restarter


def guard_figures(
    evidence: Evidence, restarter: Restarter, corrected: Mask, self_test_runs: int
) -> pd.DataFrame:
    """`caught` and `missed` are shares of the dangerous faults, with faults spread over the sites by size.

    `false_alarms` is the share of fault-free inferences that are run again, and `extra_compute` their
    cost, with that of the self-tests, as a share of the fault-free arithmetic.
    """
    alpha = evidence.alpha(None)
    samples = len(evidence.clean)
    cost = np.zeros(len(evidence.classes))
    for sink in restarter.sites:
        cost[sink] = restarter.share_repeated(sink)

    failures = evidence.changed(evidence.is_dangerous)
    missed = ~corrected[failures.row]
    # Two outcomes: 0 is caught, and 1 is missed.
    errors = evidence.tally(failures, missed.astype(np.int64), 2, evidence.setting.bit_shares)
    reruns = mean(cost[evidence.clean], np.zeros(samples, np.int64), 1, alpha)
    alarms = proportion([np.count_nonzero(cost[evidence.clean])], [samples], alpha)
    tables = [
        share(errors, errors.others(), alpha).frame(["caught", "missed"]),
        reruns.frame(["extra_compute"]) + self_test_runs / samples,
        alarms.frame(["false_alarms"]),
    ]
    return pd.concat(tables)
