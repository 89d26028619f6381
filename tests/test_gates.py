"""Gates and comparisons where a wrong verdict could pass unnoticed: lopsided sites, a tiny p, an empty model."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from support import tiny_subject
from torch import nn

from pytest_dnnfault import (
    Campaign,
    GateFailure,
    PerBit,
    PerInference,
    Subject,
    Verdict,
    combine,
    compare,
    load_campaign,
    run_campaign,
)

REAL = PerBit(2.8e-21)


@pytest.fixture(scope="module")
def tiny():
    return tiny_subject()


@pytest.fixture(scope="module")
def exhaustive(tiny):
    return run_campaign(tiny, sampling="exhaustive")


def inputs_of(subject):
    return torch.as_tensor(subject.samples.take(range(len(subject))).arrays[0])


def padded(subject, units):
    """The same function, with more hidden units that are always zero. A fault in one pushes class 2."""
    model = nn.Sequential(nn.Linear(2, 4 + units), nn.ReLU(), nn.Linear(4 + units, 3))
    first, _, last = subject.model
    model[0].weight.data = torch.cat([first.weight.data, torch.zeros(units, 2)])
    model[0].bias.data = torch.cat([first.bias.data, torch.zeros(units)])
    model[2].weight.data = torch.cat([last.weight.data, torch.eye(3)[:, 2:].repeat(1, units)], 1)
    model[2].bias.data = last.bias.data
    return Subject(model, inputs_of(subject), subject.labels)


def failed_trials(campaign):
    trials = campaign.trials
    return trials[trials["clean"] != trials["predicted"]]


def failure_of(gate):
    with pytest.raises(GateFailure) as failure:
        gate()
    return failure.value.verdict


def test_a_small_site_does_not_outweigh_a_large_one(tiny):
    subject = padded(tiny, 96)
    exact = run_campaign(subject, sites=["1", "2"], sampling="exhaustive")
    by_bit = len(failed_trials(exact)) / (20 * 103 * 32)
    by_site = exact.failure_rate("site")["estimate"].mean()
    assert by_site > 1.3 * by_bit

    campaign = run_campaign(subject, sites=["1", "2"], precision=0.2)
    rate = campaign.failure_rate().iloc[0]
    assert rate["lower"] < by_bit < rate["upper"] < by_site
    assert campaign.assert_failure_rate(by_site).passed
    assert campaign.trials.groupby("site", observed=True)["weight"].sum().tolist() == pytest.approx(
        [1, 1], 0.02
    )
    assert "Most harmful sites: 1 9" in str(failure_of(lambda: campaign.assert_failure_rate(by_bit / 2)))


def test_no_site_is_called_harmful_while_its_share_could_be_anything():
    """The one failure seen is in the bias, but an unseen one in the far larger matrix would outweigh it."""
    model = nn.Linear(2000, 2)
    model.weight.data = torch.zeros(2, 2000)
    model.bias.data = torch.tensor([1.0, 0.5])
    subject = Subject(model, torch.zeros(4, 2000), [0] * 4)
    campaign = run_campaign(subject, target="weights", bits="sign", trials=10)
    verdict = failure_of(lambda: campaign.assert_failure_rate(0))
    assert "Most harmful sites: too few failures to tell." in str(verdict)


def test_risks_keep_their_digits_at_a_real_fault_rate(exhaustive):
    # Each failing trial is one bit of one sample, and the classes have 9, 9 and 2 samples.
    expected = REAL.rate * np.bincount(failed_trials(exhaustive)["predicted"]) / [9, 9, 2]
    network = exhaustive.network(REAL)
    np.testing.assert_allclose(network.risk(), np.repeat(expected[:, None], 3, 1), rtol=1e-9)
    np.testing.assert_allclose(exhaustive.sweep([REAL])["risk"], expected, rtol=1e-9)
    assert network.weakest(3) == np.argsort(-expected).tolist() != [0, 1, 2]


def test_a_threshold_of_one_does_not_pass_by_rounding(tiny):
    verdict = failure_of(lambda: run_campaign(tiny).assert_trustworthy(1.0, p=REAL))
    assert (verdict.status, verdict.facts["largest_p"]) == ("failed", None)
    assert "class 2: 1 - " in str(verdict)
    assert Verdict.from_dict(json.loads(json.dumps(verdict.to_dict()))).status == "failed"


@pytest.mark.parametrize("start", [PerBit(1e-3), PerBit(1e-40)], ids=repr)
def test_the_largest_p_is_found_from_any_p(exhaustive, start):
    failures_per_sample = (failed_trials(exhaustive)["clean"] == 0).sum() / 9
    try:
        verdict = exhaustive.assert_confusion(0, None, 1e-25, p=start)
    except GateFailure as failure:
        verdict = failure.verdict
    largest = eval(verdict.facts["largest_p"], {"PerBit": PerBit})
    assert 0.98 < largest.rate * failures_per_sample / 1e-25 <= 1


def test_image_weights_do_not_multiply_the_labelled_images(tiny):
    clean = run_campaign(tiny, trials=1).evidence.clean
    campaign = run_campaign(Subject(tiny.model, inputs_of(tiny), clean), sampling="exhaustive")
    network = campaign.network(REAL, image_weights=np.where(clean == 2, 10, 1))
    # Two of two images, with half the chance of a miss.
    two_of_two = 0.0125**0.5
    assert network.trustworthiness("labels").loc[2, "lower"] == pytest.approx(two_of_two)
    assert network.confusion(2, None, "labels")["upper"].item() == pytest.approx(1 - two_of_two)
    assert network.confusion(0, None, "labels")["upper"].item() == pytest.approx(1 - 0.0125 ** (1 / 9))


def test_the_same_trials_twice_are_no_more_certain(tiny):
    campaign = run_campaign(tiny, trials=500)
    half = campaign.network(PerInference(0.1))
    whole = campaign.network(PerInference(0.2)).risk()
    assert (combine(half, half).risk()["upper"] >= whole["upper"]).all()


def test_a_class_named_present_is_gated_or_refused(tiny):
    subject = Subject(tiny.model, inputs_of(tiny)[:18], class_names=["absent", "late", "present"])
    campaign = run_campaign(subject, trials=100)
    for gate in (
        campaign.assert_no_sinks,
        lambda classes: campaign.assert_trustworthy(0, p=0.1, classes=classes),
    ):
        with pytest.raises(ValueError, match="ambiguous"):
            gate(classes="present")
    with pytest.raises(GateFailure, match="No samples of 'present'"):
        campaign.assert_trustworthy(0, p=0.1, classes=["present"])
    with pytest.raises(ValueError, match="two thresholds for class 'late'"):
        campaign.assert_trustworthy({"late": 1, 1: 0}, p=0.1)


def answering(answers, labels, classes=2):
    """A campaign on a model that gives these answers."""
    inputs = torch.eye(classes)[torch.as_tensor(answers)]
    names = [f"c{number}" for number in range(classes)]
    return run_campaign(Subject(nn.Sequential(nn.ReLU()), inputs, labels, class_names=names))


def from_counts(counts):
    """Answers and labels from a table with a row for each label."""
    labels, answers = np.divmod(np.repeat(np.arange(np.size(counts)), np.ravel(counts)), len(counts))
    return answering(answers, labels, len(counts))


def every_fault_gate(campaign):
    return [
        lambda: campaign.assert_failure_rate(1),
        lambda: campaign.assert_trustworthy(0, p=0.1, classes="present"),
        lambda: campaign.assert_confusion(0, None, 1, p=0.1),
        lambda: campaign.assert_no_sinks(negligible=1),
        campaign.baseline,
    ]


@pytest.mark.parametrize(
    ("counts", "cause"),
    [
        ([[95, 0], [5, 0]], "class 'c0' for all 100 samples"),
        ([[0, 0], [10, 0]], "class 'c0' for all 10 samples"),
        ([[52, 48], [47, 53]], "105 of 200 .* no better than chance"),
        ([[2, 98], [97, 3]], "no better than chance"),
        ([[902, 48], [47, 3]], "905 of 1,000 .* no better than chance"),
        ([[34, 33, 33], [0, 0, 0], [0, 0, 0]], "no better than chance"),
        ([[1, 0, 0], [0, 0, 1], [0, 1, 0]], "no better than chance"),
    ],
)
def test_no_fault_gate_passes_on_a_model_that_says_nothing(counts, cause):
    campaign = from_counts(counts)
    for gate in every_fault_gate(campaign):
        with pytest.raises(GateFailure, match=f"(?s)FAILED.*{cause}"):
            gate()
    assert len(campaign.results.stages) == 1


@pytest.mark.parametrize(
    "counts",
    [
        [[1, 0], [0, 0]],
        [[1, 0, 0], [0, 1, 0], [0, 0, 1]],
        [[1, 0, 0], [0, 1, 0], [0, 1, 0]],
        [[50, 0], [0, 0]],
        [[47, 3], [0, 0]],
        [[93, 6], [1, 0]],
        [[172, 18], [2, 8]],
        [[400, 550], [0, 50]],
        [[300, 200], [200, 300]],
    ],
)
def test_honest_models_are_judged_on_few_or_imbalanced_samples(counts):
    assert from_counts(counts).assert_failure_rate(1).passed


def test_one_answer_to_ten_samples_needs_labels_that_agree():
    assert answering([1] * 9, None).assert_failure_rate(1).passed
    with pytest.raises(GateFailure, match="for all 10 samples"):
        answering([1] * 10, None).assert_failure_rate(1)


def with_setting(campaign, **fields):
    return Campaign(replace(campaign.results, setting=replace(campaign.results.setting, **fields)), None, 1)


def test_no_fault_gate_passes_without_a_task(exhaustive):
    campaign = with_setting(exhaustive, task=None)
    for gate in (*every_fault_gate(campaign), lambda: campaign.assert_baseline(exhaustive.baseline())):
        with pytest.raises(GateFailure, match=r"labels, class_names or task=Classification\(\)"):
            gate()


def test_a_verdict_names_what_no_fault_can_strike(exhaustive):
    assert "No fault can strike 'table'" in str(
        with_setting(exhaustive, uncovered=("table",)).assert_failure_rate(1)
    )
    assert "No fault can strike" not in str(exhaustive.assert_failure_rate(1))


def test_no_estimate_depends_on_the_gates_before_it(tiny, tmp_path):
    fresh = run_campaign(tiny)
    gated = run_campaign(tiny)
    verdict = gated.assert_failure_rate(fresh.failure_rate()["estimate"].item() * 1.15)
    gated.save(tmp_path / "campaign.npz", values=True)
    loaded = load_campaign(tmp_path / "campaign.npz")
    for other in (gated, loaded):
        pd.testing.assert_frame_equal(other.trials, fresh.trials)
        pd.testing.assert_frame_equal(other.network(0.1).risk(), fresh.network(0.1).risk())
        assert len(other.so_far().trials) == verdict.facts["trials"] > len(fresh.trials)


@pytest.mark.parametrize("rate", [1e-9, REAL.rate])
def test_a_comparison_counts_the_faults_that_more_bits_meet(tiny, exhaustive, rate):
    larger = padded(tiny, 12)
    old = failed_trials(exhaustive)
    new = failed_trials(run_campaign(larger, sampling="exhaustive"))
    found = compare(exhaustive, run_campaign(larger, trials=5000), p=PerBit(rate))

    def more(column):
        return (new[column].value_counts() - old[column].value_counts()).sort_index().to_numpy()

    for table, truth in (
        (found.overall, rate * (len(new) - len(old)) / 20),
        (found.by_site, rate * more("site") / 20),
        (found.by_class, rate * more("predicted") / [9, 9, 2]),
    ):
        assert ((table["lower"] < truth) & (truth < table["upper"])).all()
    assert found.overall["before"].item() == pytest.approx(rate * len(old) / 20, rel=1e-9, abs=0)
    assert (
        min(found.overall["lower"].item(), found.by_site.loc["1", "lower"], found.by_class.loc[2, "lower"])
        > 0
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fault": "stuck-at-0"}, "fault was"),
        ({"target": "weights"}, "target was"),
        ({"bits": "exponent"}, "bits was"),
        ({"bits_per_fault": 2}, "bits_per_fault was"),
        ({"faults_per_trial": 2}, "faults_per_trial was"),
        ({"nonfinite": "detected"}, "nonfinite was"),
        ({"sites": "1"}, "sites was"),
    ],
)
def test_a_comparison_refuses_other_faults(tiny, exhaustive, options, cause):
    with pytest.raises(ValueError, match=cause):
        compare(exhaustive, run_campaign(tiny, trials=5, **options), p=0.1)


def test_a_comparison_refuses_other_data(exhaustive):
    with pytest.raises(ValueError, match="data was"):
        compare(exhaustive, run_campaign(tiny_subject(counts=(9, 9, 3)), trials=5), p=0.1)


class Widen(nn.Module):
    def forward(self, x):
        return x.double()


@pytest.mark.parametrize("bits", [None, "exponent", ["sign", 3]], ids=str)
def test_other_layers_and_number_formats_compare(tiny, bits):
    wide = Subject(nn.Sequential(*tiny.model, Widen()), inputs_of(tiny), tiny.labels)
    before, after = (run_campaign(subject, trials=50, bits=bits) for subject in (tiny, wide))
    assert after.evidence.setting.sites[-1].dtype == "float64"
    by_site = compare(before, after, p=dict.fromkeys("0123", 0.1)).by_site
    assert by_site["before"].isna().tolist() == [False, False, False, True]


def test_a_baseline_notices_more_bits_at_a_real_fault_rate(tiny, exhaustive):
    entry = json.loads(json.dumps(exhaustive.baseline(ps=[REAL])))
    assert run_campaign(tiny).assert_baseline(entry, ps=[REAL]).passed
    larger = run_campaign(padded(tiny, 36), sampling="exhaustive")
    statuses = {
        check.name: check.status
        for check in failure_of(lambda: larger.assert_baseline(entry, ps=[REAL])).checks
    }
    assert statuses[f"misclassification of class 2 at p={REAL!r}"] == "failed"


def test_a_baseline_follows_a_renamed_class(tiny):
    def named(names):
        campaign = run_campaign(
            Subject(tiny.model, inputs_of(tiny), class_names=names), sampling="exhaustive"
        )
        campaign.assert_trustworthy(0.5, p=0.01)
        return campaign

    entry = named(["a", "b", "c"]).baseline()
    renamed = named(["a", "B", "c"])
    assert renamed.assert_baseline(entry).passed
    with pytest.raises(GateFailure, match="'a', 'b' had other numbers"):
        named(["b", "a", "c"]).assert_baseline(entry)

    (risks,) = entry["misclassification"].values()
    risks["1"] = {name: value / 100 for name, value in risks["1"].items()}
    checks = failure_of(lambda: renamed.assert_baseline(entry, tolerance=0.1)).checks
    assert [check.name.split(" at ")[0] for check in checks if check.status != "passed"] == [
        "misclassification of class 'B'"
    ]


@pytest.mark.parametrize(
    "damage",
    [
        {"misclassification": {}},
        {"misclassification": {"PerInference(total=0.01)": {}}},
        {"misclassification": {"0.5": {}}},
        {"answers": {"0": "nine"}},
        {"sinks": None},
        {"confusions": {}},
        {"failure_rate": {"estimate": 0.05, "lower": 0.9, "upper": 0.06}},
        {"version": 4},
    ],
    ids=str,
)
def test_a_damaged_entry_is_refused(exhaustive, damage):
    with pytest.raises(ValueError, match="The baseline entry"):
        exhaustive.assert_baseline({**exhaustive.baseline(ps=[0.01]), **damage}, ps=[0.01])


@pytest.mark.parametrize("tolerance", [-1, float("inf"), float("nan")])
def test_a_tolerance_must_be_a_finite_share(exhaustive, tolerance):
    with pytest.raises(ValueError, match="tolerance"):
        exhaustive.assert_baseline(exhaustive.baseline(), tolerance=tolerance)
