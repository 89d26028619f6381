"""Outcomes, Hypothesis, hardening and the witness, under the tasks other than classification."""

from dataclasses import replace

import detectors
import numpy as np
import pandas as pd
import pytest
import torch
from hooked import Net, reader, three_classes
from hypothesis import find, given, settings
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument
from task_models import BUILDERS, case_of
from torch import nn
from torch.utils.data import TensorDataset

from pytest_dnnfault import (
    BitFlip,
    Corruption,
    MultiLabel,
    Regression,
    Segmentation,
    SinkGuard,
    Subject,
    harden,
    run_campaign,
)
from pytest_dnnfault.campaign import pilot
from pytest_dnnfault.engine.chunk import Chunk
from pytest_dnnfault.engine.engine import Refuted
from pytest_dnnfault.engine.results import Finished
from pytest_dnnfault.strategies import bit_flips, samples
from pytest_dnnfault.subject.tables import read_table
from pytest_dnnfault.tasks.criterion import Criterion
from pytest_dnnfault.tasks.detection import Detection
from pytest_dnnfault.tasks.rulings import Rulings
from pytest_dnnfault.witness.claims import Claims

EVERY_TASK = [*BUILDERS, "detection", "criterion"]


@pytest.fixture(autouse=True)
def _short_pilots(monkeypatch):
    monkeypatch.setattr(pilot, "_MOST_TRIALS", 1000)


def subject_of(name, framework="torch"):
    if name == "detection":
        task = Detection(detectors.decode)
        return Subject(detectors.RawHead(), detectors.images(), task=task, class_names=detectors.CLASSES)
    if name == "criterion":
        task = Criterion(lambda clean, faulty: abs(faulty - clean).max() > 1)
        return replace(case_of("regression"), task=task).subject()
    return case_of(name, framework).subject()


def drawn(strategy, count=40):
    found = []
    settings(max_examples=count)(given(strategy)(lambda each: found.append(each)))()
    return found


def test_an_outcome_reads_in_the_terms_of_its_task():
    steering = Subject(nn.Sequential(nn.Identity()), np.float32([[0.25], [0.5]]), task=Regression(0.1))
    outcome = steering.outcome(0, BitFlip("0", 0, 31))
    assert outcome.description == "the output moved from 0.25 to -0.25"
    assert (outcome.clean, outcome.predicted, outcome.failed) == (None, None, True)
    assert steering.outcome(0, BitFlip("0", 0, 0)).description is None

    scores = np.float32([[2, -1], [1, 1]])
    tags = Subject(steering.model, scores, task=MultiLabel(0), class_names=["rain", "fog"])
    outcome = tags.outcome(0, BitFlip("0", 0, 31), BitFlip("0", 1, 31))
    assert outcome.description == "lost class 'rain'; gained class 'fog'"
    assert (outcome.clean, outcome.lost, outcome.gained) == (None, (0,), (1,))

    weather = Subject(steering.model, scores, class_names=["rain", "fog"])
    assert weather.outcome(0, BitFlip("0", 0, 31)).description == "class 'rain' became class 'fog'"


@pytest.mark.parametrize("name", EVERY_TASK)
def test_hypothesis_finds_a_failure(name):
    subject = subject_of(name)
    trials = st.tuples(samples(subject), bit_flips(subject))
    found = find(trials, lambda trial: subject.outcome(*trial).failed, settings=settings(phases=["generate"]))
    assert subject.outcome(*found).damage > 0
    assert subject.outcome(*found).description
    assert subject.outcome(found[0]).damage <= 0


def test_strategies_aim_at_the_classes_of_a_set():
    scores = np.float32([[2, -1, -1], [-1, 2, -1], [2, 2, -1]])
    task = MultiLabel(0)
    subject = Subject(nn.Sequential(nn.Identity()), scores, task=task, class_names=list("abc"))
    assert set(drawn(samples(subject, classes="b"))) == {1, 2}
    with pytest.raises(InvalidArgument, match="no sample"):
        samples(subject, classes="c")
    for aim, index in (({"towards": "c"}, 2), ({"losing": "b"}, 1)):
        # Hypothesis draws nothing twice, so only lists show the shares.
        lists = drawn(st.lists(bit_flips(subject, sites="0", **aim), min_size=10, max_size=10), 20)
        assert np.mean([flip == BitFlip("0", index, 31) for each in lists for flip in each]) > 0.4


