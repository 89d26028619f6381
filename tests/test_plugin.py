"""The plugin, through real pytest runs. Each is a subprocess here, as a user's is."""

from pathlib import Path

import pytest

CONFTEST = f"""
import sys, pytest
sys.path.insert(0, {str(Path(__file__).parent)!r})

@pytest.fixture(scope="session")
def fault_subject():
    from support import Twins
    return Twins("torch").subject
"""
GATES = """
import pytest
from pytest_dnnfault import BitFlip, GateFailure, PerInference, StuckAt
P = PerInference(1e-2)

def test_asserted(fault_campaign):
    fault_campaign.assert_accuracy(0.8)
    fault_campaign.assert_trustworthy(0.99, p=P)

@pytest.mark.trustworthy(0.99, p=P, classes=["cat"])
def test_declared(): ...

@pytest.mark.trustworthy(0.99999, p=P, classes=["cat"])
def test_too_strict(): ...

def test_expected_failure(fault_campaign):
    with pytest.raises(GateFailure):
        fault_campaign.assert_failure_rate(1e-6)

@pytest.mark.fault_campaign(sites="out", bits="sign", trials=400)
class TestNearestMarker:
    def test_inherited(self, fault_campaign):
        assert set(fault_campaign.trials["site"]) == {"out"}

    @pytest.mark.fault_campaign(sites="dense", bits=0, trials=50_000)
    @pytest.mark.no_sinks(classes=["dog"], negligible=1e-3)
    def test_own(self): ...

@pytest.mark.bit_flip("out", index=1, bit=31)
@pytest.mark.bit_flip(StuckAt("out", 1, 31, 1))
def test_single_fault(faulty_model):
    import torch
    assert (faulty_model(torch.randn(50, 2, 6, 8))[:, 1] < 0).all()
"""


@pytest.fixture
def project(pytester):
    pytester.makeconftest(CONFTEST)
    return pytester


def test_gates_decide_the_run_and_the_summary_says_what_to_do(project):
    project.makepyfile(test_release=GATES)
    result = project.runpytest_subprocess(
        "--fault-campaign", "--fault-seed=7", "--strict-markers", "-W", "error"
    )
    result.assert_outcomes(passed=6, failed=1)
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.stdout.fnmatch_lines(
        [
            "*= fault gates =*",
            "  Clean accuracy: 100% *",
            "FAILED AS EXPECTED failure rate: test_release.py::test_expected_failure",
            "FAILED trustworthy: test_release.py::test_too_strict",
            "  class 'cat': 0.99* [[]0.99*, 0.99*[]], needs at least 0.99999 (failed)",
            "  An inference meets a fault with probability 0.01; the gate passes up to p=PerInference(*",
            "  Most harmful sites: *",
            "  To reproduce: BitFlip(*) turns sample * into class 'cat'.",
            "  * stratified trials, seed 7, at 8 sites with 100.0% of the bits*",
        ]
    )
    # Four tests read the default campaign, and each of its trials ran once.
    result.stdout.re_match_lines([r"  ([\d,]+) stratified trials on 24 samples, seed 7; \1 run in"])
    assert result.stdout.str().count("at 8 sites (") == 1


def test_plain_pytest_skips_campaigns_and_runs_single_faults(project):
    project.makepyfile(test_release=GATES)
    result = project.runpytest_subprocess()
    result.assert_outcomes(passed=1, skipped=6)
    result.stdout.fnmatch_lines(["6 skipped: fault campaigns and repairs run with --fault-campaign."])


def test_the_flag_without_a_campaign_is_an_error(project):
    project.makepyfile("def test_other(): assert 1 + 1 == 2")
    result = project.runpytest_subprocess("--fault-campaign")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stdout.fnmatch_lines(["ERROR: --fault-campaign ran no campaign or repair*"])
    assert project.runpytest_subprocess("--fault-campaign", "--collect-only").ret == pytest.ExitCode.OK


def test_unused_it_imports_nothing_heavy_and_prints_nothing(pytester):
    pytester.makepyfile(
        "import sys\ndef test_it(): assert not {'numpy', 'torch', 'keras'} & set(sys.modules)"
    )
    result = pytester.runpytest_subprocess("-q")
    assert (result.ret, len(result.outlines)) == (0, 2)


def test_mistakes_in_markers_and_options(project):
    project.makepyfile(
        """
        import pytest
        @pytest.mark.fault_campaign(site="out")
        def test_campaign(): ...
        @pytest.mark.no_sinks(clases=["cat"])
        def test_gate(): ...
        @pytest.mark.bit_flip("out", idx=0, bit=0)
        def test_flip(): ...
        def test_no_fault(faulty_model): ...
        @pytest.mark.parametrize("n", [pytest.param(0, marks=pytest.mark.trustworthy(1, p=0.1)), 1])
        def test_marked_parameter(n): ...
        """
    )
    result = project.runpytest_subprocess("--fault-campaign")
    result.assert_outcomes(errors=3, failed=2, passed=1)
    result.stdout.fnmatch_lines_random(
        [
            "*'site'. Did you mean 'sites'*",
            "*'clases'. Did you mean 'classes'*",
            "*'idx'. Did you mean 'index'*",
            "*needs a fault*",
        ]
    )
    project.runpytest_subprocess("--fault-trials=0").stderr.fnmatch_lines(["*needs a whole number from 1*"])


def test_a_parametrized_subject_multiplies_declared_gates_and_ini_keys_apply(project):
    project.makepyprojecttoml("[tool.pytest.ini_options]\nfault_trials = 300\nfault_seed = 4")
    project.makepyfile(
        """
        import pytest
        from support import tiny_subject

        @pytest.fixture(params=[0, 1])
        def fault_subject(request):
            return tiny_subject(request.param)

        @pytest.mark.trustworthy(0.9, p=0.01)
        def test_gate(): ...
        """
    )
    result = project.runpytest_subprocess("--fault-campaign", "-p", "no:cacheprovider")
    result.assert_outcomes(passed=2)
    assert result.stdout.str().count("900 guided trials on 20 samples, seed 4; 900 run") == 2


def test_a_repair_runs_once_for_all_workers_and_is_summed_up_by_class(project):
    project.makepyfile(
        """
        import os, blobs, pytest, torch
        from pytest_dnnfault import Training
        pytestmark = pytest.mark.federated_repair(rounds=2)

        def loss(logits, labels):
            return torch.nn.functional.cross_entropy(logits, labels)

        @pytest.fixture(scope="session")
        def fault_federation():
            return blobs.federation(training=Training(loss=loss))

        @pytest.mark.parametrize("gain", [0.1, 0.9])
        def test_gain(federated_repair, gain):
            # Two runs never take the very same time.
            with open("seen", "a") as file:
                print(os.getpid(), federated_repair.costs["repair"].seconds, file=file)
            federated_repair.assert_gain(gain)
        """
    )
    result = project.runpytest_subprocess("--fault-campaign", "-n2")
    result.assert_outcomes(passed=1, failed=1)
    workers, seconds = zip(*map(str.split, (project.path / "seen").read_text().splitlines()), strict=True)
    assert (len(set(workers)), len(set(seconds))) == (2, 1)
    result.stdout.fnmatch_lines(
        [
            "Sequential, balanced repair in 2 rounds on 3 clients",
            "*before  control    after*",
            "*%*%*%  5",
            "FAILED gain over before*",
        ]
    )
