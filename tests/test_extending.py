"""A task and a back end that the package does not know work with campaigns, gates, files and reports."""

import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from support import flipped
from toy_backend import NumPyBackend
from toy_task import Drift

from pytest_dnnfault import BitFlip, GateFailure, Subject, harden, load_campaign, run_campaign

RNG = np.random.default_rng(0)
MATRICES = [RNG.normal(size=shape).astype("f4") for shape in ((2, 3), (3, 2))]
INPUTS = RNG.normal(size=(6, 2)).astype("f4")
CLEAN = np.maximum(INPUTS @ MATRICES[0], 0) @ MATRICES[1]


def counted_by_hand(failed):
    """The share of all flips in the hidden layer that fail."""
    count = 0
    for sample, index, bit in product(range(6), range(3), range(32)):
        hidden = (INPUTS @ MATRICES[0])[sample]
        hidden[index] = flipped(hidden[index], bit)
        with np.errstate(all="ignore"):
            count += failed(CLEAN[sample], np.maximum(hidden, 0) @ MATRICES[1])
    return count / (6 * 3 * 32)


def in_numpy(**options):
    return Subject(MATRICES, INPUTS, backend=NumPyBackend(), **options), "layer0"


def in_torch(**options):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3, False), torch.nn.ReLU(), torch.nn.Linear(3, 2, False))
    for layer, matrix in zip(model[::2], MATRICES, strict=True):
        layer.weight.data = torch.tensor(matrix.T)
    return Subject(model, INPUTS, **options), "0"


@pytest.mark.parametrize("name", ["toy_task.py", "toy_backend.py"])
def test_each_takes_under_a_hundred_lines(name):
    assert len((Path(__file__).parent / name).read_text().splitlines()) < 100


@pytest.mark.parametrize("make", [in_numpy, in_torch])
def test_a_new_task_is_gated_on_either_back_end(make, tmp_path):
    subject, site = make(task=Drift(0.1))
    truth = counted_by_hand(lambda clean, faulty: not (np.abs(faulty - clean) <= 0.1).all())
    exact = run_campaign(subject, sites=site, sampling="exhaustive")
    assert exact.failure_rate()["estimate"].item() == pytest.approx(truth)
    assert (exact.fallback is None) == (make is in_torch)

    campaign = run_campaign(subject, sites=site)
    assert campaign.assert_failure_rate(1.2 * truth).passed
    with pytest.raises(GateFailure, match=r"To reproduce: BitFlip.* makes sample \d fail"):
        campaign.assert_failure_rate(0.8 * truth)
    with pytest.raises(ValueError, match="needs a task with classes"):
        campaign.assert_no_sinks()

    trials = campaign.trials.head(200)
    assert subject.replay(trials, plain=True)["failed"].tolist() == trials["failed"].tolist()
    first = trials[trials["failed"]].iloc[0]
    assert subject.outcome(first["sample"], BitFlip(site, first["index"], first["bit"])).failed
    campaign.save(tmp_path / "campaign.npz")
    assert load_campaign(tmp_path / "campaign.npz").assert_failure_rate(1.2 * truth).passed


def test_a_new_back_end_classifies():
    subject, site = in_numpy(labels=CLEAN.argmax(1))
    truth = counted_by_hand(lambda clean, faulty: clean.argmax() != faulty.argmax())
    exact = run_campaign(subject, sites=site, sampling="exhaustive")
    assert exact.failure_rate()["estimate"].item() == pytest.approx(truth)
    assert run_campaign(subject, target="weights", trials=200).assert_failure_rate(0.5).passed
    with pytest.raises(ValueError, match="back end cannot rewrite"):
        harden(subject, INPUTS)


def test_both_through_the_plugin_and_its_reports(pytester):
    pytester.syspathinsert(Path(__file__).parent)
    pytester.makepyfile(
        """
        import pytest
        from test_extending import Drift, in_numpy

        @pytest.fixture
        def fault_subject():
            return in_numpy(task=Drift(0.1))[0]

        def test_it(fault_campaign):
            fault_campaign.assert_failure_rate(0.5)
        """
    )
    reports = [f"--fault-report=report.{suffix}" for suffix in ("json", "html", "md")]
    pytester.runpytest("--fault-campaign", *reports).assert_outcomes(passed=1)
    assert json.loads((pytester.path / "report.json").read_text())["status"] == "passed"