def test_a_classifier_loses_its_clean_class():
    subject = Subject(nn.Sequential(nn.Identity()), np.float32([[2, -1, -9], [-1, -9, 2]]), [0, 2])
    lists = drawn(st.lists(bit_flips(subject, sites="0", losing=2, bits=[31]), min_size=10, max_size=10), 20)
    counts = np.bincount([flip.index for each in lists for flip in each], minlength=3)
    # A sign flip of -1 changes nothing in the second sample, and one of -9 or 2 does.
    assert counts[0] < counts[2]


def test_a_regressor_has_no_class_to_aim_at():
    with pytest.raises(InvalidArgument, match="class"):
        bit_flips(subject_of("regression"), towards=0)


@pytest.mark.parametrize(
    ("name", "framework"),
    [*((name, "torch") for name in EVERY_TASK), ("segmentation", "keras"), ("tokens", "keras")],
)
def test_hardening_helps(name, framework):
    subject = subject_of(name, framework)
    hardened = harden(subject, subject)
    first = next(site.name for site in subject.sites if site.kind in ("Linear", "Dense", "Conv2d", "Conv2D"))
    faults = [Corruption(first, index, lambda _: 1e30) for index in range(0, 238, 14)]
    before, after = ([each.outcome(0, fault) for fault in faults] for each in (subject, hardened))
    assert sum(each.failed for each in after) <= sum(each.failed for each in before)
    assert sum(each.damage for each in after) < sum(each.damage for each in before)


def test_calibration_data_may_have_the_labels_of_its_task():
    case = case_of("segmentation")
    masks = torch.zeros(len(case.inputs), 10, 12, dtype=torch.long)
    hardened = harden(case.subject(), TensorDataset(torch.from_numpy(case.inputs), masks))
    assert any(site.kind == "Bound" for site in hardened.sites)


@pytest.mark.parametrize("name", ["regression", "multi_label"])
def test_the_sink_guard_needs_one_class(name):
    subject = subject_of(name)
    with pytest.raises(ValueError, match=r"sink guard needs one class for each sample.*Use harden"):
        SinkGuard(subject, run_campaign(subject, trials=10), classes=0)


def spoil_the_engine(monkeypatch, spoil):
    results = Chunk._results

    def spoilt(self, samples, strikes, plain):
        for result in results(self, samples, strikes, plain):
            if isinstance(result, Finished) and not plain.any():
                result = Finished(result.trials, spoil(result.outputs))
            yield result

    monkeypatch.setattr(Chunk, "_results", spoilt)


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_the_witness_refutes_a_wrong_engine(name, monkeypatch):
    spoil_the_engine(monkeypatch, lambda outputs: outputs * np.float32(0.8))
    case = case_of(name)
    subject = case.subject()
    trials = subject.replay(case.trials(subject, 100))
    assert "another result than the model itself" in subject.fallback
    assert trials["failed"].equals(case.own_failures(trials))


def test_a_large_output_does_not_hide_a_wrong_small_one(monkeypatch):
    spoil_the_engine(monkeypatch, lambda outputs: outputs * np.float32([1, 1, -1]))
    model = Net(lambda m, x: m.net(x) * torch.tensor([1e4, 1e4, 0.01]), net=reader())
    subject = Subject(model, three_classes()[0], task=Regression([100, 100, 0.001]))
    run_campaign(subject, sites=["net.0"], bits=range(10, 20), trials=50)
    assert "another result than the model itself" in subject.fallback


def test_a_claim_that_is_a_few_near_ties_off_is_rounding():
    """Of 200 pixels, 10 may change. The fault moves all by 2**-9, which takes 12 just past a tie."""
    margins = np.float32([0.0019] * 12 + [0.002] * 60 + [5] * 128)
    inputs = np.stack([margins, 0 * margins])[None].repeat(2, 0)

    def with_bias(m, x):
        return x + (m.bias(x[:, :1, :1] * 0 + 1.25) - 1.25) * torch.tensor([[0], [1]])

    def claim_a_pass(bit):
        subject = Subject(Net(with_bias, bias=nn.Identity()), inputs, task=Segmentation(0.05, axis=1))
        table = pd.DataFrame({"sample": [0], "site": "bias", "index": 0, "bit": bit})
        assert subject.replay(table)["failed"].item()
        with subject.examiner.examined() as examination:
            numbers, strikes = read_table(examination.engine, table, 2)
            passed = Rulings.blank(examination.judge, 1)
            passed.finite[:] = True
            examination.witness.confirm_all(Claims(numbers, strikes, passed), "a worker")

    claim_a_pass(14)
    with pytest.raises(Refuted, match="a worker gave another result"):
        claim_a_pass(22)
