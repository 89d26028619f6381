"""Runs a test's declared gates, and attaches what the test found to its report."""

import json
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pytest

from ..analysis.verdict import Verdict, collect_verdicts
from .baseline import check_baseline
from .markers import call_with
from .options import OPTIONS

if TYPE_CHECKING:
    from ..campaign.campaign import Campaign
    from ..repair.result import Repair

RECORD = "dnnfault_record"
_GATES = {"trustworthy": "assert_trustworthy", "no_sinks": "assert_no_sinks"}


@dataclass
class Activity:
    """What one test did with the plugin."""

    verdicts: list[Verdict] = field(default_factory=list)
    campaign: "Campaign | None" = None
    repair: "Repair | None" = None
    baseline: dict[str, Any] | None = None


_ACTIVITY = pytest.StashKey[Activity]()


def activity_of(item: pytest.Item) -> Activity:
    return item.stash.setdefault(_ACTIVITY, Activity())


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None]:
    __tracebackhide__ = True
    activity = activity_of(item)
    with collect_verdicts(activity.verdicts):
        for mark in item.iter_markers():
            if mark.name in _GATES:
                call_with(mark, getattr(activity.campaign, _GATES[mark.name]))
        yield
        if activity.campaign is not None and item.config.stash[OPTIONS].baseline:
            activity.baseline = check_baseline(item, activity.campaign)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: Any
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if call.when == "call" and _ACTIVITY in item.stash:
        activity = item.stash[_ACTIVITY]
        del item.stash[_ACTIVITY]
        if activity.verdicts or activity.campaign or activity.repair:
            _attach(item, report, activity)
    return report


def _attach(item: pytest.Item, report: pytest.TestReport, activity: Activity) -> None:
    from ..report.campaigns import describe_campaign
    from ..report.record import Record
    from ..report.repairs import describe_repair

    outcome = "xfailed" if report.skipped and hasattr(report, "wasxfail") else report.outcome
    detailed = any(path.suffix.lower() == ".html" for path in item.config.stash[OPTIONS].reports)
    campaign = None if activity.campaign is None else describe_campaign(activity.campaign, detailed)
    repair = None if activity.repair is None else describe_repair(activity.repair)
    record = Record(item.nodeid, outcome, activity.verdicts, campaign, repair, activity.baseline)
    for verdict in activity.verdicts:
        item.user_properties.append((f"dnnfault {verdict.gate}", record.status_of(verdict)))
        item.user_properties.append((f"dnnfault {verdict.gate} details", str(verdict)))
    # Only plain text is sure to cross from an xdist worker.
    setattr(report, RECORD, json.dumps(record.to_dict()))
