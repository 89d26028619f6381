"""Files that a release wrote open, whole, in every later one. These files must never be rewritten."""

from pathlib import Path

import pytest

from pytest_dnnfault import PerInference, load_campaign
from pytest_dnnfault.report.baseline_file import read_baseline

STORED = Path(__file__).parent / "stored"


def test_version_1():
    campaign = load_campaign(STORED / "campaign-1.npz")
    entry = read_baseline(STORED / "baseline-1.json")["test"]
    trials = campaign.trials
    assert (len(trials), set(trials["site"]), campaign.accuracy().iloc[0, 0]) == (600, {"0", "1", "2"}, 0.85)
    failures = trials["weight"] @ (trials["clean"] != trials["predicted"]) / 3
    assert failures == pytest.approx(entry["failure_rate"]["estimate"], rel=1e-3)
    risk = 1 - campaign.network(PerInference(0.01)).trustworthiness()["estimate"]
    (by_class,) = entry["misclassification"].values()
    assert risk.tolist() == pytest.approx([each["estimate"] for each in by_class.values()], rel=1e-3)
    assert campaign.assert_baseline(entry, tolerance=30).passed
