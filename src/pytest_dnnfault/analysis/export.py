"""The Bayesian network's tables, as a pgmpy model."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import require_extra
from .intervals import Floats
from .network import Part

_MOST_CELLS = 50_000_000


def to_pgmpy(parts: Sequence[Part], prior: Floats, fault_states: Sequence[str]) -> Any:
    require_extra("pgmpy", "pgmpy")
    first = parts[0].evidence
    detects = any(part.evidence.setting.nonfinite == "detected" for part in parts)
    # DETECTED is -1, so it indexes the last state.
    answers = [*first.classes.labels, *(["detected"] if detects else [])]
    shape = (len(answers), len(prior), len(fault_states))
    if np.prod(shape) > _MOST_CELLS:
        raise ValueError(f"The table of C would have {np.prod(shape):,} cells; the limit is {_MOST_CELLS:,}.")
    table = np.zeros(shape)
    table[first.clean, np.arange(len(prior)), 0] = 1
    offset = 1
    for part in parts:
        trials = part.evidence.trials
        np.add.at(table, (part.evidence.answers, trials.sample, trials.site + offset), trials.weight)
        offset += len(part.probabilities)
    if not table.sum(0).all():
        raise ValueError(f"Some samples met no fault at some site. Run with trials={len(prior)} or more.")
    table /= table.sum(0)
    faults = np.concatenate([part.probabilities for part in parts])

    from pgmpy.factors.discrete import TabularCPD
    from pgmpy.models import DiscreteBayesianNetwork

    states = {"I": list(range(len(prior))), "B": list(fault_states), "C": answers}
    model = DiscreteBayesianNetwork([("I", "C"), ("B", "C")])
    model.add_cpds(
        TabularCPD("I", shape[1], prior[:, None], state_names={"I": states["I"]}),
        TabularCPD(
            "B", shape[2], np.r_[max(1 - faults.sum(), 0), faults][:, None], state_names={"B": states["B"]}
        ),
        TabularCPD(
            "C", shape[0], table.reshape(shape[0], -1), ["I", "B"], list(shape[1:]), state_names=states
        ),
    )
    return model
