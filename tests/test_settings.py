"""Settings files, and near misses of markers and keys."""

import pytest
from projects import Project

from pytest_dnnfault.plugin.options import OPTIONS

NEEDS_9 = pytest.mark.skipif(pytest.version_tuple < (9,), reason="native TOML came with pytest 9")
TYPED = """
fault_seed = 3
fault_trials = 2_000
fault_baseline = "base.json"
fault_baseline_tolerance = 0.3
fault_report = ["a.html", "b.md"]
fault_report_samples = true
"""
UNTYPED = TYPED.translate(str.maketrans("", "", '"[],'))
FILES = [
    ("pytest.ini", f"[pytest]{UNTYPED}"),
    ("setup.cfg", f"[tool:pytest]{UNTYPED}"),
    ("pyproject.toml", f"[tool.pytest.ini_options]{TYPED}"),
    pytest.param("pyproject.toml", f"[tool.pytest]{TYPED}", marks=NEEDS_9),
    pytest.param("pytest.toml", f"[pytest]{TYPED}", marks=NEEDS_9),
]
FILE_IDS = ["ini", "cfg", "ini_options", "native", "pytest.toml"]


@pytest.mark.parametrize(("name", "text"), FILES, ids=FILE_IDS)
def test_every_kind_of_settings_file_gives_the_same_options(pytester, name, text):
    (pytester.path / name).write_text(text)
    options = pytester.parseconfigure("--fault-campaign").stash[OPTIONS]
    assert (options.seed, options.trials, options.tolerance, options.report_samples) == (3, 2000, 0.3, True)
    assert options.baseline == pytester.path / "base.json"
    assert options.reports == [pytester.path / "a.html", pytester.path / "b.md"]
    assert pytester.parseconfigure("--fault-seed=0").stash[OPTIONS].seed == 0


@pytest.mark.parametrize(
    "setting",
    [
        "fault_seed=-1",
        "fault_seed=1.5",
        "fault_trials=0",
        "fault_baseline_tolerance=0,3",
        "fault_baseline_tolerance=nan",
        "fault_report_samples=maybe",
        "fault_cache_megabytes=-1",
        "fault_cache_megabytes=inf",
    ],
)
def test_a_bad_value_is_refused_by_name(pytester, setting):
    with pytest.raises(pytest.UsageError, match=setting.partition("=")[0]):
        pytester.parseconfigure("-o", setting)


@pytest.mark.parametrize(("name", "text"), FILES, ids=FILE_IDS)
def test_a_misspelt_key_is_an_error_even_where_warnings_are_off(pytester, name, text):
    project = Project(pytester, "def test_it(): ...")
    (pytester.path / name).write_text(text.replace("fault_baseline =", "falt_baseline ="))
    result = project.plain("-p", "no:warnings", "-o", "fault-seed=1")
    assert result.ret == pytest.ExitCode.INTERRUPTED
    result.stdout.fnmatch_lines(
        ["*'falt_baseline'. Did you mean 'fault_baseline'?*", "*'fault-seed'. Did you mean 'fault_seed'?*"]
    )


def test_a_misspelt_marker_is_an_error_wherever_it_stands(pytester):
    project = Project(
        pytester,
        """
        import unittest
        pytestmark = pytest.mark.fault_campain(seed=1)

        @pytest.mark.trustworty(0.999, p=0.5)
        def test_function(): ...

        @pytest.mark.parametrize("n", [pytest.param(0, marks=pytest.mark.BitFlip("1", 0, 0))])
        def test_parameter(n): ...

        class TestCase(unittest.TestCase):
            @pytest.mark.assert_no_sinks
            def test_method(self): ...
        """,
    )
    result = project.run("-m", "trustworthy")
    assert (result.ret, project.read()["status"]) == (pytest.ExitCode.INTERRUPTED, "failed")
    meant = ["fault_campaign", "trustworthy", "bit_flip", "no_sinks"]
    result.stdout.fnmatch_lines_random([f"Unknown marker * Did you mean '{name}'?*" for name in meant])


def test_other_markers_and_keys_are_left_alone(pytester):
    project = Project(
        pytester,
        """
        @pytest.mark.bit_flips
        @pytest.mark.no_links
        @pytest.mark.flip
        @pytest.mark.slow
        def test_it(): ...
        """,
    )
    pytester.makeini(
        """
        [pytest]
        markers = bit_flips(n): registered by the user
        fault_seeds = registered by a plugin that loads late
        fault_reports = not a number
        timeout = unknown, but nothing like ours
        [another tool]
        fault_basline = not pytest's
        """
    )
    pytester.makepyfile(
        **{
            "deep/conftest": """
            def pytest_addoption(parser):
                parser.addini("fault_seeds", "")
                parser.addini("fault_reports", "", "int")
            def pytest_configure(config):
                config.addinivalue_line("markers", "no_links: registered by a plugin")
            """
        }
    )
    result = project.plain()
    result.assert_outcomes(passed=1)
    assert result.ret == pytest.ExitCode.OK
