"""The result of a gate: the one object behind the exit code, the terminal, JUnit and reports."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from ..events import Judged, announce

Status = Literal["passed", "failed", "undecided"]
Direction = Literal["at least", "at most"]

_CHECKS_SHOWN = 8
# A probability this near to 1 is shown by its distance from it.
_TOO_MANY_NINES = 1e-9
_LARGEST_WRITTEN_OUT = 1e9


@dataclass(frozen=True)
class Check:
    """One estimate held against its threshold.

    Args:
        name: What was measured, such as a class.
        estimate: The measured figure.
        lower: Its lower confidence bound.
        upper: Its upper confidence bound.
        direction: On which side of the threshold the figure must be.
        threshold: What the gate asked for.
        risk: The same check on one minus each figure. Where it is given it decides, since a probability
            near 1 cannot be told from 1 as a float.
    """

    name: str
    estimate: float
    lower: float
    upper: float
    direction: Direction
    threshold: float
    risk: "Check | None" = None

    @property
    def slack(self) -> float:
        """How far the confidence bound clears the threshold; negative when it does not."""
        if self.risk is not None:
            return self.risk.slack
        if self.direction == "at least":
            return self.lower - self.threshold
        return self.threshold - self.upper

    @property
    def status(self) -> Status:
        """Passed or failed when the whole interval is on one side of the threshold, else undecided."""
        if self.risk is not None:
            return self.risk.status
        if self.slack >= 0 and not math.isnan(self.estimate):
            return "passed"
        if self.lower <= self.threshold <= self.upper:
            return "undecided"
        return "failed"

    @property
    def growth_needed(self) -> float:
        """How many times the evidence would decide this check, if the estimate held."""
        if self.risk is not None:
            return self.risk.growth_needed
        gap = abs(self.estimate - self.threshold)
        if gap == 0:
            return math.inf
        bound = self.lower if self.estimate > self.threshold else self.upper
        growth = abs(bound - self.estimate) / gap
        # With no event seen, a bound shrinks with 1/n, and not with its square root.
        if self.estimate in (0, 1):
            return growth
        return growth * growth

    def __str__(self) -> str:
        figures = [_figure(value) for value in (self.estimate, self.lower, self.upper)]
        if self.risk is not None and 0 < self.risk.upper < _TOO_MANY_NINES:
            figures = [f"1 - {value:.3g}" for value in (self.risk.estimate, self.risk.upper, self.risk.lower)]
        estimate, lower, upper = figures
        return f"{self.name}: {estimate} [{lower}, {upper}], needs {self.direction} {_figure(self.threshold)}"

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Check":
        """The inverse of `dataclasses.asdict`."""
        risk = fields.get("risk")
        return cls(**{**fields, "risk": risk and cls.from_dict(risk)})


def three_digits(value: float) -> str:
    """Such as "0.0123", "7,910" or "1.2e-08"."""
    if 1000 <= value < _LARGEST_WRITTEN_OUT:
        return f"{float(f'{value:.3g}'):,.0f}"
    return f"{value:.3g}"


def _figure(value: float) -> str:
    """Three significant digits, of its distance from 1 for a probability near that."""
    if 0.5 < value < 1:
        return f"{value:.{3 + int(-math.log10(1 - value))}g}"
    return three_digits(value)


@dataclass(frozen=True)
class Verdict:
    """What a gate found. A gate returns it when it passes, and otherwise raises a `GateFailure` that holds it.

    Args:
        gate: The gate's name, such as "trustworthy".
        checks: Each figure that was held against a threshold.
        problems: Reasons that fail the gate whatever its checks say.
        notes: Explanations for people.
        facts: Plain data for programs.
        unfinished: The run's time was spent before the gate had its trials, so it is undecided at best.
    """

    gate: str
    checks: tuple[Check, ...]
    problems: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    facts: dict[str, Any] = field(default_factory=dict)
    unfinished: bool = False

    @property
    def status(self) -> Status:
        """The worst status of the checks. A gate that finished without checks has failed."""
        found = {check.status for check in self.checks}
        if self.unfinished:
            found.add("undecided")
        if self.problems or not found or "failed" in found:
            return "failed"
        return "undecided" if "undecided" in found else "passed"

    @property
    def passed(self) -> bool:
        """Whether every check passed, and there is no problem."""
        return self.status == "passed"

    def worst_first(self) -> list[Check]:
        """The checks, from the one that misses by most to the one that clears by most."""
        order = {"failed": 0, "undecided": 1, "passed": 2}
        return sorted(self.checks, key=lambda check: (order[check.status], check.slack))

    def telling(self) -> list[Check]:
        """The checks that give the status, worst first: the failed ones, the undecided ones, or the closest."""
        ranked = self.worst_first()
        if ranked and ranked[0].status == "passed":
            return ranked[:1]
        return [check for check in ranked if check.status == ranked[0].status]

    def __str__(self) -> str:
        shown = self.telling()[:_CHECKS_SHOWN]
        lines = [f"{check} ({check.status})" for check in shown]
        others = sum(check.status != "passed" for check in self.checks) - len(shown)
        if others > 0:
            lines.append(f"and {others} more that did not pass")
        elif self.passed and len(self.checks) > 1:
            lines[0] += f", the closest of {len(self.checks)}"
        return "\n  ".join([f"{self.gate}: {self.status.upper()}", *self.problems, *lines, *self.notes])

    def to_dict(self) -> dict[str, Any]:
        """The verdict as plain data."""
        return asdict(self)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Verdict":
        """The inverse of `to_dict`.

        Args:
            fields: What `to_dict` gave, also after a trip through JSON.
        """
        return cls(
            gate=fields["gate"],
            checks=tuple(Check.from_dict(check) for check in fields["checks"]),
            problems=tuple(fields["problems"]),
            notes=tuple(fields["notes"]),
            facts=fields["facts"],
            unfinished=fields.get("unfinished", False),
        )


class GateFailure(AssertionError):
    """A gate failed or stayed undecided.

    Args:
        verdict: What the gate found. It is kept as the attribute `verdict`.
    """

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict)
        self.verdict = verdict


def enforce(verdict: Verdict) -> Verdict:
    """Announce a verdict, and raise unless it passed."""
    __tracebackhide__ = True
    announce(Judged(verdict))
    if not verdict.passed:
        raise GateFailure(verdict)
    return verdict
