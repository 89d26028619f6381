"""Estimates against exhaustive enumeration, pgmpy, SciPy and hand calculations."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from support import NAMES, budget_of, tiny_subject

from pytest_dnnfault import (
    GateFailure,
    PerBit,
    PerInference,
    Subject,
    accuracy_under_errors,
    combine,
    find_sinks,
    load_campaign,
    run_campaign,
)

PUBLISHED = Path(__file__).parents[2] / "shared" / "data" / "vgg16_published_histograms.csv"
P = {"0": 0.1, "1": 0.25, "2": 0.05}


@pytest.fixture(scope="module")
def tiny():
    return tiny_subject()


@pytest.fixture(scope="module")
def exhaustive(tiny):
    return run_campaign(tiny, sampling="exhaustive")


@pytest.fixture(scope="module")
def inference(tiny):
    """pgmpy on tables that come from the plain executor, without the package's analysis."""
    from pgmpy.factors.discrete import TabularCPD
    from pgmpy.inference import VariableElimination
    from pgmpy.models import DiscreteBayesianNetwork

    count, sizes = len(tiny), {site.name: site.size for site in tiny.sites}
    rows = [(i, s, j, b) for i in range(count) for s in P for j in range(sizes[s]) for b in range(32)]
    trials = tiny.replay(pd.DataFrame(rows, columns=["sample", "site", "index", "bit"]), plain=True)
    clean = trials.groupby("sample")["clean"].first().to_numpy()
    table = np.zeros((3, count, 4))
    table[clean, np.arange(count), 0] = 1
    for (sample, site), group in trials.groupby(["sample", "site"]):
        table[:, sample, 1 + int(site)] = np.bincount(group["predicted"], minlength=3) / len(group)
    model = DiscreteBayesianNetwork([("I", "C"), ("B", "C"), ("I", "clean"), ("I", "labels")])
    model.add_cpds(
        TabularCPD("I", count, np.full((count, 1), 1 / count)),
        TabularCPD("B", 4, np.array([[0.6, *P.values()]]).T),
        TabularCPD("C", 3, table.reshape(3, -1), ["I", "B"], [count, 4]),
        TabularCPD("clean", 3, np.eye(3)[clean].T, ["I"], [count]),
        TabularCPD("labels", 3, np.eye(3)[tiny.labels].T, ["I"], [count]),
    )
    return lambda variable, **given: (
        VariableElimination(model).query([variable], given, show_progress=False).values
    )


@pytest.mark.parametrize("against", ["clean", "labels"])
def test_trustworthiness_and_confusion_equal_pgmpy(exhaustive, inference, against):
    network = exhaustive.network(P)
    expected = [inference(against, C=c)[c] for c in range(3)]
    np.testing.assert_allclose(network.trustworthiness(against)["estimate"], expected, rtol=0, atol=1e-9)
    assert network.weakest(2, against) == np.argsort(expected)[:2].tolist()
    answers = inference("C", **{against: 1})
    assert network.confusion(1, 2, against)["estimate"].item() == pytest.approx(answers[2], abs=1e-9)
    assert network.confusion(1, None, against)["estimate"].item() == pytest.approx(1 - answers[1], abs=1e-9)


def test_locate_and_error_probability_equal_pgmpy(exhaustive, inference):
    network = exhaustive.network(P)
    np.testing.assert_allclose(
        network.locate(2).loc[["none", *P], "estimate"], inference("B", C=2), atol=1e-9
    )
    right = inference("C", I=4, B=2)[exhaustive.evidence.clean[4]]
    assert network.error_probability(4, "1")["estimate"].item() == pytest.approx(1 - right, abs=1e-9)


def test_the_export_gives_the_same_inference(exhaustive, inference):
    from pgmpy.inference import VariableElimination

    exported = VariableElimination(exhaustive.network(P).to_pgmpy())
    np.testing.assert_allclose(exported.query(["I"], {"C": 1}).values, inference("I", C=1), atol=1e-9)


