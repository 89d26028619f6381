"""What one test found, in a form that crosses processes as JSON."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ..analysis.verdict import Verdict

Description = dict[str, Any]
"""A campaign's or a repair's results as plain data. Descriptions of the same one have the same "key"."""

# A coverage above this is printed as 100.0%.
WHOLE = 0.9995


@dataclass(frozen=True)
class Record:
    """`failed` covers every phase and subtest. `new_entries` are what the test adds to a baseline update."""

    test: str
    failed: bool
    verdicts: list[Verdict]
    campaigns: list[Description] = field(default_factory=list)
    safeties: list[Description] = field(default_factory=list)
    repairs: list[Description] = field(default_factory=list)
    new_entries: dict[str, Any] = field(default_factory=dict)

    @property
    def failed_at_a_gate(self) -> bool:
        """Whether one of the verdicts explains the test's failure."""
        return self.failed and not all(verdict.passed for verdict in self.verdicts)

    @property
    def compared_with_baseline(self) -> bool:
        """Whether one of the campaigns was held against the run's baseline."""
        return any(campaign.get("baseline_key") for campaign in self.campaigns)

    def status_of(self, verdict: Verdict) -> str:
        """A verdict's status, marked where the test expected the gate not to pass."""
        if verdict.passed or self.failed:
            return verdict.status
        return f"{verdict.status} as expected"

    def to_dict(self) -> dict[str, Any]:
        """The record as plain data."""
        return vars(self) | {"verdicts": [verdict.to_dict() for verdict in self.verdicts]}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Record":
        """The reverse of `to_dict`."""
        verdicts = [Verdict.from_dict(verdict) for verdict in fields["verdicts"]]
        return cls(**{**fields, "verdicts": verdicts})


def campaigns_of(records: Iterable[Record]) -> list[Description]:
    """Each campaign once, as far as any test read it, with the tests, gates, baseline keys and work of them all."""
    return _each_once((record.test, campaign) for record in records for campaign in record.campaigns)


def safeties_of(records: Iterable[Record]) -> list[Description]:
    """Each assessment once, likewise."""
    return _each_once((record.test, safety) for record in records for safety in record.safeties)


def _each_once(uses: Iterable[tuple[str, Description]]) -> list[Description]:
    by_key: dict[str, list[Description]] = defaultdict(list)
    for test, use in uses:
        by_key[use["key"]].append(use | {"test": test})
    return [_merged(own) for own in by_key.values()]


def _merged(uses: list[Description]) -> Description:
    merged = dict(max(uses, key=lambda use: use["trials"]))
    del merged["test"]
    merged.pop("baseline_key", None)
    merged["tests"] = list(dict.fromkeys(use["test"] for use in uses))
    merged["gates"] = sorted({gate for use in uses for gate in use["gates"]})
    merged["baseline_keys"] = [use["baseline_key"] for use in uses if use.get("baseline_key")]
    if "work" in merged:
        merged["work"] = {name: sum(use["work"][name] for use in uses) for name in merged["work"]}
    return merged


def repairs_of(records: Iterable[Record]) -> list[Description]:
    """Each repair once, with the tests, gates and compared risks of them all."""
    by_key: dict[str, Description] = {}
    for record in records:
        for repair in record.repairs:
            earlier = by_key.get(repair["key"], repair | {"tests": []})
            by_key[repair["key"]] = repair | {
                "tests": [*earlier["tests"], record.test],
                "gates": sorted({*earlier["gates"], *repair["gates"]}),
                "risks": earlier["risks"] | repair["risks"],
            }
    return list(by_key.values())
