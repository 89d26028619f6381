"""Judges a gate on the growing trials of one campaign, or of several on one subject.

Each campaign's bounds hold at all of its stages at once. So they may grow in any order, and the one that leaves
the most doubt goes next.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from ..analysis.evidence import Evidence
from ..analysis.explanation import Judgement, explained
from ..analysis.meaning import why_meaningless
from ..analysis.verdict import Verdict, enforce
from ..columns import Floats
from ..deadline import OutOfTime
from ..progress import Progress, progress
from .stages import Reading

_BEYOND_BUDGET = "It stopped early, because the rest of its budget of trials would not decide it."

# Gives the judgement on each campaign's evidence, with a chance of error.
JointGate = Callable[[Sequence[Evidence], float], Judgement]


def run_gate(readings: Sequence[Reading], judge: JointGate, confidence: float | None, name: str) -> Verdict:
    """Enforce a gate on the shortest runs of stages that decide it, or show that none will."""
    __tracebackhide__ = True
    with ExitStack() as stack:
        for reading in readings:
            stack.enter_context(reading.stages.while_gating())
            reading.stages.check_unchanged()
        with progress(f"Gate {name!r}", 0, "trials") as shown, undecided_when_out_of_time(name):
            verdict = _verdict(readings, judge, confidence, shown)
    return enforce(verdict)


def _verdict(
    readings: Sequence[Reading], judge: JointGate, confidence: float | None, shown: Progress
) -> Verdict:
    judgement = None
    try:
        while True:
            evidences = [reading.read(shown) for reading in readings]
            alpha = min(evidence.alpha(confidence) for evidence in evidences)
            # Judging comes first, so that a mistake in the gate's arguments is reported as one.
            judgement = judge(evidences, alpha)
            if problem := next(filter(None, map(why_meaningless, evidences)), None):
                judgement = Judgement(Verdict(judgement.verdict.gate, (), (problem,)))
            can_grow = np.array([not reading.is_at_end for reading in readings])
            if judgement.verdict.status != "undecided" or judgement.needs_samples or not can_grow.any():
                break
            doubts = np.array(judgement.doubts() if len(readings) > 1 else [1.0])
            outlook = judgement.outlook_at(alpha / max(evidence.looks for evidence in evidences))
            if outlook.is_hopeless(judgement.verdict, _growth_left(readings, doubts)):
                judgement = judgement.stopped(_BEYOND_BUDGET)
                break
            chosen = readings[int(np.where(can_grow, doubts, -1).argmax())]
            chosen.stages.expect_growth(chosen.depth, judgement.growth_needed(alpha), shown)
            chosen.depth += 1
    except OutOfTime as spent:
        if judgement is None or any(reading.is_stale for reading in readings):
            raise
        judgement = judgement.stopped(str(spent), unfinished=True)
    runners = [reading.stages.runner for reading in readings]
    return explained(
        judgement, evidences, alpha, [runner.descriptions if runner else None for runner in runners]
    )


def _growth_left(readings: Sequence[Reading], doubts: Floats) -> float:
    """The growth of all campaigns alike that would narrow the doubt as far as their own budgets can."""
    growths = np.array([reading.stages.growth_left(reading.depth) for reading in readings])
    left = (doubts / np.sqrt(growths)).sum()
    return float((doubts.sum() / left) ** 2) if left else np.inf


@contextmanager
def undecided_when_out_of_time(gate: str) -> Iterator[None]:
    """For what has nothing to judge without the trials."""
    __tracebackhide__ = True
    try:
        yield
    except OutOfTime as spent:
        unfinished = Verdict(gate, (), notes=(str(spent),), unfinished=True)
    else:
        return
    enforce(unfinished)
