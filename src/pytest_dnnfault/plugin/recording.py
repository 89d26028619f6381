"""Follows each test from setup to teardown, and attaches what it found to its last report."""

import json
from collections.abc import Generator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import pytest

from ..analysis.verdict import GateFailure
from ..report.record import Description, Record
from .activity import ACTIVITY, Activity, Use
from .baseline import check_baseline
from .injection import INJECTION, without_faults
from .markers import judge_declared_gates
from .options import OPTIONS

RECORD = "dnnfault_record"
"""The attribute of a teardown report that holds the test's Record, as JSON."""


@dataclass(frozen=True)
class _GatingFixture:
    """A fixture that outlives a test, and judged gates in its setup."""

    name: str
    value: object
    activity: Activity


class RecordKeeper:
    """Each run of a test starts a new Activity, so a rerun keeps nothing of the run before."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._options = config.stash[OPTIONS]
        self._gating_fixtures: dict[object, _GatingFixture] = {}
        self._work_reported: WeakKeyDictionary[object, Description] = WeakKeyDictionary()

    @property
    def _activity(self) -> Activity:
        return self._config.stash.setdefault(ACTIVITY, Activity())

    def _recording(self, activity: Activity) -> AbstractContextManager[None]:
        # Without --fault-campaign there is no report or baseline for a test's own campaigns to enter.
        return activity.recording(uses=self._options.enabled)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        activity = Activity()
        self._config.stash[ACTIVITY] = activity
        with self._recording(activity):
            yield
        if isinstance(item, pytest.Function):
            self._include_gating_fixtures(item, activity)

    def _include_gating_fixtures(self, test: pytest.Function, activity: Activity) -> None:
        """Count what the test's wider fixtures gated on as used by the test."""
        for name, value in test.funcargs.items():
            for fixture in self._gating_fixtures.values():
                if fixture.name == name and fixture.value is value:
                    activity.include(fixture.activity)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: "pytest.FixtureDef[Any]") -> Generator[None, object, object]:
        """Which test sets a wider fixture up is chance, and must not decide that test's baseline entries.

        So a campaign counts for every test of a fixture that gates on it, and otherwise for none.
        """
        __tracebackhide__ = True
        if fixturedef.scope == "function":
            return (yield)
        own = Activity()
        try:
            with self._recording(own):
                value = yield
        except GateFailure:
            # No baseline follows, but the reports should show the campaign that failed.
            self._activity.include(own)
            raise
        finally:
            self._activity.verdicts += own.verdicts
        if own.verdicts:
            self._gating_fixtures[fixturedef] = _GatingFixture(fixturedef.argname, value, own)
        return value

    def pytest_fixture_post_finalizer(self, fixturedef: "pytest.FixtureDef[Any]") -> None:
        self._gating_fixtures.pop(fixturedef, None)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        try:
            with self._recording(self._activity):
                if isinstance(item, pytest.Function):
                    judge_declared_gates(item)
                yield
                # A failed subtest raises nothing here.
                if not self._activity.failed:
                    self._judge_finished_test(item)
        finally:
            # Now, because the teardown may change the model.
            self._describe_uses()

    def _judge_finished_test(self, item: pytest.Item) -> None:
        __tracebackhide__ = True
        with without_faults(self._config):
            self._check_time_sufficed()
            if INJECTION in self._config.stash:
                self._config.stash[INJECTION].check_landed()
            if self._options.baseline and self._activity.uses:
                check_baseline(item, self._activity)

    def _check_time_sufficed(self) -> None:
        """A test that expects a gate to fail, or that reads no result, must not pass for lack of time."""
        __tracebackhide__ = True
        for verdict in self._activity.verdicts:
            if verdict.unfinished:
                raise GateFailure(verdict)
        if self._activity.uses:
            for use in self._activity.campaigns():
                use.result.require_estimates()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self) -> Generator[None]:
        __tracebackhide__ = True
        try:
            with self._recording(self._activity):
                yield
        finally:
            self._describe_uses()

    def _describe_uses(self) -> None:
        """Bring the descriptions of the test's campaigns and repairs up to date."""
        if all(use.description is not None for use in self._activity.uses.values()):
            return
        from ..report.campaigns import describe_campaign
        from ..report.repairs import describe_repair
        from ..report.safety import describe_safety

        plots = any(path.suffix.lower() == ".html" for path in self._options.reports)
        with without_faults(self._config):
            for use in self._activity.campaigns():
                if use.description is None and use.result.results.stages:
                    use.description = describe_campaign(
                        use.result, details=plots, samples=self._options.report_samples
                    )
        for use in self._activity.safeties():
            use.description = describe_safety(use.result)
        for use in self._activity.repairs():
            use.description = describe_repair(use.result)

    # Outermost, to see the outcome as other plugins leave it.
    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """This is called for each phase, and also for each subtest."""
        report = yield
        activity = self._activity
        activity.failed |= report.failed
        if report.when != "teardown":
            return report
        del self._config.stash[ACTIVITY]
        if activity.verdicts or activity.uses:
            record = self._record(item.nodeid, activity)
            for verdict in record.verdicts:
                report.user_properties.append((f"dnnfault {verdict.gate}", record.status_of(verdict)))
                report.user_properties.append((f"dnnfault {verdict.gate} details", str(verdict)))
            # Only plain text is sure to cross from an xdist worker.
            setattr(report, RECORD, json.dumps(record.to_dict()))
        return report

    def _record(self, test: str, activity: Activity) -> Record:
        record = Record(test, failed=activity.failed, verdicts=activity.verdicts)
        if not activity.uses:
            return record
        for use in activity.campaigns():
            if use.description is not None:
                work = self._new_work(use.result, use.description["work"])
                record.campaigns.append(_as_used(use) | {"work": work})
        record.safeties.extend(_as_used(use) for use in activity.safeties() if use.description is not None)
        record.repairs.extend(
            use.description | {"gates": sorted(use.gates)} for use in activity.repairs() if use.description
        )
        if not activity.failed:
            record.new_entries.update(activity.new_entries)
        return record

    def _new_work(self, campaign: object, total: Description) -> Description:
        """The work on a campaign that no earlier test has reported, since the summary adds it up."""
        reported = self._work_reported.get(campaign, {})
        self._work_reported[campaign] = total
        return {name: amount - reported.get(name, 0) for name, amount in total.items()}


def _as_used(use: Use) -> Description:
    return {**(use.description or {}), "gates": sorted(use.gates), "baseline_key": use.baseline_key}
