"""Baselines, reports and parallel runs, through real pytest runs."""

import json
import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from markdown_it import MarkdownIt
from projects import Project
from support import tiny_subject

from pytest_dnnfault import Campaign, GateFailure, PerInference, Subject, figures, run_campaign
from pytest_dnnfault.report.baseline_file import read_baseline, update_baseline
from pytest_dnnfault.report.campaigns import describe_campaign
from pytest_dnnfault.report.formats import write_report
from pytest_dnnfault.report.record import Record
from pytest_dnnfault.report.terminal import summary_lines

ODD_NAMES = ["<script>document.title='owned'</script>", "a|b", "$x^$ *y* [z](w) @me", "dog"]
PROJECT = f"""
import sys, pytest
sys.path.insert(0, {str(Path(__file__).parent)!r})
from pytest_dnnfault import PerInference

@pytest.fixture(scope="session")
def fault_subject():
    from support import Twins, Subject
    twin = Twins("torch")
    return Subject(twin.new_model(), twin.inputs, twin.labels, class_names={ODD_NAMES!r})

@pytest.mark.parametrize("minimum", [0.99, 0.995, 0.99999])
def test_trust(fault_campaign, minimum):
    fault_campaign.assert_trustworthy(minimum, p=PerInference(0.01))

@pytest.mark.fault_campaign(sites="out")
def test_output(fault_campaign):
    fault_campaign.assert_failure_rate(0.5)
"""
REPORTS = [f"--fault-report=out/report.{suffix}" for suffix in ("html", "json", "md")]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The output folder and terminal text of a serial run and of one on two workers."""
    import subprocess
    import sys

    found = []
    for extra in ([], ["-n", "2", "-p", "no:cacheprovider"]):
        (folder := tmp_path_factory.mktemp("project")).joinpath("test_release.py").write_text(PROJECT)
        command = [
            sys.executable,
            "-m",
            "pytest",
            "--fault-campaign",
            "--junitxml=out/junit.xml",
            "-W",
            "error",
            *REPORTS,
            *extra,
        ]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert "1 failed, 3 passed" in done.stdout, done.stdout + done.stderr
        found.append((folder / "out", done.stdout))
    return found


def test_two_workers_run_each_campaign_once_and_report_the_same(runs):
    (serial, _), (parallel, text) = runs
    for name in ("report.json", "report.md", "report.html"):
        assert (serial / name).read_bytes() == (parallel / name).read_bytes()
    counts = re.findall(r"([\d,]+) stratified trials on 24 samples, seed 0; ([\d,]+) run", text)
    assert [read for read, _ in counts] == [run for _, run in counts] != []


def test_json_and_junit_hold_the_same_verdicts(runs):
    folder = runs[1][0]
    report = json.loads((folder / "report.json").read_text())
    in_junit = {
        f"test_release.py::{case.get('name')}": case.find("properties/property").get("value")
        for case in ElementTree.parse(folder / "junit.xml").iter("testcase")
    }
    assert in_junit == {gate["test"]: gate["status"] for gate in report["gates"]}
    assert (report["status"], report["gates"][0]["status"], len(report["campaigns"])) == (
        "failed",
        "failed",
        2,
    )


def test_names_stay_text_in_markdown(runs):
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(MarkdownIt().enable("table").render((runs[0][0] / "report.md").read_text()))
    assert not {"script", "a", "em"} & set(tags)
    assert tags.count("td") == 4 * 4
    assert all(name in "".join(texts).replace("\u2060", "") for name in ODD_NAMES)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the path")
def test_the_page_in_a_browser_wide_and_narrow(runs):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((runs[0][0] / "report.html").as_uri())
        for width in (1300, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            overview = page.locator(".model").first.bounding_box()
            assert overview["y"] + overview["height"] < (500 if width > 1000 else 1100)
        assert page.evaluate(
            "[...document.images].filter(image => image.naturalWidth > 0).length == document.images.length"
        )
        assert (page.title(), page.locator("script").count(), page.locator("img").count() >= 6) == (
            "Fault gates: failed",
            0,
            True,
        )
        assert all(name in page.inner_text("body") for name in ODD_NAMES)
        assert all(url.startswith(("file:", "data:")) for url in requests)


def test_a_report_on_a_thousand_classes_stays_small(tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(22)), torch.nn.Linear(64, 1000))
    for layer in model:
        torch.nn.init.orthogonal_(layer.weight)
    inputs = 5 * torch.randn(4000, 64)
    campaign = run_campaign(Subject(model, inputs, model(inputs).argmax(1)), trials=4000)
    with pytest.raises(GateFailure) as failure:
        campaign.assert_trustworthy(0.999999, p=PerInference(0.01), classes="present")
    verdicts = [failure.value.verdict]
    assert len(verdicts[0].checks) > 800
    write_report(
        tmp_path / "report.html",
        [Record("test", True, verdicts, [describe_campaign(campaign, details=True) | {"gates": []}])],
        [],
        tmp_path,
    )
    assert (tmp_path / "report.html").stat().st_size < 5e6


def test_what_no_fault_can_strike_is_named_beside_the_coverage(tmp_path):
    campaign = run_campaign(tiny_subject(), trials=20)
    campaign.results.setting = replace(campaign.results.setting, uncovered=("packed<i>",))
    described = describe_campaign(Campaign(campaign.results, None, 1), details=True)
    records = [Record("test", False, [], [described | {"gates": []}])]
    assert [line for line, _ in summary_lines(records)][1] == "  No fault can strike: 'packed<i>'"
    for suffix, text in {"json": '"packed<i>"', "md": r"packed\<i\>", "html": "packed&lt;i&gt;"}.items():
        write_report(tmp_path / f"report.{suffix}", records, [], tmp_path)
        assert text in (tmp_path / f"report.{suffix}").read_text()


def test_figures_show_the_campaigns_numbers():
    campaign = run_campaign(tiny_subject(), sampling="exhaustive")
    drawn, trials = figures(campaign), campaign.trials.query("site == '1'")
    failed = (trials["clean"] != trials["predicted"]).groupby(trials["bit"]).mean()
    np.testing.assert_allclose(drawn["bits"].axes[0].images[0].get_array()[1], failed, rtol=1e-3, atol=1e-8)
    worst = 1 - campaign.network(PerInference(1)).trustworthiness()["estimate"].min()
    assert max(line.get_ydata()[-1] for line in drawn["misclassification"].axes[0].lines) == pytest.approx(
        worst, rel=1e-3
    )


def test_a_baseline_from_creation_to_comparison(pytester):
    project = Project(pytester, PROJECT.replace(", 0.995, 0.99999", ""))
    path, arguments = pytester.path / "faults.json", ["--fault-campaign", "--fault-baseline=faults.json"]
    missing = project.plain(*arguments, "-x")
    missing.assert_outcomes(failed=1)
    missing.stdout.fnmatch_lines(
        [
            "*Create it with: pytest --fault-campaign --fault-baseline=*faults.json --fault-baseline-update *test_trust*"
        ]
    )

    other = read_baseline(Path(__file__).parent / "stored" / "baseline-1.json")["test"]
    update_baseline(path, {"test_other.py::test_not_run": other})
    project.plain(*arguments, "--fault-baseline-update", "--lf").assert_outcomes(passed=1)
    assert list(read_baseline(path)) == ["test_model.py::test_trust[0.99]", "test_other.py::test_not_run"]
    compared = project.plain(*arguments, "--fault-seed=5", "-k", "trust")
    compared.assert_outcomes(passed=1)
    compared.stdout.fnmatch_lines(["PASSED baseline: *"])

    path.write_text(damaged := path.read_text().replace('"version"', "<<<<<<< HEAD\n"))
    project.plain(*arguments, "--fault-baseline-update").stderr.fnmatch_lines(["*not valid JSON*line 3*"])
    assert path.read_text() == damaged


def test_a_baseline_refuses_other_conditions_and_too_few_trials():
    subject = tiny_subject()
    entry, other_p = run_campaign(subject).baseline(), run_campaign(subject)
    other_p.assert_trustworthy(0.5, p=0.01)
    for campaign, cause in (
        (other_p, "p was"),
        (run_campaign(subject, bits="exponent"), "bits was"),
        (run_campaign(subject, fault="stuck-at-0"), "fault was"),
        (run_campaign(tiny_subject(counts=(9, 9, 3))), "data was"),
        (run_campaign(subject, trials=30), "UNDECIDED"),
    ):
        with pytest.raises(GateFailure, match=cause):
            campaign.assert_baseline(entry)


def test_a_baseline_catches_a_more_fragile_model_and_a_new_sink():
    def subject(pull):
        """Clean scores do not depend on `pull`, but a large hidden value of a dead unit ends in class 7."""
        model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(40, 10, bias=False))
        model[1].weight.data = torch.eye(10, 40)
        model[1].weight.data[7, 10:] = pull
        return Subject(model, torch.eye(10, 40) * 0.4 + 0.125 * (torch.arange(40) < 10), torch.arange(10))

    entry = run_campaign(subject(0), sites="0").baseline()
    assert run_campaign(subject(0), sites="0", seed=1).assert_baseline(entry).passed
    with pytest.raises(GateFailure) as failure:
        run_campaign(subject(1), sites="0", trials=50_000).assert_baseline(entry)
    failed = [check.name for check in failure.value.verdict.checks if check.status == "failed"]
    assert failed == [
        "failure rate",
        "class 7 as a sink, chance per fault",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--fault-report=a.html"], "needs --fault-campaign"),
        (["--fault-campaign", "--fault-report=a.pdf"], "must end in"),
        (["--fault-campaign", "--fault-baseline-update"], "needs --fault-baseline=PATH"),
        (
            ["--fault-campaign", "--fault-baseline=a.json", "--fault-report=a.json"],
            "both the baseline and a report",
        ),
    ],
)
def test_conflicting_options(pytester, arguments, message):
    with pytest.raises(pytest.UsageError, match=message):
        pytester.parseconfigure(*arguments)


@pytest.mark.parametrize("value", ["Infinity", "null", '"n/a"', "2"])
def test_a_baseline_with_a_broken_number_is_refused(tmp_path, value):
    text = (Path(__file__).parent / "stored" / "baseline-1.json").read_text()
    (tmp_path / "baseline.json").write_text(re.sub(r'"lower": [\d.]+', f'"lower": {value}', text, count=1))
    with pytest.raises(ValueError, match="not a number from 0 to 1"):
        read_baseline(tmp_path / "baseline.json")
