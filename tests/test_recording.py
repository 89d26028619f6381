"""Every verdict and campaign of a run reaches its reports and its baseline, once, and nothing else does."""

import base64
import io
import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from projects import Project

HAS_SUBTESTS = pytest.version_tuple >= (9,)
BASELINE = "--fault-baseline=baseline.json"
UPDATE = [BASELINE, "--fault-baseline-update"]
SUFFIXES = ("json", "md", "html")
REPORTS = [f"--fault-report=report.{suffix}" for suffix in SUFFIXES]
PASSING = "def test_it(fault_campaign): fault_campaign.assert_failure_rate(0.9)"

GATES_EVERYWHERE = """
import threading, unittest
from concurrent.futures import ThreadPoolExecutor

@pytest.fixture
def gated(fault_campaign):
    fault_campaign.assert_accuracy(0.5)
    yield
    fault_campaign.assert_failure_rate(1e-6)

def test_teardown(gated): ...

@pytest.fixture(scope="module")
def refused():
    run_campaign(new_subject(), seed=9).assert_failure_rate(1e-6)

def test_setup(refused): ...

def test_pool(fault_campaign):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(fault_campaign.assert_accuracy, 0.5).result()

def test_thread(fault_campaign):
    thread = threading.Thread(target=fault_campaign.assert_failure_rate, args=[1e-6])
    thread.start()
    thread.join()

runs = []

@pytest.mark.flaky(reruns=2)
def test_rerun(fault_campaign):
    runs.append(1)
    fault_campaign.assert_accuracy(0.5)
    fault_campaign.assert_failure_rate(0.9 if len(runs) > 1 else 1e-6)

@pytest.mark.flaky(reruns=1)
def test_rerun_in_vain(fault_campaign):
    fault_campaign.assert_failure_rate(1e-6)
"""
EVERYWHERE = [
    ("test_pool", "accuracy", "passed"),
    ("test_rerun", "accuracy", "passed"),
    ("test_rerun", "failure rate", "passed"),
    ("test_rerun_in_vain", "failure rate", "failed"),
    ("test_setup", "failure rate", "failed"),
    ("test_teardown", "accuracy", "passed"),
    ("test_teardown", "failure rate", "failed"),
    ("test_thread", "failure rate", "failed"),
]
GATES_IN_SUBTESTS = """
def test_subtests(fault_campaign, subtests):
    for maximum in (1e-6, 0.9):
        with subtests.test(maximum=maximum):
            fault_campaign.assert_failure_rate(maximum)
    fault_campaign.assert_accuracy(0.5)

def test_passing_subtests(fault_campaign, subtests):
    with subtests.test():
        fault_campaign.assert_failure_rate(0.9)
    fault_campaign.assert_accuracy(0.5)

class TestCase(unittest.TestCase):
    def test_it(self):
        campaign = run_campaign(new_subject())
        for maximum in (1e-6, 0.9):
            with self.subTest(maximum=maximum):
                campaign.assert_failure_rate(maximum)
"""
IN_SUBTESTS = [
    ("TestCase::test_it", "failure rate", "failed"),
    ("TestCase::test_it", "failure rate", "passed"),
    ("test_passing_subtests", "accuracy", "passed"),
    ("test_passing_subtests", "failure rate", "passed"),
    ("test_subtests", "accuracy", "passed"),
    ("test_subtests", "failure rate", "failed"),
    ("test_subtests", "failure rate", "passed"),
]


def keys(project):
    return [key.partition("::")[2] for key in project.read("baseline.json")["tests"]]


@pytest.mark.parametrize("workers", [[], ["-n", "1"]], ids=["serial", "xdist"])
def test_gates_in_fixtures_threads_reruns_and_subtests_count_once(pytester, workers):
    project = Project(pytester, GATES_EVERYWHERE + GATES_IN_SUBTESTS * HAS_SUBTESTS)
    project.run(*UPDATE, "--junitxml=junit.xml", *workers)
    gates = [gate for gate in project.gates() if gate[1] != "baseline precision"]
    assert gates == sorted(EVERYWHERE + IN_SUBTESTS * HAS_SUBTESTS)
    assert project.read()["errors"] == []
    assert sorted(campaign["seed"] for campaign in project.read()["campaigns"]) == [0, 9]
    assert keys(project) == ["test_passing_subtests"] * HAS_SUBTESTS + ["test_pool", "test_rerun"]

    cases = ElementTree.parse(project.path / "junit.xml").findall(".//testcase[@name='test_rerun']")
    assert [each.get("value") for each in cases[-1].findall(".//*[@name='dnnfault failure rate']")] == [
        "passed"
    ]