def test_image_weights_equal_repeated_images(tiny, exhaustive):
    weights = np.arange(len(tiny)) % 3
    repeated = Subject(tiny.model, np.repeat(tiny.samples.take(range(len(tiny))).arrays[0], weights, axis=0))
    expected = run_campaign(repeated, sampling="exhaustive").network(P).trustworthiness()
    pd.testing.assert_frame_equal(exhaustive.network(P, image_weights=weights).trustworthiness(), expected)


def test_forms_of_p(exhaustive):
    bits = np.array([4, 4, 3]) * 32
    for p, expected in (
        (PerBit(1e-4), 1e-4 * bits),
        (PerInference(0.3), 0.3 * bits / bits.sum()),
        (0.1, [0.1] * 3),
    ):
        np.testing.assert_allclose(exhaustive.network(p).parts[0].probabilities, expected)
    sweep = exhaustive.sweep([0.01, PerInference(1)])
    assert sweep["total"].tolist() == pytest.approx([0.03] * 3 + [1] * 3)
    assert (
        sweep["estimate"].iloc[:3].tolist() == exhaustive.network(0.01).trustworthiness()["estimate"].tolist()
    )


def test_combined_campaigns_equal_one_over_all_their_sites(tiny, exhaustive):
    parts = [run_campaign(tiny, sites=site, sampling="exhaustive").network(p) for site, p in P.items()]
    pd.testing.assert_frame_equal(combine(*parts).trustworthiness(), exhaustive.network(P).trustworthiness())
    stuck = run_campaign(tiny, sites="0", fault="stuck-at-1", trials=50).network(0.7)
    assert combine(parts[0], stuck).sites == ["0 (0: flip)", "0 (1: stuck-at-1)"]
    with pytest.raises(ValueError, match="more than 1"):
        combine(*parts, stuck)
    with pytest.raises(ValueError, match="same model"):
        combine(parts[0], run_campaign(tiny_subject(seed=1), trials=5).network(0.1))


@pytest.mark.parametrize("by", [None, "site", "bit"])
def test_exhaustive_failure_rates_count_every_stored_bit_once(exhaustive, by):
    trials = exhaustive.trials
    failed = trials["clean"] != trials["predicted"]
    expected = failed.groupby(trials[by], observed=True).mean() if by else [failed.mean()]
    np.testing.assert_allclose(
        exhaustive.failure_rate(by), np.repeat(np.array(expected)[:, None], 3, 1), atol=1e-12
    )


def test_intervals_do_not_collapse_at_zero_failures(tiny):
    rate = run_campaign(tiny, sites="0", bits=0, trials=100, sampling="uniform").failure_rate().iloc[0]
    assert (rate["estimate"], rate["upper"]) == (0, pytest.approx(1 - 0.025**0.01))


def test_detected_nonfinite_outputs_are_no_failures(tiny, exhaustive):
    trials = exhaustive.trials
    silent = ((trials["clean"] != trials["predicted"]) & trials["finite"]).mean()
    detected = run_campaign(tiny, sampling="exhaustive", nonfinite="detected")
    assert detected.failure_rate()["estimate"].item() == pytest.approx(silent)
    assert silent < exhaustive.failure_rate()["estimate"].item()
    assert "detected" in detected.network(P).to_pgmpy().states["C"]


def funnel():
    """Any large hidden value makes class 7 win."""
    model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(10, 10, bias=False))
    model[1].weight.data = torch.eye(10)
    model[1].weight.data[7] += 2
    model[1].register_parameter("bias", torch.nn.Parameter(-torch.eye(10)[7] * 3.3))
    return Subject(model, torch.eye(10) * 0.4 + 0.125, np.arange(10))


def test_a_built_in_sink_is_found_and_gated():
    campaign = run_campaign(funnel(), sites="0", trials=20_000)
    assert campaign.sinks()[["site", "class"]].values.tolist() == [["0", 7]]
    with pytest.raises(GateFailure, match=r"(?s)FAILED.*class 7 at '0'.*BitFlip\('0'"):
        campaign.assert_no_sinks()
    assert campaign.assert_no_sinks(classes=[1, 2]).passed


