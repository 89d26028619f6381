"""Holds a test's campaigns and FITs against their baseline entries, or makes those entries."""

import shlex
from collections import Counter
from dataclasses import replace
from typing import Any

import pytest

from ..analysis.verdict import GateFailure, Verdict, enforce
from .activity import Activity, Use
from .options import OPTIONS

ENTRIES = pytest.StashKey[dict[str, Any]]()


def check_baseline(item: pytest.Item, activity: Activity) -> None:
    """Judge each of them, and then raise the first failure."""
    __tracebackhide__ = True
    results = _by_key(item.nodeid, activity.campaigns()) | _fits_by_key(item.nodeid, activity.safeties())
    failures = []
    for key, use in results.items():
        use.baseline_key = key
        use.description = None
        # Its verdicts get their entry's name before they join the test's.
        own = Activity()
        try:
            with own.recording(uses=False):
                _check_one(item, activity, key, use)
        except GateFailure as failure:
            failure.add_note(f"Baseline entry: {key}")
            failures.append(failure)
        for verdict in own.verdicts:
            notes = verdict.notes
            if len(results) > 1:
                notes = (*notes, f"Baseline entry: {key}")
            activity.verdicts.append(replace(verdict, notes=notes, facts=verdict.facts | {"entry": key}))
    if failures:
        raise failures[0]


def _by_key(test: str, campaigns: list[Use]) -> dict[str, Use]:
    """The first campaign goes by the test's name, and the others add what they strike.

    For example: "test_a.py::test_b (flip in weights at head.*)". Only campaigns that agree in all of
    that are numbered, so a new campaign in a test seldom renames another.
    """
    keyed = {test: campaigns[0]} if campaigns else {}
    seen: Counter[str] = Counter()
    for use in campaigns[1:]:
        evidence = use.result.evidence
        sites = ", ".join(evidence.provenance["selection"]["sites"])
        name = f"{evidence.setting.fault} in {evidence.setting.target} at {sites}"
        seen[name] += 1
        if seen[name] > 1:
            name += f" #{seen[name]}"
        keyed[f"{test} ({name})"] = use
    return keyed


def _fits_by_key(test: str, safeties: list[Use]) -> dict[str, Use]:
    """Such as "test_a.py::test_b (FIT)", and then "test_a.py::test_b (FIT #2)"."""
    return {
        f"{test} (FIT{f' #{number}' if number > 1 else ''})": use for number, use in enumerate(safeties, 1)
    }


def _check_one(item: pytest.Item, activity: Activity, key: str, use: Use) -> None:
    __tracebackhide__ = True
    options = item.config.stash[OPTIONS]
    entries = item.config.stash[ENTRIES]
    # A campaign that tests share remembers the gates of them all.
    result = use.result.only_gated(use.gated) if use in activity.campaigns() else use.result
    if options.update_baseline:
        activity.new_entries[key] = result.baseline(tolerance=options.tolerance)
    elif key in entries:
        use.gates.add("baseline")
        result.assert_baseline(entries[key], tolerance=options.tolerance)
    else:
        problem = f"The baseline has no entry for this campaign. Create it with: {_update_command(item)}"
        enforce(Verdict("baseline", checks=(), problems=(problem,)))


def _update_command(item: pytest.Item) -> str:
    baseline = item.config.stash[OPTIONS].baseline
    _, _, name = item.nodeid.partition("::")
    flags = ["--fault-campaign", f"--fault-baseline={baseline}", "--fault-baseline-update"]
    return shlex.join(["pytest", *flags, f"{item.path}::{name}"])