def test_a_run_whose_rerun_passes_has_passed(pytester):
    project = Project(pytester, GATES_EVERYWHERE)
    assert project.run("test_model.py::test_rerun").ret == pytest.ExitCode.OK
    assert project.read()["status"] == "passed"


def test_a_tests_own_campaigns_have_entries_that_no_other_test_changes(pytester):
    tests = """
        @pytest.fixture(scope="module")
        def shared():
            return run_campaign(new_subject(), seed=1)

        @pytest.fixture(scope="module")
        def gated():
            run_campaign(new_subject(), seed=2).assert_trustworthy(0.5, p=0.03)

        @pytest.fixture
        def early():
            return run_campaign(new_subject(), target="weights")

        def test_a_sets_fixtures_up(shared, gated): ...
        def test_b(shared): shared.assert_trustworthy(0.5, p=0.01)
        def test_c(shared): shared.assert_trustworthy(0.5, p=0.02)
        def test_d(gated): ...

        def test_several(early, fault_campaign, fault_subject):
            for bits in ("sign", "exponent"):
                run_campaign(fault_subject, sites="1", bits=bits)
        """
    project = Project(pytester, tests)
    project.run(*UPDATE).assert_outcomes(passed=5)
    entries = dict(zip(keys(project), project.read("baseline.json")["tests"].values(), strict=True))
    assert {key: entry["seed"] for key, entry in entries.items()} == {
        "test_a_sets_fixtures_up": 2,
        "test_b": 1,
        "test_c": 1,
        "test_d": 2,
        "test_several": 0,
        "test_several (flip in activations at 1 #2)": 0,
        "test_several (flip in activations at 1)": 0,
        "test_several (flip in weights at *)": 0,
    }
    assert entries["test_several"]["conditions"]["target"] == "activations"
    assert (entries["test_c"]["conditions"]["p"], entries["test_d"]["conditions"]["p"]) == (
        ["0.02"],
        ["0.03"],
    )
    assert len(project.read()["campaigns"]) == 6

    project.run(BASELINE, "-k", "test_c or test_d or several").assert_outcomes(passed=3)
    assert [status for _, gate, status in project.gates() if gate == "baseline"] == ["passed"] * 6

    project.write(tests.replace('"sign"', '"mantissa"'))
    project.run(BASELINE, "-k", "several").assert_outcomes(failed=1)
    failed = [gate["facts"]["entry"] for gate in project.read()["gates"] if gate["status"] == "failed"]
    assert (failed, len(project.gates())) == (["test_model.py::test_several (flip in activations at 1)"], 4)


def test_only_a_tests_own_campaigns_appear_and_only_with_the_flag(pytester):
    project = Project(
        pytester,
        """
        from hypothesis import find
        from pytest_dnnfault.strategies import bit_flips

        def test_it(fault_subject):
            find(bit_flips(fault_subject, towards=1), lambda fault: True)
            harden(fault_subject, INPUTS)
            run_campaign(fault_subject, seed=5, trials=50).assert_failure_rate(0.9)
        """,
    )
    project.run().assert_outcomes(passed=1)
    assert [campaign["seed"] for campaign in project.read()["campaigns"]] == [5]
    result = project.plain("-o", "fault_baseline=missing.json")
    assert (result.ret, "Clean accuracy" in result.stdout.str()) == (pytest.ExitCode.OK, False)


def test_work_on_a_shared_campaign_is_counted_once(pytester):
    project = Project(
        pytester,
        """
        @pytest.fixture(scope="module")
        def shared():
            return run_campaign(new_subject(), sites="1", trials=300)

        @pytest.mark.parametrize("maximum", [0.8, 0.9])
        def test_it(shared, maximum): shared.assert_failure_rate(maximum)
        """,
    )
    project.run().stdout.fnmatch_lines(["  300 guided trials on 12 samples, seed 0; 300 run in *"])


