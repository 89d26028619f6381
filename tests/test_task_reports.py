"""Tasks beyond classification work with markers, fixtures, baselines and every report."""

import json
from pathlib import Path

import pytest
import torch
from toy_sets import objects_subject

from pytest_dnnfault import GateFailure, Subject, figures, run_campaign
from pytest_dnnfault.tasks.regression import Regression
from pytest_dnnfault.tasks.segmentation import Segmentation
from pytest_dnnfault.tasks.tokens import Tokens

PROJECT = """
import pytest
from toy_sets import NAMES, objects_subject
from pytest_dnnfault import PerInference
from pytest_dnnfault.tasks.multi_label import MultiLabel
from pytest_dnnfault.tasks.regression import Regression

LABELS = [f"{name} {n}" for name in NAMES for n in (1, 2)]

class TestLabels:
    @pytest.fixture
    def fault_subject(self):
        return objects_subject(MultiLabel(0), names=LABELS)

    @pytest.mark.trustworthy(0.9, p=PerInference(0.01), classes="present")
    def test_misses(self, fault_campaign):
        fault_campaign.assert_confusion("person 1", None, LIMIT, p=PerInference(0.5))

class TestAngles:
    @pytest.fixture
    def fault_subject(self):
        return objects_subject(Regression(TOLERANCE), names=None)

    def test_rate(self, fault_campaign):
        fault_campaign.assert_failure_rate(LIMIT)
"""


@pytest.fixture
def run(pytester):
    pytester.syspathinsert(Path(__file__).parent)

    def run_with(limit, tolerance, *flags):
        pytester.makepyfile(test_it=f"LIMIT = {limit}\nTOLERANCE = {tolerance}\n{PROJECT}")
        return pytester.runpytest("--fault-campaign", "--assert=plain", *flags)

    return run_with


def test_reports_speak_in_the_tasks_terms(run, pytester):
    result = run(1e-6, 0.5, *(f"--fault-report=report.{suffix}" for suffix in ("json", "html", "md")))
    result.assert_outcomes(failed=2)
    html, markdown, text = ((pytester.path / f"report.{end}").read_text() for end in ("html", "md", "json"))
    for page in (html, markdown, text, result.stdout.str()):
        for words in ("Regression(tolerance=0.5)", "MultiLabel(threshold=0)", " missed: ", " moved from "):
            assert words in page
        assert "taken for" not in page
        assert "Misclassification" not in page
    assert "Most often missed" in html
    assert "&lt;b&gt;dog" in html
    assert "<b>dog" not in html
    angles, labels = json.loads(text)["campaigns"]
    assert (angles["answer"], labels["answer"]) == ("no class", "class set")
    assert all(" moved from " in fault["account"] for fault in angles["details"]["worst_faults"])


def test_a_baseline_holds_to_the_tasks_options(run):
    baseline = "--fault-baseline=baseline.json"
    run(0.9, 0.5, baseline, "--fault-baseline-update").assert_outcomes(passed=2)
    result = run(0.9, 0.75, baseline)
    result.assert_outcomes(passed=1, failed=1)
    assert "task was Regression(tolerance=0.5) and is Regression(tolerance=0.75)" in result.stdout.str()


def test_a_task_without_classes_has_the_map_of_bits():
    assert list(figures(run_campaign(objects_subject(Regression(0.5), names=None), trials=50))) == [
        "bits",
        "flows",
    ]


@pytest.mark.parametrize("task", [Segmentation(), Tokens(pad_token=0)], ids=["pixels", "padded text"])
def test_one_class_everywhere_passes_no_gate(task):
    torch.manual_seed(0)
    if isinstance(task, Tokens):
        model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9))
        inputs = torch.randint(1, 9, (10, 6)) * (torch.arange(6) <= torch.arange(10)[:, None] % 6)
    else:
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 1))
        inputs = torch.randn(10, 3, 4, 4)
    assert run_campaign(Subject(model, inputs, task=task), trials=20).assert_failure_rate(1).passed
    model[-1].bias.data[1] = 100
    with pytest.raises(GateFailure, match="gives one answer to all 10 samples"):
        run_campaign(Subject(model, inputs, task=task), trials=20).assert_failure_rate(1)
