"""Sets the plugin up, and sums up a run."""

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from .. import progress
from ..report.baseline_file import read_baseline, update_baseline
from .baseline import ENTRIES
from .markers import MARKERS, SKIP_REASON
from .options import OPTIONS, Options
from .recording import RECORD
from .resources import RESOURCES, Resources

if TYPE_CHECKING:
    from ..report.record import Record


def pytest_configure(config: pytest.Config) -> None:
    for name, (_, text) in MARKERS.items():
        config.addinivalue_line("markers", name + text)
    config.stash[OPTIONS] = options = Options.of(config)
    config.stash[RESOURCES] = Resources(config)
    if options.enabled:
        config.pluginmanager.register(config.stash[RESOURCES])
    if options.baseline:
        try:
            config.stash[ENTRIES] = read_baseline(options.baseline)
        except (OSError, ValueError) as error:
            raise pytest.UsageError(str(error)) from error
    # With xdist, the controller alone sums up.
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Summary(options))
        if options.enabled and sys.stderr.isatty():
            terminal = os.fdopen(os.dup(sys.stderr.fileno()), "w")
            config.add_cleanup(terminal.close)
            token = progress.stream.set(terminal)
            config.add_cleanup(lambda: progress.stream.reset(token))


class Summary:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._records: list[Record] = []
        self._skipped = 0
        self._errors: list[str] = []
        self._other_failures: list[str] = []
        self._written: list[Path] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if text := getattr(report, RECORD, None):
            from ..report.record import Record

            self._records.append(Record.from_dict(json.loads(text)))
        if report.failed and not (text and any(not verdict.passed for verdict in self._records[-1].verdicts)):
            self._other_failures.append(f"{report.nodeid} failed outside a gate.")
        self._skipped += report.skipped and SKIP_REASON in str(report.longrepr)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._records.sort(key=lambda record: record.test)
        only_looking = any(session.config.getoption(name, False) for name in ("collectonly", "setuponly"))
        quiet = session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        if self._options.enabled and quiet and not self._records and not only_looking:
            self._errors.append(
                "--fault-campaign ran no campaign or repair. No selected test uses the fault_campaign or "
                "federated_repair fixture, or one of their markers."
            )
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        if not only_looking:
            self._write_files(session.exitstatus)

    def _write_files(self, status: int) -> None:
        options = self._options
        if options.baseline and (
            entries := {each.test: each.baseline for each in self._records if each.baseline}
        ):
            update_baseline(options.baseline, entries)
            self._written.append(options.baseline)
        errors = [*self._errors, *sorted(self._other_failures)]
        if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) and not errors:
            errors.append("The pytest run did not complete.")
        for path in options.reports:
            from ..report.formats import write_report

            write_report(path, self._records, errors)
            self._written.append(path)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._records:
            from ..report.terminal import summary_lines

            terminalreporter.section("fault gates")
            for line, markup in summary_lines(self._records):
                terminalreporter.line(line, **markup)
        if self._skipped:
            terminalreporter.line(f"{self._skipped} skipped: {SKIP_REASON}.", yellow=True)
        for path in self._written:
            terminalreporter.line(f"Wrote {path}")
        for error in self._errors:
            terminalreporter.line(f"ERROR: {error}", red=True)