@pytest.mark.skipif(not PUBLISHED.exists(), reason="needs the histograms published with InjectTF2")
def test_sinks_in_the_published_vgg16_histograms():
    table = pd.read_csv(PUBLISHED)
    found = {name: find_sinks(table["clean"], table[name])["class"].tolist() for name in table.columns[2:]}
    assert found["block1_pool"][:3] == [701, 920, 971]
    assert found["block3_conv1"][:3] == [701, 818, 610]
    assert found["predictions"] == []


@pytest.mark.parametrize("classes", [2, 10, 43, 1000])
def test_evenly_spread_errors_rarely_raise_an_alarm(classes):
    alarms = 0
    for seed in range(200):
        rng = np.random.default_rng(seed)
        clean = rng.multinomial(5000, np.full(classes, 1 / classes))
        alarms += not find_sinks(clean, rng.multinomial(500_000, 0.97 * clean / 5000 + 0.03 / classes)).empty
    assert alarms <= 10


def test_find_sinks_by_hand():
    clean = dict.fromkeys("abcdefghij", 10)
    faulty = {**dict.fromkeys("jihgfedc", 9000), "b": 12_000, "a": 16_000}
    assert find_sinks(clean, faulty)[["class", "share"]].values.tolist() == [["a", pytest.approx(0.75)]]
    with pytest.raises(ValueError, match="has 2 classes"):
        find_sinks([1, 2], [1, 2, 3])


def test_gates_pass_fail_or_stay_undecided(tiny, exhaustive):
    truth = exhaustive.failure_rate()["estimate"].item()
    campaign = run_campaign(tiny, trials=2000)
    assert campaign.assert_failure_rate(2 * truth).passed
    with pytest.raises(GateFailure, match="FAILED"):
        campaign.assert_failure_rate(truth / 2)
    with pytest.raises(
        GateFailure, match=r"(?s)UNDECIDED.*would take about [\d,]+ trials per site; it had 2,000"
    ):
        campaign.assert_failure_rate(truth * 1.01)


def test_a_failed_gate_names_a_fault_that_reproduces(subject):
    from pytest_dnnfault import BitFlip

    with pytest.raises(GateFailure) as failure:
        run_campaign(subject, trials=500, seed=3).assert_trustworthy({"bee": 0.9999}, p=PerInference(0.1))
    text = str(failure.value)
    assert all(
        part in text
        for part in ("class 'bee'", "at least 0.9999", "Most harmful sites", "seed 3", "accuracy 100.0%")
    )
    source, _, rest = text.partition("To reproduce: ")[2].partition(" turns sample ")
    outcome = subject.outcome(int(rest.split()[0]), eval(source, {"BitFlip": BitFlip}))
    assert NAMES[outcome.predicted] == "bee" != NAMES[outcome.clean]


def test_a_verdict_states_the_largest_p_and_when_p_is_too_small_to_matter(exhaustive):
    verdict = exhaustive.assert_trustworthy(0.999, p=PerInference(1e-5))
    largest = eval(verdict.facts["largest_p"], {"PerInference": PerInference})
    assert verdict.facts["vacuous"]
    assert "no outcome" in str(verdict)
    assert not exhaustive.assert_trustworthy(0.999, p=largest).facts["vacuous"]
    with pytest.raises(GateFailure):
        exhaustive.assert_trustworthy(0.999, p=PerInference(largest.total * 1.02))


def test_classes_without_samples_never_pass_silently(twin):
    keep = twin.labels < 2
    subject = Subject(twin.subject.model, twin.inputs[keep], twin.labels[keep], class_names=NAMES)
    campaign, p = run_campaign(subject, trials=200), PerInference(0.01)
    for gate in (
        lambda: campaign.assert_trustworthy(0, p=p),
        lambda: campaign.assert_accuracy(0, classes=NAMES),
    ):
        with pytest.raises(GateFailure, match="No samples of 'cat', 'dog'"):
            gate()
    with pytest.raises(GateFailure, match="No samples of class 'cat'"):
        campaign.assert_confusion("cat", None, 1, p=p)
    assert "Left out, with no samples: 'cat', 'dog'" in str(
        campaign.assert_trustworthy(0.5, p=p, classes="present")
    )
    assert sorted(campaign.network(p).weakest(4)) == sorted(campaign.sweep([p]).index) == ["ant", "bee"]


