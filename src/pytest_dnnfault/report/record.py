"""What one test found, in a form that crosses processes as JSON."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..analysis.verdict import Verdict

Description = dict[str, Any]


@dataclass(frozen=True)
class Record:
    test: str
    outcome: str
    verdicts: list[Verdict]
    campaign: Description | None
    repair: Description | None
    baseline: Description | None

    def status_of(self, verdict: Verdict) -> str:
        """A verdict's status, marked where the test expected the gate not to pass."""
        return (
            verdict.status if verdict.passed or self.outcome == "failed" else f"{verdict.status} as expected"
        )

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "verdicts": [verdict.to_dict() for verdict in self.verdicts]}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Record":
        return cls(**{**fields, "verdicts": [Verdict.from_dict(verdict) for verdict in fields["verdicts"]]})


def campaigns_of(records: Iterable[Record]) -> list[Description]:
    """Each campaign once, as far as any test read it, with its tests and the work of them all."""
    found: dict[str, list[tuple[str, Description]]] = {}
    for record in records:
        if record.campaign is not None:
            found.setdefault(record.campaign["key"], []).append((record.test, record.campaign))
    return [
        {
            **max((campaign for _, campaign in uses), key=lambda campaign: campaign["trials"]),
            "tests": [test for test, _ in uses],
            "work": {
                name: sum(campaign["work"][name] for _, campaign in uses) for name in ("trials", "seconds")
            },
        }
        for uses in found.values()
    ]


def repairs_of(records: Iterable[Record]) -> list[Description]:
    """Each repair once."""
    return list({record.repair["key"]: record.repair for record in records if record.repair}.values())
