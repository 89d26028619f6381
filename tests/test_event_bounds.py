"""Bounds on class events cover the truth when a trial's events come together, and a vocabulary stays cheap."""

import json
import tracemalloc

import numpy as np
import pytest
from scipy.stats import binom

from pytest_dnnfault import GateFailure, PerInference, Site
from pytest_dnnfault.analysis.classes import MANY_CLASSES, Classes
from pytest_dnnfault.analysis.evidence import Setting
from pytest_dnnfault.analysis.intervals import Tally, share
from pytest_dnnfault.analysis.sinks import SinkEvidence, SinkLine
from pytest_dnnfault.analysis.trials import Trials
from pytest_dnnfault.campaign.campaign import Campaign
from pytest_dnnfault.campaign.results import Results, Stage
from pytest_dnnfault.class_sets import ClassEvents, HeldClasses
from pytest_dnnfault.report.campaigns import describe_campaign
from pytest_dnnfault.report.formats import write_report
from pytest_dnnfault.report.record import Record

P = PerInference(0.5)


def made_up(sizes, classes, held, site, sample, failed, events, weight):
    """A campaign with these trials, at sites of these sizes."""
    count = len(site)
    setting = Setting(
        sites=tuple(
            Site(f"s{n}", "activations", "Linear", (size,), "float32") for n, size in enumerate(sizes)
        ),
        bits=((30,),) * len(sizes),
        fault="flip",
        bits_per_fault=1,
        faults_per_trial=1,
        sampling="guided",
        weight_cap=2.0,
        seed=0,
        nonfinite="argmax",
        confidence=0.8,
        coverage=1.0,
        task="made up",
        task_title="MadeUp()",
    )
    trials = Trials(
        sample=sample,
        site=site,
        index=np.zeros((count, 1), int),
        bit=np.full((count, 1), 30),
        weight=weight,
        failed=failed,
        predicted=np.zeros(count, int),
        finite=np.ones(count, bool),
        events=events.packed(count),
    )
    provenance = {"model": "Net", "weights": "w", "structure": "s", "data": "d", "versions": {}}
    provenance |= {"partial_fallback": None, "selection": {"sites": ["*"], "bits": ["30-30"]}}
    stage = Stage(trials, held.packed(held.row[-1] + 1), None)
    return Campaign(Results(setting, classes, None, provenance, 1, [stage]), None, 1)


CLASSES = 20
# Sample 0 holds every class, and sample 1 only class 0.
HELD = HeldClasses(np.append(np.zeros(CLASSES, int), 1), np.append(np.arange(CLASSES), 0))
SIZES = np.array([9, 1])
# By site, the chances of a burst, of a miss of class 0 alone, and of a failure without any event.
# A burst misses all that the sample holds, and has a ghost of every class.
CHANCES = np.array([[0.02, 0.01, 0.01], [0.2, 0.05, 0.05]])
BURST, MISS, _ = SIZES / SIZES.sum() @ CHANCES
TRUTH = {
    "risk": P.total * BURST / (0.5 + P.total * BURST / 2),
    "miss": P.total * (BURST + MISS),
    "miss with a ghost": P.total * BURST,
    "share": CHANCES[1, 0] / CHANCES[1].sum(),
}


def bursts(rng, per_site=1000):
    site = np.repeat([0, 1], per_site)
    sample = rng.integers(2, size=len(site))
    # A guide favours half of the faults three to one.
    weight = np.where(rng.random(len(site)) < 0.75, 2 / 3, 2)
    kind = (rng.random((len(site), 1)) > CHANCES.cumsum(1)[site]).sum(1)
    gained = np.repeat(kind[:, None] == 0, CLASSES, axis=1)
    lost = gained & (sample[:, None] == 0)
    lost[kind <= 1, 0] = True
    at = np.nonzero(lost | gained)
    events = ClassEvents(*at, lost[at], gained[at], held=gained[at])
    return made_up(SIZES.tolist(), Classes(CLASSES), HELD, site, sample, kind < 3, events, weight)


