"""What a baseline catches, what it lets pass, and what that costs, on a model with a thousand classes."""

import json

import pytest
import torch
from projects import Project
from torch import nn

from pytest_dnnfault import GateFailure, PerInference, Subject, run_campaign

P = PerInference(0.01)
CLASSES = 1000
SAMPLES = 250
# Bit 30 turns a zero into 2, which beats the clean score. The others seldom matter.
BITS = [*range(12), 27, 28, 30, 31]
RARE = 7


def wide_subject(routes=()):
    """Hidden unit u feeds class u. A large value in it gives that class, so failures spread over 250 classes.

    Another 250 units are idle, and feed nothing unless `routes` gives them classes. So each route adds
    a 250th of the failure rate to its class, and leaves the clean scores as they are.
    """
    head = nn.Linear(2 * SAMPLES, CLASSES, bias=False)
    head.weight.data = torch.zeros(CLASSES, 2 * SAMPLES)
    head.weight.data[:SAMPLES, :SAMPLES] = torch.eye(SAMPLES)
    for unit, answer in enumerate(routes):
        head.weight.data[answer, SAMPLES + unit] = 1
    inputs = torch.eye(SAMPLES, 2 * SAMPLES) * 0.75
    return Subject(nn.Sequential(nn.ReLU(), head), inputs, torch.arange(SAMPLES))


@pytest.fixture(scope="module")
def subject():
    return wide_subject()


def gated(subject, seed=0, classes=RARE, **options):
    campaign = run_campaign(subject, sites="0", bits=BITS, seed=seed, **options)
    campaign.assert_trustworthy(0.5, p=P, classes=classes)
    return campaign


@pytest.fixture(scope="module")
def entry(subject):
    return json.loads(json.dumps(gated(subject, seed=100).baseline()))


def verdict_of(gate, *arguments, **options):
    with pytest.raises(GateFailure) as failure:
        gate(*arguments, **options)
    return failure.value.verdict


def failed(verdict):
    return [check.name.split(" at p=")[0] for check in verdict.checks if check.status == "failed"]


def test_an_entry_has_only_what_is_gated(subject, entry):
    assert {p: list(risks) for p, risks in entry["misclassification"].items()} == {repr(P): [str(RARE)]}
    assert entry["trials"] <= 1000 * SAMPLES
    ungated = run_campaign(subject, sites="0", bits=BITS).baseline()
    assert (ungated["misclassification"], ungated["sinks"]) == ({}, {})
    assert ungated["trials"] <= 100 * SAMPLES


def test_the_same_model_passes_on_other_seeds(subject, entry):
    for seed in range(4):
        assert gated(subject, seed).assert_baseline(entry).facts["trials"] <= 1000 * SAMPLES


def test_twice_the_failure_rate_fails(entry):
    doubled = wide_subject(routes=range(SAMPLES, 2 * SAMPLES))
    assert failed(verdict_of(gated(doubled).assert_baseline, entry)) == ["failure rate"]


def test_a_class_that_got_much_worse_fails_only_where_it_is_gated(entry):
    verdict = verdict_of(gated(wide_subject(routes=[RARE] * 9)).assert_baseline, entry)
    assert failed(verdict) == [f"misclassification of class {RARE}"]
    assert gated(wide_subject(routes=[RARE + 1] * 9)).assert_baseline(entry).passed


def test_a_large_new_sink_fails_and_an_old_one_passes(entry):
    with_sink = wide_subject(routes=[999] * 75)
    assert failed(verdict_of(gated(with_sink).assert_baseline, entry)) == [
        "class 999 as a sink, chance per fault"
    ]
    assert gated(with_sink, seed=1).assert_baseline(gated(with_sink).baseline()).passed


def test_removing_other_failures_makes_no_sink():
    before = wide_subject(routes=[999] * 25)
    after = wide_subject(routes=[999] * 25)
    # The first ten classes stay, which leaves class 999 with most of the failures, but with no more of them.
    after.model[1].weight.data[10:SAMPLES, 10:SAMPLES] = 0
    inputs = torch.eye(10, 2 * SAMPLES) * 0.75
    old, new = (
        run_campaign(Subject(each.model, inputs, range(10)), sites="0", bits=BITS) for each in (before, after)
    )
    assert new.sinks()["class"].tolist() == [999]
    assert new.assert_baseline(old.baseline()).passed


def small_subject(route):
    head = nn.Linear(8, 4, bias=False)
    head.weight.data = torch.cat([torch.eye(4), torch.zeros(4, 4)], 1)
    head.weight.data[1, 4:] = route
    return Subject(nn.Sequential(nn.ReLU(), head), torch.eye(4, 8) * 0.75, range(4))


def test_a_gated_confusion_is_compared():
    def campaign(route, predicted=1):
        made = run_campaign(small_subject(route), sites="0", sampling="exhaustive")
        made.assert_confusion(0, predicted, 0.5, p=P)
        return made

    entry = campaign(0).baseline()
    # Of the 8 * 32 faults in a sample of class 0, two end in class 1: a large value in its unit, and the
    # sign that puts class 0 last.
    assert entry["confusions"][repr(P)]["0 as 1"]["estimate"] == pytest.approx(0.01 * 2 / 256, rel=1e-3)
    assert campaign(0).assert_baseline(entry).passed
    assert "class 0 taken for class 1" in failed(verdict_of(campaign(1).assert_baseline, entry))
    assert "before class 0 taken for another had a gate" in str(
        verdict_of(campaign(0, None).assert_baseline, entry)
    )


def test_a_tolerance_out_of_reach_ends_early_and_says_what_to_change(subject):
    campaign = gated(subject, max_trials=70_000)
    verdict = verdict_of(campaign.baseline, tolerance=0.02)
    assert (verdict.status, len(campaign.results.stages)) == ("undecided", 1)
    for advice in (f"class {RARE} at p=", "stopped early", "max_trials=", "raise the tolerance"):
        assert advice in str(verdict)


def test_each_test_compares_its_own_gates_on_a_shared_campaign(pytester):
    tests = """
        @pytest.fixture(scope="module")
        def shared():
            return run_campaign(new_subject())

        def test_mapping(shared): shared.assert_trustworthy({0: 0.5, 2: 0.5}, p=0.01)
        def test_class(shared): shared.assert_trustworthy(0.5, p=0.01, classes=1)
        def test_confusion(shared): shared.assert_confusion(1, None, 0.5, p=0.01)
        """
    project = Project(pytester, tests)
    project.run("--fault-baseline=base.json", "--fault-baseline-update").assert_outcomes(passed=3)
    entries = project.read("base.json")["tests"].values()
    held = [[*entry["misclassification"]["0.01"], *entry["confusions"]["0.01"]] for entry in entries]
    assert held == [["1"], ["1 as another"], ["0", "2"]]
    project.write(tests.replace("classes=1", "classes=[1, 2]"))
    result = project.run("--fault-baseline=base.json")
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["*written before class 2 had a gate*update the baseline*"])
