"""Sums a run up: in the terminal, in reports, and in the baseline."""

import json
from argparse import Namespace
from pathlib import Path

import pytest

from ..report.record import Record
from ..report.terminal import NO_GATE, summary_lines
from .markers import SKIP_REASON
from .options import PluginOptions, baseline_path, report_path_problem, report_paths
from .recording import RECORD

_UNFINISHED = "The pytest run did not complete."
_OUT_OF_TIME = "The time budget (--fault-budget) was spent before every gate was decided."
_WITHOUT_FAILURES = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
# With any of these options, pytest runs no test and must leave all files as they are.
_ONLY_LOOKING = (
    "cacheshow",
    "collectonly",
    "help",
    "markers",
    "setuponly",
    "setupplan",
    "show_fixtures_per_test",
    "showfixtures",
    "version",
)


def mark_reports_unfinished(config: pytest.Config, given: Namespace) -> None:
    """Replace the last run's reports by failed ones, which stay if this run never gets to write its own."""
    paths = report_paths(config, given)
    if not paths or _only_looking(given):
        return
    from ..report.formats import write_report

    baseline = baseline_path(config, given)
    for path in paths:
        if report_path_problem(path, baseline) is None:
            try:
                write_report(path, records=[], errors=[_UNFINISHED], project=config.rootpath)
            except OSError as error:
                raise pytest.UsageError(f"The fault report {path} cannot be written: {error}") from error


def _only_looking(given: Namespace) -> bool:
    return any(getattr(given, name, False) for name in _ONLY_LOOKING)


class Summary:
    """Gathers the tests' records. Of a test that is rerun, only the last run counts."""

    def __init__(self, options: PluginOptions) -> None:
        self._options = options
        self._records: list[Record] = []
        self._failed_tests: set[str] = set()
        self._awaiting_rerun: set[str] = set()
        self._collection_errors: set[str] = set()
        self._skipped = 0
        self._written: list[Path] = []
        self._omissions: list[str] = []
        self._judged_no_gate = False
        self._out_of_time = False

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            # The report points at the error but does not quote it, since it can hold any of the user's data.
            self._collection_errors.add(f"Collecting {report.nodeid or 'the tests'} failed.")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        test = report.nodeid
        # pytest-rerunfailures adds this outcome. Only the teardown of that run can still follow.
        if str(report.outcome) == "rerun":
            self._awaiting_rerun.add(test)
            self._failed_tests.discard(test)
        elif report.when == "setup":
            self._awaiting_rerun.discard(test)
        if report.failed:
            self._failed_tests.add(test)
        if report.skipped and SKIP_REASON in str(report.longrepr):
            self._skipped += 1
        if hasattr(report, RECORD) and test not in self._awaiting_rerun:
            self._records.append(Record.from_dict(json.loads(getattr(report, RECORD))))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        # xdist's workers finish in any order.
        self._records.sort(key=lambda record: record.test)
        if not self._options.enabled or _only_looking(session.config.option):
            return
        self._judged_no_gate = not any(record.verdicts for record in self._records)
        self._out_of_time = any(verdict.unfinished for record in self._records for verdict in record.verdicts)
        # An xfail mark excuses a gate that fails, but not one that had no time.
        if self._out_of_time and session.exitstatus in _WITHOUT_FAILURES:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if session.exitstatus in _WITHOUT_FAILURES:
            self._omissions = self._find_omissions()
            if self._omissions:
                session.exitstatus = pytest.ExitCode.USAGE_ERROR
        self._update_baseline()
        self._write_reports(session.exitstatus, session.config.rootpath)

    def _find_omissions(self) -> list[str]:
        """What the options asked for, and no test did."""
        options = self._options
        omissions = []
        if not self._records:
            omissions.append(
                "--fault-campaign ran no campaign or repair. No selected test makes one, or uses the "
                "fault_campaign or federated_repair fixture or one of their markers."
            )
        if options.update_baseline:
            if not any(record.new_entries for record in self._records):
                omissions.append(
                    f"Nothing was written to the baseline {options.baseline}: no test passed with a campaign."
                )
        elif options.baseline and not any(record.compared_with_baseline for record in self._records):
            omissions.append(
                f"Nothing was compared with the baseline {options.baseline}: no test passed with a campaign."
            )
        return omissions

    def _update_baseline(self) -> None:
        entries = {key: entry for record in self._records for key, entry in record.new_entries.items()}
        if self._options.baseline and entries:
            from ..report.baseline_file import update_baseline

            update_baseline(self._options.baseline, entries)
            self._written.append(self._options.baseline)

    def _write_reports(self, exit_status: int, project: Path) -> None:
        if not self._options.reports:
            return
        from ..report.formats import write_report

        errors = self._errors(exit_status)
        for path in self._options.reports:
            write_report(path, self._records, errors, project)
            self._written.append(path)

    def _errors(self, exit_status: int) -> list[str]:
        """The run's failures that have no verdict. With them, no report passes when pytest does not."""
        failed_at_a_gate = {record.test for record in self._records if record.failed_at_a_gate}
        errors = [*self._omissions, *sorted(self._collection_errors)]
        if self._out_of_time:
            errors.append(_OUT_OF_TIME)
        errors += [f"{test} failed outside a gate." for test in sorted(self._failed_tests - failed_at_a_gate)]
        if exit_status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) and not self._omissions:
            errors.append(_UNFINISHED)
        if exit_status != pytest.ExitCode.OK and not errors and not failed_at_a_gate:
            errors.append("The pytest run failed outside its tests.")
        return errors

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._records:
            terminalreporter.section("fault gates")
            for line, markup in summary_lines(self._records):
                terminalreporter.line(line, **markup)
        if self._judged_no_gate:
            terminalreporter.line(NO_GATE, yellow=True)
        if self._out_of_time:
            terminalreporter.line(_OUT_OF_TIME, red=True)
        if self._skipped:
            terminalreporter.line(f"{self._skipped} skipped: {SKIP_REASON}.", yellow=True)
        for path in self._written:
            terminalreporter.line(f"Wrote {path}")
        for omission in self._omissions:
            terminalreporter.line(f"ERROR: {omission}", red=True)