def test_bounds_cover_the_truth_when_events_come_in_bursts():
    rng = np.random.default_rng(0)
    runs = 200
    found = {name: [] for name in (*TRUTH, "events counted alone")}
    for _ in range(runs):
        campaign = bursts(rng)
        network = campaign.network(P)
        found["risk"].append(np.ravel(network.risk_curve("clean")(1.0).at([5])))
        found["miss"].append(np.ravel(network.confusion_curve(0, None, "clean")(1.0)))
        found["miss with a ghost"].append(np.ravel(network.confusion_curve(0, 7, "clean")(1.0)))
        shares = SinkEvidence(campaign.evidence, SinkLine()).above(np.zeros(CLASSES), 0.2)
        found["share"].append(shares.iloc[-1, :3].to_numpy())

        # A control that must be caught: each ghost as a trial of its own, against the failures without one.
        failures = campaign.evidence.failures
        gains = campaign.evidence.changes.gains
        others = failures[(failures.site == 1) & ~failures.is_among(gains)]
        groups = np.repeat([0, 1], [np.sum(gains.site == 1), CLASSES * len(others)])
        weights = np.append(gains.weight[gains.site == 1], np.repeat(others.weight, CLASSES))
        tally = Tally.of(groups, weights, 2, campaign.evidence.caps[1])
        found["events counted alone"].append(np.ravel(share(tally[:1], tally[1:], 0.2)))

    # The intervals have 80% confidence, so that few runs can show a fault.
    most_misses = binom.ppf(0.999, runs, 0.2)
    for name, rows in found.items():
        truth = TRUTH.get(name, TRUTH["share"])
        estimate, lower, upper = np.array(rows).T
        assert estimate.mean() == pytest.approx(truth, rel=0.04), name
        assert np.median(upper - lower) < truth, name
        assert (np.sum((lower > truth) | (upper < truth)) <= most_misses) == (name in TRUTH), name


def vocabulary(sites, samples, trials):
    """One trial in twenty changes ten tokens, and at the last site one of those always becomes token 7."""
    rng = np.random.default_rng(0)
    size = 50_257
    tokens = np.sort(rng.integers(100, size=(samples, 30)) + 100 * np.arange(1, 31), axis=1)
    held = HeldClasses(np.repeat(np.arange(samples), 30), tokens.ravel())
    site = np.arange(trials) % sites
    sample = rng.integers(samples, size=trials)
    failed = rng.random(trials) < 0.05
    rows = np.flatnonzero(failed)
    ghosts = rng.integers(4000, size=(len(rows), 10)) + 4000 * np.arange(1, 11)
    ghosts[site[rows] == sites - 1, 0] = 7
    numbers = np.sort(np.hstack([tokens[sample[rows], :10], ghosts]), axis=1).ravel()
    gained = (numbers == 7) | (numbers >= 4000)
    events = ClassEvents(np.repeat(rows, 20), numbers, ~gained, gained, gained)
    classes = Classes(size, [f"<t{number}>" for number in range(size)])
    return made_up([100] * sites, classes, held, site, sample, failed, events, np.ones(trials))


def test_a_vocabulary_stays_sparse_and_its_reports_small(tmp_path):
    campaign = vocabulary(sites=8, samples=4000, trials=40_000)
    tracemalloc.start()
    campaign.network(P).risk()
    sinks = campaign.sinks()
    missed = campaign.trials["lost"].map(len).sum()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    # One byte for each sample and class would be 200 MB.
    assert peak < 40e6
    assert sinks[["site", "class", "share"]].values.tolist() == [["s7", "<t7>", 1.0]]
    assert missed == 10 * campaign.trials["failed"].sum()

    with pytest.raises(GateFailure, match="class '<t7>' at 's7', share of failures") as failure:
        campaign.assert_no_sinks()
    verdict = failure.value.verdict
    assert len(verdict.checks) == MANY_CLASSES
    assert "Of the other 48,257, 48,257 passed." in str(verdict)
    record = Record(
        "test", True, [verdict], [describe_campaign(campaign, details=True) | {"gates": ["no sinks"]}]
    )
    for name in ("report.html", "report.json"):
        write_report(tmp_path / name, [record], [], tmp_path)
        assert (tmp_path / name).stat().st_size < 2e6
    assert "&lt;t7&gt;" in (tmp_path / "report.html").read_text()
    assert len(json.dumps(campaign.baseline(tolerance=2))) < 2e5