def test_bounds_against_labels_allow_for_the_few_images(subject):
    campaign = run_campaign(subject)
    assert campaign.accuracy().iloc[0].tolist() == pytest.approx([1, 0.025 ** (1 / 24), 1])
    for gate in (
        lambda: campaign.assert_accuracy(0.95),
        lambda: campaign.assert_trustworthy(0.95, p=PerInference(1e-3), against="labels"),
    ):
        with pytest.raises(GateFailure, match=r"(?s)UNDECIDED.*samples; it had 24"):
            gate()
    assert campaign.assert_trustworthy(0.95, p=PerInference(1e-3)).passed


def test_a_saved_campaign_opens_whole_without_a_framework(subject, tmp_path):
    campaign, path = run_campaign(subject), tmp_path / "campaign.npz"
    verdict = campaign.assert_failure_rate(campaign.failure_rate()["upper"].item())
    campaign.save(path, values=True)
    loaded = load_campaign(path)
    pd.testing.assert_frame_equal(loaded.trials, campaign.trials)
    assert loaded.assert_failure_rate(verdict.checks[0].threshold) == verdict
    code = f"import sys, pytest_dnnfault as d; d.load_campaign({str(path)!r}).network(0.1).trustworthiness();"
    subprocess.run(
        [sys.executable, "-c", code + "assert not {'torch', 'keras'} & set(sys.modules)"], check=True
    )
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="damaged"):
        load_campaign(path)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target": "weights"},
        {"fault": "stuck-at-1"},
        {"bits_per_fault": 3, "faults_per_trial": 2},
        {"target": "weights", "bits_per_fault": 2},
    ],
)
def test_a_campaigns_trials_replay_on_the_plain_executor(subject, options):
    trials = run_campaign(subject, trials=40, **options).trials
    replayed = subject.replay(trials, plain=True)
    moderate = (trials["after"].abs() < 1e30).groupby(trials.get("trial", trials.index)).transform("all")
    assert replayed["predicted"][moderate].tolist() == trials["predicted"][moderate].tolist()
    if "trial" in trials:
        assert not trials.duplicated(["trial", "index", "bit"]).any()
        assert set(trials.groupby("trial")["index"].nunique()) == {options.get("faults_per_trial", 1)}
    else:
        assert set(trials["site"].value_counts()) == {40}


def test_a_corruption_function_as_a_campaigns_fault(subject):
    def saturate(values):
        return np.full_like(values, 1000)

    trials = run_campaign(subject, sites="out", fault=saturate, trials=50).trials
    assert (trials["predicted"].tolist(), set(trials["fault"])) == (trials["index"].tolist(), {"saturate"})
    assert (
        subject.replay(trials.assign(fault=[saturate] * 50))["predicted"].tolist() == trials["index"].tolist()
    )


def test_the_plain_executor_and_a_small_budget_draw_the_same_trials(twin, subject):
    columns = ["sample", "site", "index", "bit", "weight", "predicted"]
    expected = run_campaign(subject, trials=60, seed=5).trials[columns]
    small = twin.new_subject()
    budget_of(small).chunk_size = 5
    for other in (twin.new_subject(plain=True), small):
        pd.testing.assert_frame_equal(run_campaign(other, trials=60, seed=5).trials[columns], expected)
    assert not run_campaign(subject, trials=60, seed=6).trials[columns].equals(expected)


def test_accuracy_under_errors_counts_each_faulty_model_once():
    model = torch.nn.Linear(1, 2, bias=False)
    model.weight.data = torch.tensor([[1.0], [0.0]])
    subject = Subject(model, torch.ones(500, 1), torch.zeros(500))
    table = accuracy_under_errors(subject, [0, 0.3, 1], bits="sign", repeats=200)
    assert table["estimate"].tolist() == [pytest.approx(1), pytest.approx(0.7, abs=0.1), 0]
    exact = stats.binomtest(round(table["estimate"][0.3] * 200), 200).proportion_ci()
    assert table.loc[0.3, ["lower", "upper"]].tolist() == pytest.approx(exact)
    assert model.weight.tolist() == [[1], [0]]
