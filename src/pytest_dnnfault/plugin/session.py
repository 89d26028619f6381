"""Sets the plugin up for a run."""

import os
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from .. import progress
from . import injection, markers, spelling
from .baseline import ENTRIES
from .options import OPTIONS, PluginOptions
from .recording import RecordKeeper
from .resources import RESOURCES, Resources
from .summary import Summary, mark_reports_unfinished

# A gate that fails in a thread which nobody asks for its result would otherwise be only a warning.
_GATE_FAILURES_IN_THREADS = "error:(?s).*GateFailure:pytest.PytestUnhandledThreadExceptionWarning"


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """The earliest hook: an unknown option or a broken conftest.py ends the run right after it."""
    mark_reports_unfinished(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    # With xdist, the controller alone sums up.
    sums_up = not hasattr(config, "workerinput")
    if sums_up:
        # The earliest hook is missed when it is a conftest.py that loads this plugin.
        mark_reports_unfinished(config, config.option)
    for name, marker in markers.MARKERS.items():
        config.addinivalue_line("markers", name + marker.help)
    config.addinivalue_line("filterwarnings", _GATE_FAILURES_IN_THREADS)

    options = PluginOptions.of(config)
    config.stash[OPTIONS] = options
    config.stash[RESOURCES] = Resources(config)
    if options.baseline:
        _load_baseline(config, options.baseline)

    for hooks in (markers, spelling, injection, RecordKeeper(config)):
        config.pluginmanager.register(hooks)
    if options.enabled:
        config.pluginmanager.register(config.stash[RESOURCES])
    if sums_up:
        config.pluginmanager.register(Summary(options))
    if options.enabled:
        # The bars of several workers would overwrite each other.
        _show_progress(config, bars=sums_up and sys.stderr.isatty())


def _load_baseline(config: pytest.Config, path: Path) -> None:
    from ..report.baseline_file import read_baseline

    try:
        config.stash[ENTRIES] = read_baseline(path)
    except (OSError, ValueError) as error:
        raise pytest.UsageError(str(error)) from error


def _show_progress(config: pytest.Config, *, bars: bool) -> None:
    """Point progress at a copy of standard error, which pytest does not capture."""
    cleanup = ExitStack()
    config.add_cleanup(cleanup.close)
    stream = sys.stderr
    # A stream that is no file stays uncaptured too, because capture only replaces sys.stderr.
    with suppress(OSError):
        stream = cleanup.enter_context(os.fdopen(os.dup(stream.fileno()), "w", errors="backslashreplace"))
    cleanup.enter_context(progress.shown_on(stream, bars=bars))