@pytest.mark.parametrize(
    ("arguments", "message"), [([BASELINE], "Nothing was compared with"), (UPDATE, "Nothing was written to")]
)
def test_a_baseline_that_no_test_reaches_is_an_error(pytester, arguments, message):
    project = Project(pytester, "def test_it(fault_campaign): pytest.skip()")
    result = project.run(*arguments)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stdout.fnmatch_lines([f"ERROR: {message} the baseline *"])
    assert (project.read()["status"], project.read()["errors"][0][: len(message)]) == ("failed", message)
    assert not (project.path / "baseline.json").exists()


def test_a_run_without_a_gate_says_so_everywhere(pytester):
    project = Project(pytester, "def test_it(fault_campaign): fault_campaign.assert_accuracy")
    texts = [project.run(*REPORTS[1:]).stdout.str()]
    texts += [(project.path / f"report.{suffix}").read_text() for suffix in SUFFIXES]
    assert ["No gate was judged" in text for text in texts] == [True] * 4
    assert project.read()["status"] == "no gates"
    project.write(PASSING)
    assert "No gate" not in project.run().stdout.str() + json.dumps(project.read())


@pytest.mark.parametrize(
    ("arguments", "file", "text"),
    [
        (["--no-such-option"], None, None),
        (["--fault-seed=x"], None, None),
        (["no_such_test.py"], None, None),
        ([BASELINE], "baseline.json", "{"),
        ([], "conftest.py", "import no_such_module"),
        ([], "test_model.py", "import no_such_module"),
        ([], "test_model.py", "import pytest\ndef test_it(): pytest.exit('enough')"),
    ],
)
def test_a_run_that_ends_early_leaves_no_passed_report(pytester, arguments, file, text):
    project = Project(pytester, PASSING)
    (project.path / "report.json").write_text('{"status": "passed"}')
    if file:
        (project.path / file).write_text(text)
    assert project.run(*arguments).ret != pytest.ExitCode.OK
    assert project.read()["status"] == "failed"


def test_a_killed_run_leaves_no_passed_report(pytester):
    pytester.makepyfile("import os\ndef test_it(): os._exit(9)")
    reports = [pytester.path / f"report.{suffix}" for suffix in SUFFIXES]
    for report in reports:
        report.write_text("passed")
    assert pytester.runpytest_subprocess("--fault-campaign", *REPORTS).ret == 9
    assert ["The pytest run did not complete." in report.read_text() for report in reports] == [True] * 3


def test_files_stay_as_they_are_when_no_report_is_due(pytester):
    project = Project(pytester, PASSING)
    (project.path / "report.json").write_text("{}")
    for looking in ("--collect-only", "--setup-plan", "--fixtures", "--help"):
        assert project.run(looking).ret == pytest.ExitCode.OK
    project.plain("-o", "fault_report=report.json").assert_outcomes(skipped=1)
    assert project.run("--fault-baseline=report.json").ret == pytest.ExitCode.USAGE_ERROR
    assert project.read() == {}


def test_samples_and_their_values_enter_reports_only_on_request(pytester):
    project = Project(
        pytester,
        """
        @pytest.fixture
        def fault_subject():
            images = torch.zeros(12, 1, 4, 4)
            images[torch.arange(12), 0, 0, LABELS] = 0.7531
            return Subject(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.ReLU()), images, LABELS)

        @pytest.mark.fault_campaign(sites="1", bits="sign", sampling="exhaustive")
        def test_it(fault_campaign): fault_campaign.assert_accuracy(0.5)
        """,
    )

    def run(*arguments):
        project.run("--fault-report=report.html", *arguments).assert_outcomes(passed=1)
        page = (project.path / "report.html").read_text()
        text = re.sub(r"base64,[^\"]*", "", page) + json.dumps(project.read())
        return project.read()["campaigns"][0]["details"]["worst_faults"], text

    faults, text = run()
    assert {(fault["image"], fault["change"]) for fault in faults} == {(None, None)}
    assert ("0.7531" in text, 'alt="Sample' in text) == (False, False)

    faults, text = run("--fault-report-samples")
    assert {fault["change"] for fault in faults} == {"0.7531 to -0.7531"}
    assert ("0.7531" in text, 'alt="Sample' in text) == (True, True)
    for fault in faults:
        pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(fault["image"]))))
        assert np.argwhere(pixels).tolist() == [[0, fault["sample"] % 3]]
