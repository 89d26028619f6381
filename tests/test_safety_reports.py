"""The first screen of a report, what it advises, and where it says that failures go."""

import subprocess
from datetime import UTC, datetime

import numpy as np
import pytest
import torch
from projects import Project
from support import tiny_subject
from test_task_reports import objects_subject
from torch import nn

from pytest_dnnfault import GateFailure, MultiLabel, Subject, run_campaign
from pytest_dnnfault.report.campaigns import describe_campaign
from pytest_dnnfault.report.terminal import nan_sinks, real_sinks

TESTS = """
HARDWARE = Hardware(fit_per_megabit=1e6, inference_seconds=0.01, inferences_per_hour=36_000, reload_seconds={reload})

@pytest.fixture
def fault_subject():
    return new_subject(name="<b>reader</b>")

def test_it(fault_subject):
    campaigns = [run_campaign(fault_subject, target=each, sampling="exhaustive") for each in {targets}]
    assess(*campaigns, hardware=HARDWARE).assert_fit(1e3)
"""
ONE_SITE = """
def test_one_site(fault_subject):
    assess(run_campaign(fault_subject, sites="0", sampling="exhaustive"), hardware=HARDWARE).assert_fit(1e3)
"""
BOTH = ["activations", "weights"]


def git(folder, *arguments):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout.strip()


def test_the_overview(pytester):
    project = Project(pytester, TESTS.format(reload=1, targets=BOTH) + ONE_SITE)
    for arguments in (["init"], ["add", "conftest.py"], ["commit", "-m", "first"], ["tag", "v1"]):
        git(project.path, *arguments)
    days = {datetime.now(UTC).date().isoformat()}
    result = project.run("--fault-report=report.md", "--fault-report=report.html")
    days.add(datetime.now(UTC).date().isoformat())
    report = project.read()
    (model,) = report["models"]
    assert (report["commit"], report["date"] in days) == (git(project.path, "rev-parse", "HEAD"), True)
    fits = [each["fit"]["estimate"] for each in model["fits"]]
    assert fits == [gate["checks"][0]["estimate"] for gate in report["gates"]]
    part = model["fits"][1]["coverage"]["activations"]
    assert f"only {part:.1%} of the activations' bits; without the weights" in result.stdout.str()
    assert model["gated"][:2] == [f"FIT, under flip in 100.0% of the {target}' bits" for target in BOTH]
    assert model["not_gated"] == ["how good the answers are without faults"]
    assert len(model["actions"]) == 3
    assert f"FIT: {fits[0]:.3g}" in result.stdout.str()
    assert "&lt;b&gt;reader" in (project.path / "report.html").read_text()
    assert r"\<b\>reader" in (project.path / "report.md").read_text()

    (project.path / "conftest.py").write_text((project.path / "conftest.py").read_text() + "\n\n")
    project.write(
        TESTS.format(reload=1, targets=BOTH[:1])
        + "    run_campaign(fault_subject, target='weights', trials=5)\n"
    )
    project.run()
    assert project.read()["commit"] == f"{report['commit']}-dirty"
    assert "faults in the weights" in project.read()["models"][0]["not_gated"]


def test_a_fit_is_in_the_baseline(pytester):
    project = Project(pytester, TESTS.format(reload=1, targets=BOTH))
    baseline = "--fault-baseline=baseline.json"
    project.run(baseline, "--fault-baseline-update").assert_outcomes(passed=1)
    assert "fit" in project.read("baseline.json")["tests"]["test_model.py::test_it (FIT)"]
    project.run(baseline).assert_outcomes(passed=1)
    project.write(TESTS.format(reload=2.0, targets=BOTH))
    result = project.run(baseline)
    result.assert_outcomes(failed=1)
    assert (project.read()["commit"], "test_it (FIT)" in result.stdout.str()) == (None, True)


@pytest.fixture(scope="module")
def exhaustive():
    campaign = run_campaign(tiny_subject(), sampling="exhaustive")
    return campaign.trials.query("failed"), describe_campaign(campaign, details=True)


def test_the_flows_equal_a_count_of_the_failures(exhaustive):
    failures, described = exhaustive
    flows = described["details"]["flows"]
    ending = np.where(failures["finite"], "class " + failures["predicted"].astype(str), "NaN or infinity")
    counts = failures.groupby(["site", ending], observed=True).size().unstack(fill_value=0)
    np.testing.assert_allclose(
        flows["shares"], counts.loc[flows["sites"], flows["endings"]] / len(failures), atol=1e-5
    )
    assert [flows["endings"][column] for column in flows["nonfinite"]] == ["NaN or infinity"]


def test_under_class_sets_the_flows_end_in_misses_and_ghosts():
    campaign = run_campaign(objects_subject(MultiLabel(0.5), names=None), sampling="exhaustive")
    flows = describe_campaign(campaign, details=True)["details"]["flows"]
    assert {name.split()[0] for name in flows["endings"]} >= {"missed", "ghost"}
    assert np.sum(flows["shares"]) == pytest.approx(1, abs=1e-3)


def test_the_actions_remove_what_they_say(exhaustive):
    failures, described = exhaustive
    shares = {action["text"].split()[0]: action["share"] for action in described["actions"]}
    assert list(shares.values()) == sorted(shares.values(), reverse=True)
    assert (shares["Protect"], shares["Harden"]) == pytest.approx((1, failures["bit"].between(23, 30).mean()))


def test_a_sink_through_nan_is_told_from_a_real_one():
    """Bit 30 makes NaN of each hidden value, which lies between 1 and 2. The sign leaves a finite one."""
    model = nn.Sequential(nn.Identity(), nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    model[1].weight.data = torch.eye(4)
    model[2].weight.data = torch.eye(4)
    subject = Subject(model, 1.25 + torch.eye(4).repeat(3, 1) / 2, class_names=list("abcd"))
    through_nan = run_campaign(subject, sites="1", bits=[30, 0], sampling="exhaustive")
    (sink,) = through_nan.sinks().to_dict("records")
    assert (sink["class"], sink["only_through_nan"], "nonfinite=" in sink["remedy"]) == ("a", True, True)
    with pytest.raises(
        GateFailure, match=r"A sink only through NaN or infinity: 'a'\. Remedy: check the output"
    ):
        through_nan.assert_no_sinks()
    described = describe_campaign(through_nan, details=False)
    assert (len(nan_sinks(described)), real_sinks(described)) == (1, [])

    # Any negative value now leaves class d in the lead.
    subject.model[2].weight.data[:3] += 1
    subject.model[2].bias = nn.Parameter(torch.tensor([0, 0, 0, 5.5]))
    real = run_campaign(subject, sites="1", bits=31, sampling="exhaustive")
    (sink,) = real.sinks().to_dict("records")
    assert (sink["class"], sink["only_through_nan"], "SinkGuard" in sink["remedy"]) == ("d", False, True)
    with pytest.raises(GateFailure, match="A sink of finite outputs: 'd'"):
        real.assert_no_sinks()
